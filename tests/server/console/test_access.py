import re
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest
from oidc_provider_mock import User, run_server_in_thread
from pydantic import ValidationError

from covey.server import backup
from covey.server.access import credentials, users
from covey.server.access.roles import Role, Scope
from covey.server.alerts import notifications
from covey.server.api.operation import API
from covey.server.console.context import SESSION
from covey.server.console.routing import Guarded
from covey.server.fleet import Fleet, staff
from covey.server.settings.console import Console, Provider
from tests.server.console.support import HOSTILE, Site
from tests.support import World, back_up

PASSWORD = "correct horse battery"
OPEN = {"/sign-in", "/sign-in/link", "/sign-in/oidc", "/sign-in/oidc/callback", "/api/openapi.json"}
PERSONAL = {"/", "/sign-out", "/api", f"{API}/me"}
# Who may use what, by the first word of the path. It is written apart from the routes' own rules.
OWNERS = {
    Role.OFFICER: {"requests", "subjects", "subject", "consent", "holds", "ledger", "reports"},
    Role.ENGINEER: {"runs", "clips", "datasets", "releases", "dossiers", "rollout"},
    Role.OPERATOR: {"robots", "robot", "users", "user"},
    Role.CLIP_VIEWER: {"clip"},
}
OWNERS[Role.ENGINEER] |= {"evaluations", "jobs", "public"}
for holder in Role.OFFICER, Role.ENGINEER, Role.OPERATOR:
    OWNERS[holder].add("alerts")


def routes(site):
    """Every method and path, with a number in each of its blanks."""
    found = [route for route in site.app.routes if route.path != "/static"]
    assert all(isinstance(route, Guarded) for route in found)
    return [
        (method, re.sub(r"{.*?}", "1", route.path)) for route in found for method in route.methods
    ]


def ask(visitor, method, path):
    if method == "POST" and not path.startswith(API):
        return visitor.submit(path)
    return visitor.request(method, path)


def test_every_route_turns_away_guests_and_every_other_role(embedded):
    site = Site(embedded.fleet)
    guest, visitors = site.guest(), {role: site.user(role) for role in Role}
    for method, path in routes(site):
        if path in OPEN:
            continue
        refusal = ask(guest, method, path)
        assert refusal.status_code == 401 or refusal.headers["location"].startswith("/sign-in")
        if path in PERSONAL or path.startswith("/account"):
            continue
        word = re.split(r"[/.]", path.removeprefix(API))[1]
        owners = [role for role, words in OWNERS.items() if word in words]
        assert owners, path
        for role, visitor in visitors.items():
            status = ask(visitor, method, path).status_code
            assert (status == 403) == (role not in owners) and status < 500, (role, method, path)


def test_a_token_that_only_reads_changes_nothing(embedded):
    site = Site(embedded.fleet)
    visitor, reading = site.user(*Role), [scope for scope in Scope if scope.endswith(":read")]
    token = credentials.create_token(site.fleet, "+".join(Role), "reads", reading)
    for method, path in routes(site):
        if path.startswith(API) and method != "GET":
            reply = visitor.request(method, path, headers={"authorization": f"Bearer {token}"})
            assert reply.status_code == 403, path


def test_every_form_needs_its_token_and_the_api_takes_no_cookie(embedded):
    site = Site(embedded.fleet)
    visitor, other = site.user(*Role), site.user(*Role)
    own, foreign = (
        re.search(r'name="csrf" value="(\w+)"', browser.get("/account").text)[1]
        for browser in (visitor, other)
    )
    del visitor.headers["authorization"]
    for method, path in routes(site):
        if path.startswith(API):
            assert visitor.request(method, path).status_code == 401
        elif method == "POST":
            for csrf, origin in ("", "same-origin"), (foreign, "same-origin"), (own, "cross-site"):
                reply = visitor.post(path, data={"csrf": csrf}, headers={"sec-fetch-site": origin})
                assert reply.status_code == 403 and "another site" in reply.text, path


def test_answers_carry_a_strict_policy_and_users_text_stays_text(site):
    operator = site.user("operator")
    assert operator.submit("/users", name=HOSTILE, roles=["officer"]).status_code == 200
    for path, query in (
        ("/users", {"q": HOSTILE}),
        ("/user", {"name": HOSTILE}),
        ("/api", {}),
        ("/none", {}),
    ):
        reply = operator.get(path, params=query)
        policy = reply.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        assert "<script>alert" not in reply.text
        assert ("&lt;script&gt;alert(1)" in reply.text) == bool(query)


def test_wrong_passwords_are_limited_and_look_like_wrong_names(embedded):
    site = Site(embedded.fleet)
    users.set_password(
        site.fleet, users.add(site.fleet, "Officer@Example.com", ["officer"]).name, PASSWORD
    )
    guest, name = site.guest(), "officer@example.com"
    unknown = guest.submit("/sign-in", name="nobody", password=PASSWORD).json()
    for _ in range(5):
        assert guest.submit("/sign-in", name=name, password="wrong").json() == unknown
    assert guest.submit("/sign-in", name=name.upper(), password=PASSWORD).status_code == 429
    embedded.clock.sleep(15 * 60)
    reply = guest.submit("/sign-in", name=name, password=PASSWORD, next="//elsewhere.example")
    assert reply.json() == {"go": "/"} and "httponly" in reply.headers["set-cookie"].lower()
    assert name in guest.get("/account").text
    stored = (site.fleet.path / "fleet.db").read_bytes()
    assert b"$argon2id$" in stored and guest.cookies[SESSION].encode() not in stored
    embedded.clock.sleep(12 * 3600)
    assert guest.get("/account").status_code == 303


@pytest.mark.both_stores
def test_a_link_works_once_and_a_new_password_ends_other_sessions(site):
    older, guest = site.user("officer"), site.guest()
    link = credentials.sign_in_link(site.fleet, "officer")
    assert guest.get(link).status_code == guest.get(link).status_code == 200
    (secret,) = parse_qs(urlsplit(link).query)["secret"]
    assert guest.submit("/sign-in/link", secret=secret).json() == {"go": "/requests"}
    assert "has been used" in site.guest().submit("/sign-in/link", secret=secret).text
    assert older.submit("/account/password", new=PASSWORD, again=PASSWORD).status_code == 403
    assert "12 to" in guest.submit("/account/password", new="short", again="short").text
    assert guest.submit("/account/password", new=PASSWORD, again=PASSWORD).status_code == 200
    assert (older.get("/account").status_code, guest.get("/account").status_code) == (303, 200)
    guest.submit("/sign-out")
    assert guest.get("/account").status_code == 303


@pytest.mark.both_stores
def test_a_token_follows_its_holders_roles_and_each_act_names_its_user(site):
    operator, both = site.user("operator"), site.user("operator", "officer")
    change = {"name": "operator+officer", "roles": ["officer"]}
    assert operator.put(f"{API}/users", json=change).status_code == 200
    assert both.get(f"{API}/users").status_code == 403
    assert "last operator" in operator.delete(f"{API}/users", params={"name": "operator"}).text
    assert "no role" in both.submit("/account/tokens", label="more", scopes=["users:write"]).text
    with site.fleet.reading() as connection:
        ledger = site.fleet.ledger(connection)
        *_, (_, kind, facts) = ledger.about(staff("operator"))
        (act,) = ledger.entries(facts["entries"][0], facts["entries"][1] + 1)
    assert kind == "user.acted" and "user.changed" in act.leaf
    operator.delete(f"{API}/users", params={"name": "operator+officer"})
    assert both.get(f"{API}/me").status_code == 401


def test_a_restore_readmits_no_user_and_no_token(embedded, tmp_path):
    fleet = embedded.fleet
    visitor, _ = Site(fleet).user("officer"), Site(fleet).user("engineer")
    back_up(fleet, tmp_path / "backup")
    users.remove(fleet, "engineer")
    assert credentials.bearer(fleet, "session", visitor.cookies[SESSION])
    backup.restore(
        tmp_path / "backup", tmp_path / "again", fleet.vault.path, take_over=True, clock=fleet.clock
    )
    with (again := Fleet(tmp_path / "again", fleet.clock)).reading() as connection:
        assert [user.name for user in users.listed(connection)] == ["officer"]
    assert not credentials.bearer(again, "session", visitor.cookies[SESSION])


def test_a_local_provider_signs_in_only_known_and_verified_people(tmp_path, monkeypatch):
    monkeypatch.setenv("COVEY_OIDC_SECRET", "secret")
    monkeypatch.setenv("AUTHLIB_INSECURE_TRANSPORT", "1")
    known = {"email": "Officer@example.com", "email_verified": True}
    people = {
        "unverified": known | {"email_verified": False},
        "stranger": known | {"email": "stranger@example.com"},
        "officer": known,
        "successor": known,
    }
    claims = [User(sub=name, claims=claims) for name, claims in people.items()]
    with run_server_in_thread(user_claims=claims, require_nonce=True) as server:
        provider = Provider(issuer=f"http://127.0.0.1:{server.server_port}", client_id="covey")
        site = Site(World(tmp_path / "fleet", console=Console(oidc=provider)).fleet)
        users.add(site.fleet, "officer@example.com", ["officer"])

        def returning(guest, person):
            there = guest.get("/sign-in/oidc").headers["location"]
            return httpx.post(there, data={"sub": person}, trust_env=False).headers["location"]

        for person in (*people, "officer"):
            guest = site.guest()
            guest.get(returning(guest, person))
            assert (guest.get("/account").status_code == 200) == (person == "officer")
        victim, intruder = site.guest(), site.guest()
        victim.get("/sign-in/oidc")
        assert "not begun in this browser" in victim.get(returning(intruder, "officer")).text


@pytest.mark.parametrize(
    "fields",
    [
        {"listen": "0.0.0.0:8472"},
        {"url": "http://covey.example.com"},
        {"url": "https://example.com/covey"},
        {"oidc": {"issuer": "http://id.example.com", "client_id": "covey"}},
    ],
)
def test_settings_that_would_send_passwords_in_the_clear_are_refused(fields):
    with pytest.raises(ValidationError, match="https"):
        Console.model_validate(fields)


def test_a_body_past_the_limit_is_refused(embedded):
    reply = Site(embedded.fleet).guest().submit("/sign-in", name="x" * 100_000, password="x")
    assert reply.status_code == 413


@pytest.mark.browser
def test_an_operator_adds_a_user_who_then_signs_in_by_keyboard(served, browse):
    tab = browse(served.fleet, "operator")
    tab.follow("Users")
    tab.fill("Name For single", HOSTILE)
    tab.press("Add user")
    tab.sees("Choose at least one role")
    tab.page.get_by_label("clip-viewer").check()
    tab.press("Add user")
    link = tab.page.locator(".secret code").inner_text()
    tab.look("users")
    tab.follow("API")
    tab.look("api")

    theirs = browse(served.fleet)
    theirs.page.goto(link)
    theirs.press("Continue")
    theirs.sees("API tokens")
    theirs.fill("New password", PASSWORD)
    theirs.fill("Repeat it", PASSWORD)
    theirs.press("Save password")
    theirs.sees("Your password is saved")
    theirs.look("account")
    theirs.press("Sign out")
    theirs.sees("You have signed out")
    theirs.look("sign-in")
    theirs.page.get_by_label("Name").focus()
    theirs.page.keyboard.type(HOSTILE)
    theirs.page.keyboard.press("Tab")
    theirs.page.keyboard.type(f"{PASSWORD}\n")
    theirs.sees(HOSTILE.lower())


def test_each_role_sees_the_alerts_about_its_own_work(embedded):
    site = Site(embedded.fleet)
    kinds = ["request.overdue", "sweep.stopped", "rollout.weak", "robots.outdated", "new"]
    with site.fleet.transaction() as ledger:
        for kind in reversed(kinds):
            notifications.queue(site.fleet, ledger.connection, kind, "words")
    for role, theirs in ("officer", kinds[:2]), ("engineer", kinds[2:4]), ("operator", kinds):
        visitor = site.user(role)
        page = visitor.get(f"{API}/alerts", params={"q": "words"}).json()
        assert ([alert["kind"] for alert in page["items"]], page["total"]) == (theirs, len(theirs))
        assert 'href="/alerts"' in visitor.get("/account").text


def test_only_who_may_read_of_subjects_can_name_one_in_a_run(world, site):
    world.add_robots(2)
    engineer, both = site.user("engineer"), site.user("engineer", "officer")
    for subject in "owner-0", "stranger":
        for path in "/runs/forecast", "/runs/start":
            assert engineer.post(API + path, json={"without": subject}).status_code == 403
        assert engineer.submit("/runs/new", without=subject).status_code == 403
    assert 'name="without"' not in engineer.get("/runs/new").text
    assert 'name="without"' in both.get("/runs/new").text
    found = both.post(f"{API}/runs/forecast", json={"without": "owner-0"}).json()
    assert found["without"]["left_out"] == ["robot-0"]


def test_a_link_on_another_site_opens_no_clip(site):
    viewer = site.user("clip-viewer")
    for origin, status in ("cross-site", 403), ("same-site", 403), ("same-origin", 400):
        reply = viewer.get("/clip/video?name=0&camera=0", headers={"sec-fetch-site": origin})
        assert reply.status_code == status
