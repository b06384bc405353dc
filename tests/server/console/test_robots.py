import pytest

from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import CheckIn
from covey.core.protocol.token import Token
from covey.server import membership, overview
from covey.server.alerts import notifications
from covey.server.api.operation import API
from tests.server.console.support import HOSTILE, Site


def test_budget_and_reason_show_only_while_there_is_consent_to_monitoring(world, site):
    watched, private = world.add_robot(*Purpose), world.add_robot(Purpose.RECORD, Purpose.TRAIN)
    for robot in watched, private:
        world.work(robot, 4)
        spent = {log.id: robot.directory.settings.floor.most for log in robot.episodes.logs()[:3]}
        account = robot.session.budget.account().model_copy(update={"episodes": spent})
        robot.directory.budget.write_bytes(account.to_json())
        state = CheckIn(hindrance="too hot", budget_tenths=robot.budget_tenths())
        world.gateway(robot).check_in(state)

    def shown():
        items = site.user("operator").get(f"{API}/robots").json()["items"]
        return [(row["release"], row["hindrance"], row["budget_left"]) for row in items]

    assert shown() == [(1, "too hot", 0.2), (1, None, None)]
    world.withdraw(watched, Purpose.MONITORING)
    assert shown() == [(1, None, None)] * 2


def test_an_outdated_robots_page_says_what_to_do(world, site):
    old, new = world.add_robots(2)
    world.gateway(old).check_in(CheckIn(protocol=1))
    operator = site.user("operator")
    assert "Upgrade Covey on the robot" in operator.get("/robot", params={"name": old.name}).text
    assert "utdated" not in operator.get("/robot", params={"name": new.name}).text


@pytest.mark.both_stores
def test_the_list_is_paged_searched_and_filtered(world, site):
    world.add_robot(site="100% Lab"), world.add_robot(site="100 Lab")
    for number in range(51):
        membership.invite(world.fleet, f"new-{number:02d}", subjects=["owner"], hardware="toy")
    operator = site.user("operator")

    def names(**query):
        page = operator.get(f"{API}/robots", params=query).json()
        return [row["name"] for row in page["items"]], page["total"]

    assert names(page=2) == (["new-50", "robot-0", "robot-1"], 53)
    assert names(q="0% lab") == (["robot-0"], 1)
    assert names(state="online") == (["robot-0", "robot-1"], 2)
    world.clock.sleep(2 * 86_400)
    assert names(state="offline")[1] == names()[1] == 2


@pytest.mark.browser
def test_an_operator_sees_invites_and_isolates_robots(served, browse):
    tab = browse(served.fleet, "operator")
    tab.sees("No robots yet")
    hot, private = served.add_robot(*Purpose, site=HOSTILE), served.add_robot(Purpose.RECORD)
    served.work(hot, 2)
    for robot in hot, private:
        robot.door.check_in(served.gateway(robot), CheckIn(hindrance="too hot", budget_tenths=7))
    tab.follow("Invite a robot")
    tab.fill("Robot's name", "no spaces")
    tab.fill("Subjects", "owner-8\n\n owner-9 ")
    tab.press("Make token")
    tab.sees("ASCII letters")
    tab.fill("Robot's name", "newcomer")
    tab.press("Make token")
    assert Token.read(tab.page.locator(".secret code").inner_text().split()[-1]).secret
    tab.look("invite")
    assert overview.find(served.fleet, "newcomer").subjects == ("owner-8", "owner-9")

    tab.follow("Robots")
    for text in "Too hot", "70%", "No consent to monitoring", HOSTILE, "Not enrolled yet":
        tab.sees(text)
    tab.look("robots")
    tab.follow(hot.name)
    tab.press("Isolate")
    tab.sees(f"{hot.name} is isolated")
    tab.look("robot")
    assert served.gateway(hot).check_in(CheckIn()).isolated
    tab.press("Let it back in")
    tab.sees("back in the fleet")
    assert not served.gateway(hot).check_in(CheckIn()).isolated

    with served.fleet.transaction() as ledger:
        notifications.queue(served.fleet, ledger.connection, "drill", "the disk is nearly full")
    tab.follow("Alerts")
    tab.sees("the disk is nearly full")
    tab.look("alerts")


def test_an_operator_takes_robots_through_their_lives(embedded):
    stolen, old, sold = embedded.add_robots(3)
    operator = Site(embedded.fleet).user("operator")
    sheet = {"file": ("robots.csv", b"robot,subject,hardware\nnew,ann,toy\n")}
    assert operator.post(f"{API}/robots/import", files=sheet).json()["robots"][0]["token"]
    assert "new,covey1." in operator.submit("/robots/import", files=sheet).text

    def page(name):
        return operator.get("/robot", params={"name": name}).text

    assert "Withdraw the invitation" in page("new")
    for step, name in ("uninvite", "new"), ("revoke", stolen.name), ("retire", old.name):
        operator.submit(f"/robot/{step}", robot=name)
    operator.submit("/robot/move", robot=sold.name, subjects="buyer", site="home", hardware="toy")
    states = [overview.find(embedded.fleet, name).state for name in ("new", stolen.name, old.name)]
    assert states == ["invitation withdrawn", "revoked", "retired"]
    assert "invitation withdrawn" in page("new").lower()
    assert operator.get("/robots").text.count("Wipe not confirmed yet") == 3
    embedded.sync()
    assert all("Wipe confirmed on 2030-01-07" in page(robot.name) for robot in embedded.robots)
