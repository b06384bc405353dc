from covey.lab.simulate.settings import resolve
from covey.server.runs import execution
from covey.server.training.run_file import RunFile
from covey.simulation.loading import load_robot
from covey.strategies.fedsgd import FedSgd


def test_a_simulation_takes_its_robots_drift_unless_it_gives_one():
    def strategy(robot, **given):
        return resolve({"simulation": {"robot": robot}} | given, "a test").configured_strategy

    assert strategy("arm").drift == load_robot("arm").drift != FedSgd().drift
    assert strategy("quadruped").drift == FedSgd().drift
    assert strategy("arm", strategy={"name": "fedsgd", "drift": 0.1}).drift == 0.1
    assert not hasattr(strategy("arm", strategy={"name": "fedadam"}), "drift")


def test_a_fleets_run_takes_its_robots_drift(world):
    world.fleet.settings = world.fleet.settings.model_copy(update={"simulated_as": "arm"})
    strategy = execution.submit(world.fleet, RunFile()).settings["strategy"]
    assert strategy["drift"] == load_robot("arm").drift
