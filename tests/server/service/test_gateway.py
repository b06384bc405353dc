"""One real server, and robots that call it from this process."""

import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import grpc
import httpx
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.client.directory import Pass
from covey.client.enrolment import enroll
from covey.client.uplink.remote import GatewayClient
from covey.core.errors import InputError, RefusedError
from covey.core.protocol import rpc, tls
from covey.core.protocol.consent import Purpose
from covey.core.protocol.flower import routes
from covey.core.protocol.flower.node import SuperNode
from covey.core.protocol.gateway import (
    CALLS,
    CHECK_IN,
    REPORT_HEALTH,
    UPLOAD_CLIP,
    CheckIn,
    ClipChunk,
)
from covey.core.protocol.health import HealthReport
from covey.core.protocol.rpc import gateway_pb2 as pb
from covey.core.system.clock import SimulatedClock
from covey.core.values import sha256
from covey.lab import in_process
from covey.server import erasures, membership, overview
from covey.server.clips import inventory
from covey.server.fleet import Fleet
from covey.server.service import limits
from tests.live import Live, eventually
from tests.support import World, covey, download, fall_clip, owner, whole_chunk

NOW = datetime.now(UTC)


@pytest.fixture(scope="module")
def live(tmp_path_factory, stores):
    with Live(tmp_path_factory.mktemp("live"), **stores()) as made:
        yield made.serve()


def holds(live, robot, data):
    with live.fleet.reading() as connection:
        return inventory.is_stored(connection, robot.name, sha256(data))


def dial(live, certificate, secret):
    fleet_pass = Pass(authority=live.fleet.authority.certificate, certificate=certificate)
    return live.enter_context(
        closing(GatewayClient(live.fleet.settings.address, fleet_pass, secret))
    )


def test_a_robot_enrols_installs_its_policy_and_sends_no_secret(live):
    robot = live.add_robot()
    assert (robot.slots.active.version, robot.directory.settings.hardware) == (1, "toy")
    on_server = b"".join(file.read_bytes() for file in live.fleet.path.rglob("*") if file.is_file())
    assert robot.directory.tls_secret not in on_server
    assert live.remote(robot).call(CHECK_IN, CheckIn(ready=True)).consent == set(Purpose)
    assert {row.name: row.state for row in overview.listed(live.fleet)[0]}[robot.name] == "ready"


@pytest.mark.both_stores
def test_a_token_serves_one_robot_which_may_ask_twice(live, tmp_path):
    text = live.invite().text()
    first = enroll(text, tmp_path / "first")
    assert enroll(text, tmp_path / "first").directory.enrolment == first.directory.enrolment
    with pytest.raises(RefusedError, match="has been used"):
        enroll(text, tmp_path / "second")
    assert enroll(live.invite().text(), tmp_path / "second").slots.active


def test_a_replaced_or_expired_token_is_refused(live, tmp_path):
    old = live.invite()
    yesterday = Fleet(live.fleet.path, SimulatedClock(NOW - timedelta(hours=25)))
    expired = membership.invite(yesterday, old.robot, subjects=["someone"])
    with pytest.raises(RefusedError, match="replaced"):
        enroll(old.text(), tmp_path / "robot")
    with pytest.raises(ConnectionError, match="token or certificate expired"):
        enroll(expired.text(), tmp_path / "robot")


def test_a_token_is_no_use_at_another_fleets_server(live, tmp_path):
    token = membership.invite(
        World(tmp_path / "other").fleet, "robot", subjects=["someone"], hardware="toy"
    )
    with pytest.raises(ConnectionError, match=r"not this fleet's server.*handshake failed"):
        enroll(replace(token, address=live.fleet.settings.address).text(), tmp_path / "robot")


def test_a_token_enrols_only_its_own_name_and_does_nothing_else(live):
    token, other = live.invite(), live.add_robot().directory
    remote = dial(live, token.certificate, token.secret)
    with pytest.raises(RefusedError, match="does not know"):
        remote.call(CHECK_IN, CheckIn())
    with pytest.raises(RefusedError):
        remote.enrol(other.identity, other.tls_secret)
    with pytest.raises(RefusedError, match="another robot has that key"):
        remote.enrol(other.identity.model_copy(update={"robot": token.robot}), other.tls_secret)


def test_strangers_are_refused(live, tmp_path):
    secret, day = tls.new_secret(), timedelta(days=1)
    key, name = tls.private_key(secret).public_key(), live.add_robot().name
    for claimed in "nobody", name:
        certificate = live.fleet.authority.for_client("robot", claimed, key, NOW, day)
        with pytest.raises(RefusedError, match="does not know"):
            dial(live, certificate, secret).call(CHECK_IN, CheckIn())
    foreign = World(tmp_path / "other").fleet.authority.for_client("robot", name, key, NOW, day)
    with pytest.raises(ConnectionError):
        dial(live, foreign, secret).call(CHECK_IN, CheckIn())
    trust = grpc.ssl_channel_credentials(tls.certificate_pem(live.fleet.authority.certificate))
    options = [("grpc.ssl_target_name_override", tls.SERVER_NAME), ("grpc.enable_http_proxy", 0)]
    with (
        grpc.secure_channel(live.fleet.settings.address, trust, options) as channel,
        pytest.raises(grpc.RpcError, match="UNAVAILABLE"),
    ):
        channel.unary_unary("/covey.v1.Gateway/CheckIn")(b"", timeout=20)


def test_a_certificate_ends_even_on_an_open_connection_and_a_new_token_mends_it(live):
    robot = live.add_robot(episodes=2)
    secret, life = robot.directory.tls_secret, timedelta(seconds=4)
    key, now = tls.private_key(secret).public_key(), datetime.now(UTC)
    brief = live.fleet.authority.for_client("robot", robot.name, key, now, life)
    (remote := dial(live, brief, secret)).call(CHECK_IN, CheckIn())
    eventually(lambda: datetime.now(UTC) > now + life + timedelta(seconds=1))
    with pytest.raises(RefusedError, match="expired"):
        remote.call(CHECK_IN, CheckIn())
    with pytest.raises(ConnectionError, match="--again"):
        dial(live, brief, secret).call(CHECK_IN, CheckIn())
    again = enroll(
        membership.invite(live.fleet, robot.name, again=True).text(), robot.directory.path
    )
    assert (len(again.episodes.logs()), again.directory.state.consent) == (2, set(Purpose))
    assert again.directory.tls_secret != secret


def test_a_robot_that_lost_its_keys_gets_new_ones_and_no_new_budget(live):
    robot = live.add_robot()
    old = live.remote(robot)
    for name in "keys.json", "budget.json":
        (robot.directory.path / name).unlink()
    token = membership.invite(live.fleet, robot.name, again=True)
    live.remote(enroll(token.text(), robot.directory.path)).call(CHECK_IN, CheckIn())
    assert not robot.directory.budget.exists()
    with pytest.raises(RefusedError, match="new keys"):
        old.call(CHECK_IN, CheckIn())


@pytest.mark.parametrize("name", ["robot.toml", "keys.json", "pass.json", "enrolment.json"])
def test_enrolling_again_mends_a_file_that_has_no_spare(live, name):
    path = live.add_robot(episodes=2).directory.path
    for damage in lambda file: file.write_bytes(b""), lambda file: file.unlink():
        shutil.rmtree(path / "spare")
        damage(path / name)
        robot = enroll(membership.invite(live.fleet, path.name, again=True).text(), path)
        assert live.remote(robot).call(CHECK_IN, CheckIn()).consent == robot.directory.state.consent
        assert len(robot.session.unretired_logs()) == 2


def test_isolation_holds_at_once_on_an_open_connection_and_erasure_still_arrives(live):
    robot = live.add_robot(episodes=2)
    remote, clip = live.remote(robot), fall_clip(started=NOW)
    (node := SuperNode(remote.relay, robot.directory.tls_key, None)).connect()
    report = HealthReport(day=NOW.date(), policy_sha256="0" * 64, episodes=1, successes=1, falls=0)
    assert covey("fleet", "isolate", robot.name, "--fleet", live.fleet.path).returncode == 0
    for call in (
        node.receive,
        lambda: remote.call(UPLOAD_CLIP, whole_chunk(clip)),
        lambda: remote.call(REPORT_HEALTH, report),
        lambda: download(remote, f"targets/releases/{'0' * 64}.1.bundle"),
    ):
        with pytest.raises(RefusedError, match="isolated"):
            call()
    request = erasures.request(live.fleet, owner(robot))
    in_process.sync(robot, remote)
    assert robot.episodes.logs() == []
    eventually(
        lambda: (
            next(swept for swept in erasures.run(live.fleet) if swept.id == request.id).completed
        )
    )


@pytest.mark.both_stores
def test_a_clip_is_kept_once_for_each_robot_and_none_learns_of_anothers(live):
    first, second, clip = live.add_robot(), live.add_robot(), fall_clip(started=NOW)
    question = ClipChunk(sha256=sha256(clip), size=len(clip))
    before = live.fleet.verify_ledger().kinds.get("clip.received", 0)
    assert [live.remote(first).call(UPLOAD_CLIP, whole_chunk(clip)).held for _ in range(2)] == [
        len(clip)
    ] * 2
    assert [live.remote(sender).call(UPLOAD_CLIP, question).held for sender in (first, second)] == [
        len(clip),
        0,
    ]
    assert live.fleet.verify_ledger().kinds["clip.received"] == before + 1
    assert inventory.read(live.fleet, first.name, sha256(clip)).to_bytes() == clip


@pytest.mark.both_stores
def test_an_upload_goes_on_where_a_cut_or_a_killed_gateway_left_it(live):
    cable = live.cable()
    robot, clip = live.add_robot(server=cable.address), fall_clip(1, NOW)
    remote, granted = live.remote(robot), []

    def allowance(size):
        granted.append(min(size, 100))
        if len(granted) == 6:
            cable.cut()
        if len(granted) == 12:
            live.server.part("gateway").kill()
        return granted[-1]

    eventually(
        lambda: robot.door.send_clip(remote, clip, robot.contract, allowance), ConnectionError
    )
    assert holds(live, robot, clip)
    assert len(granted) > 12
    assert sum(size for size in granted if size != 64) <= len(clip) + 200  # 64 is a question
    assert not any((live.fleet.path / "uploads" / robot.name).iterdir())


def test_messages_past_the_limits_are_refused(live):
    remote, name = live.remote(live.add_robot()), "0" * 64
    with pytest.raises(ConnectionError, match="larger than max"):
        remote.call(UPLOAD_CLIP, ClipChunk.model_construct(data=bytes(rpc.MAX_MESSAGE_BYTES + 1)))
    with pytest.raises(InputError, match="at most 1048576 bytes"):
        remote.call(
            UPLOAD_CLIP, ClipChunk.model_construct(sha256=name, size=2**21, data=bytes(2**20 + 1))
        )
    with pytest.raises(InputError, match="the limit is 16,777,216"):
        remote.call(UPLOAD_CLIP, ClipChunk(sha256=name, size=2**24 + 1))


def test_bytes_that_are_no_message_and_unknown_calls_get_their_status_codes(live):
    channel = live.remote(live.add_robot())._channel
    for method, code in ("CheckIn", "INVALID_ARGUMENT"), ("Unknown", "UNIMPLEMENTED"):
        with pytest.raises(grpc.RpcError) as raised:
            channel.unary_unary(f"/covey.v1.Gateway/{method}")(b"\xff", timeout=20)
        assert raised.value.code().name == code


def test_a_robot_that_calls_too_much_is_refused_and_others_are_not(live):
    greedy, other = live.remote(live.add_robot()), live.remote(live.add_robot())

    def call(_):
        try:
            greedy.call(CHECK_IN, CheckIn())
        except ConnectionError as error:
            return str(error)

    with ThreadPoolExecutor(2 * limits.IN_FLIGHT) as pool:
        assert "8 at once" in " ".join(filter(None, pool.map(call, range(400))))
    assert other.call(CHECK_IN, CheckIn()).hardware == "toy"


def test_the_rate_allows_a_burst_and_then_a_steady_pace():
    allowance = limits.RateLimiter(0.0)
    assert sum(allowance.admit(0.0) for _ in range(1000)) == 500
    assert sum(allowance.admit(at / 1000) for at in range(1, 2006)) == 200


@pytest.mark.both_stores
def test_no_request_makes_the_server_fail(live):
    remote = live.remote(live.add_robot())
    texts = st.text(max_size=70) | st.sampled_from(
        ["0" * 64, "2026-01-01", "a\0b", "../x", *routes.ROUTES - {routes.PULL}, NOW.isoformat()]
    )
    kinds = {8: st.booleans(), 9: texts, 12: st.binary(max_size=70), 13: st.integers(0, 2**32 - 1)}

    @given(st.sampled_from(list(CALLS.values())), st.data())
    def check(call, data):
        message = getattr(pb, call.request.wire_name)
        fields = {
            field.name: data.draw(kinds[field.type])
            for field in message.DESCRIPTOR.fields
            if field.type in kinds
        }
        with suppress(InputError, RefusedError):  # ConnectionError would be the server's failure
            remote.call(call, call.request.model_construct(**fields))

    for _ in range(3):
        check()
    assert all(live.health().values())


def test_robots_reach_only_the_fleets_routes_and_nobody_else_reaches_the_superlink(live):
    remote = live.remote(live.add_robot())
    for route in "register-node", "get-fab", "confirm-message-received", "../control/start-run":
        with pytest.raises(InputError, match="fleet's routes"):
            remote.relay(route, b"")
    parts = live.server.process.children()
    listening = {
        connection.laddr
        for part in parts
        for connection in part.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert {address.ip.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}
    (link,) = (
        connection.laddr.port
        for connection in live.server.part("coordinator").net_connections()
        if connection.status == psutil.CONN_LISTEN
    )
    for path in "/v1/control/start-run", "/v1/fleet/activate-node", "/docs":
        assert httpx.post(f"http://127.0.0.1:{link}{path}", trust_env=False).status_code == 403


def test_a_node_cannot_connect_with_anothers_key(live):
    robot, other = live.add_robot(), live.add_robot()
    with pytest.raises(RefusedError, match="Invalid SuperNode authentication"):
        SuperNode(live.remote(robot).relay, other.directory.tls_key, None).connect()


def test_metrics_count_and_neither_they_nor_the_log_name_anyone(live):
    live.remote(live.add_robot()).call(CHECK_IN, CheckIn(ready=True))
    metrics = httpx.get(f"http://{live.fleet.settings.monitor}/metrics", trust_env=False).text
    assert 'covey_calls_total{code="OK",method="CheckIn"}' in metrics
    assert 'covey_robots{state="ready"} 0.0' not in metrics
    assert 'covey_robots{state="ready"}' in metrics
    assert live.server.events()[0]["event"] == "a part started"
    for word in "robot-", "owner-", "127.0.0.1":
        assert word not in metrics + live.server.log.read_text()


@pytest.mark.full_size
def test_a_second_server_is_refused_and_ctrl_c_or_a_kill_leaves_nothing_running(live):
    second = covey("serve", "--fleet", live.fleet.path)
    assert (second.returncode, "already running" in second.stderr) == (2, True)
    assert len(live.server.process.children()) == 2
    assert live.server.end(signal.SIGINT) == 0
    assert live.serve().server.end(signal.SIGKILL) == -signal.SIGKILL
    with eventually(lambda: socket.create_server(("127.0.0.1", live.port)), OSError):
        taken = covey("serve", "--fleet", live.fleet.path)
    assert (taken.returncode, "address already in use" in taken.stderr) == (2, True)
    live.serve()
