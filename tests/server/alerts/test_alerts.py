import base64
import hmac
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from pydantic import ValidationError
from typer.testing import CliRunner

from covey.cli.main import app
from covey.server.alerts import notifications
from covey.server.fleet import Fleet
from covey.server.settings import FleetSettings
from tests.support import World


@pytest.fixture
def hook():
    """It answers with `statuses` in turn, and then 200. For 0 it hangs up."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            server.heard.append((self.headers, body))
            if status := server.statuses.pop(0) if server.statuses else 200:
                self.send_response(status)
                self.send_header("location", "/elsewhere")
                self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.heard, server.statuses = [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def fleet(tmp_path, hook):
    fleet = World(tmp_path / "fleet", webhook=f"http://127.0.0.1:{hook.server_port}/s3cret").fleet
    notifications.deliver(fleet)
    hook.heard.clear()
    return fleet


def tell(fleet, text="Release 2 is back", **options):
    with fleet.transaction() as ledger:
        return notifications.queue(fleet, ledger.connection, "test", text, **options)


def newest(fleet):
    with fleet.reading() as connection:
        return notifications.listed(connection, limit=1)[0]


def test_an_alert_arrives_once_and_its_signature_checks(fleet, hook):
    assert [tell(fleet, once="a"), tell(fleet, once="a")] == [True, False]
    for _ in range(2):
        notifications.deliver(fleet)
    ((headers, body),) = hook.heard
    key = base64.b64decode(notifications.secret(fleet).removeprefix("whsec_"))
    signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
    expected = base64.b64encode(hmac.digest(key, signed, "sha256")).decode()
    assert headers["webhook-signature"] == f"v1,{expected}"
    assert json.loads(body)["text"] == "Release 2 is back"


@pytest.mark.parametrize("status", [0, 307, 500])
def test_a_failure_is_tried_again_later_and_after_a_restart(fleet, hook, status):
    hook.statuses.append(status)
    tell(fleet)
    for _ in range(2):
        notifications.deliver(fleet)
    assert (len(hook.heard), newest(fleet).delivered) == (1, None)
    assert "s3cret" not in newest(fleet).problem
    fleet.clock.sleep(30)
    notifications.deliver(Fleet(fleet.path, fleet.clock))
    assert (newest(fleet).attempts, newest(fleet).problem) == (2, None)
    assert hook.heard[0][0]["webhook-id"] == hook.heard[1][0]["webhook-id"]


def test_a_rejected_alert_holds_up_no_other_and_is_given_up(fleet, hook):
    hook.statuses.append(400)
    for text in "first", "second":
        tell(fleet, text)
        notifications.deliver(fleet)
    fleet.clock.sleep(4 * 86_400)
    notifications.deliver(fleet)
    assert [json.loads(body)["text"] for _, body in hook.heard] == ["first", "second"]


def test_an_alert_falls_with_its_transaction(fleet, hook):
    with pytest.raises(KeyError), fleet.transaction() as ledger:
        notifications.queue(fleet, ledger.connection, "test", "never")
        raise KeyError
    notifications.deliver(fleet)
    assert hook.heard == []


@pytest.mark.both_stores
def test_without_a_webhook_alerts_are_listed_by_page(world):
    for text in "abc":
        tell(world.fleet, text)
    notifications.deliver(world.fleet)
    line = f"alerts --limit 2 --before {newest(world.fleet).id} --fleet {world.fleet.path} --json"
    printed = CliRunner().invoke(app, line).stdout
    assert [alert["text"] for alert in json.loads(printed)["alerts"]] == ["b", "a"]


@pytest.mark.parametrize(
    "url", ["", "example.com", "file:///x", "http://", "http://a:b", "http://a b"]
)
def test_a_webhook_must_be_a_url(url):
    with pytest.raises(ValidationError, match="webhook"):
        FleetSettings(name="test", hardware=("toy",), webhook=url)
