"""What a robot's account allows at robot level, and what it tells of its episodes' budgets."""

import pytest

from covey.client.settings.floor import Floor
from covey.client.storage.budget import BelowFloorError, Budget
from covey.privacy.dp.plan import Plan, epsilon_of


def plan(epsilon, unit="episode"):
    guarantee = {"epsilon": epsilon, "mode": "local", "unit": unit}
    clip = "update" if unit == "robot" else "episode"
    return Plan(guarantee=guarantee, clip=clip, cohort=10, episodes=8, rounds=0, surveys=1)


@pytest.fixture
def budget(tmp_path):
    (made := Budget(tmp_path / "budget.json", Floor())).open_account()
    return made


def test_new_episodes_do_not_renew_the_budget_for_robot_level_runs(budget):
    budget.charge(plan(8), ["earlier"], 1)
    for week in range(5):
        fresh = budget.affordable(plan(3, "robot"), [f"week {week}"])
        budget.charge(plan(3, "robot"), fresh, 1)
    assert epsilon_of(budget.account().robot_level) == pytest.approx(7.66, abs=0.01)
    with pytest.raises(BelowFloorError, match="robot level"):
        budget.affordable(plan(3, "robot"), ["new"])
    with pytest.raises(BelowFloorError, match="robot level"):
        budget.charge(plan(3, "robot"), [], 1)
    assert budget.affordable(plan(8), ["new"]) == ["new"]


def test_an_account_of_format_1_gets_no_refund_at_robot_level(budget, tmp_path):
    (tmp_path / "budget.json").write_text('{"format": 1, "robot": 2.7, "episodes": {}}')
    with pytest.raises(BelowFloorError, match="robot level"):
        budget.affordable(plan(3, "robot"), ["new"])


def test_a_robot_tells_what_its_least_spent_episode_can_pay(budget):
    budget.charge(plan(8), ["spent"], 1)
    budget.charge(plan(3), ["used"], 1)
    lists = [], ["spent"], ["spent", "used"], ["spent", "new"]
    assert list(map(budget.epsilon_left, lists)) == [None, 0, 7.1, 8]
