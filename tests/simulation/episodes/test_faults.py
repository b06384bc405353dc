import mujoco
import numpy as np
import pytest

from covey.core.episode import ACTION, OBSERVATION
from covey.core.runtime import PolicyRuntime
from covey.simulation.episodes.closed_loop import run_episodes
from covey.simulation.episodes.faults import FaultInjector
from covey.simulation.robot import BASE_FILE

ONE, ACTIVE = np.arange(1), np.ones(1, dtype=bool)


@pytest.fixture(scope="module")
def base(quadruped):
    return PolicyRuntime((quadruped.policies / BASE_FILE).read_bytes())


def drive(robot, conditions, steps=8):
    """Send 0.1, 0.2 and so on. Gives what the policy saw, what arrived, and the joints' places."""
    rng = np.random.default_rng(0)
    world, seen, arrived, places = robot.world(1, rng), [], [], []
    step, faulty = world.step, FaultInjector(world, robot.contract, rng)
    world.step = lambda action, active: (arrived.append(action[0]), step(action, active))
    faulty.place(ONE, conditions)
    for at in range(steps):
        seen.append(faulty.observe()[0])
        places.append(robot.contract.actions(world.joints().position[0]))
        faulty.step(np.full((1, 12), 0.1 * (at % 8 + 1)), ACTIVE)
    return np.array(seen), np.array(arrived), np.array(places)


@pytest.mark.parametrize("steps", [0, 0.25, 1, 2.5])
def test_a_delay_holds_actions_back_and_the_policy_still_sees_what_it_sent(quadruped, steps):
    seen, arrived, places = drive(quadruped, {"delay_s": steps / 50})
    assert arrived[3:, 0] == pytest.approx(0.1 * (np.arange(4, 9) - steps))
    assert steps < 1 or arrived[0] == pytest.approx(places[0])
    echo = seen[:, quadruped.contract.columns("last_action").start]
    assert echo == pytest.approx(0.1 * np.arange(8))


def test_a_stuck_joint_keeps_its_first_target_and_a_weak_one_pulls_less(quadruped):
    faults = {"stuck_joint": 4.7, "weak_joint": 2.2, "weak_joint_strength": 0.25}
    _, arrived, places = drive(quadruped, faults)
    sent = 0.1 * np.arange(1, 9)
    assert arrived[:, 4] == pytest.approx(places[0, 4])
    assert arrived[:, 2] - places[:, 2] == pytest.approx(0.25 * (sent - places[:, 2]))
    assert np.delete(arrived, [2, 4], axis=1) == pytest.approx(np.outer(sent, np.ones(10)))


def test_noise_and_drop_outs_reach_the_sensors_and_not_the_command(quadruped):
    contract = quadruped.contract
    joints, command = contract.columns("joint_offset"), contract.columns("command")
    clean, noisy, lost = (
        drive(quadruped, fault, steps=200)[0]
        for fault in ({}, {"sensor_noise": 2}, {"sensor_dropout": 0.5})
    )
    assert np.std((noisy - clean)[:40, joints] * 5) == pytest.approx(2, rel=0.1)
    assert np.array_equal(noisy[:, command], clean[:, command])
    assert (lost[1:, joints] == lost[:-1, joints]).all(axis=1).mean() == pytest.approx(0.5, abs=0.2)
    assert np.array_equal(lost[:, contract.columns("gait_clock")], clean[:, -2:])


def test_faults_decide_episodes_and_leave_their_neighbours_alone(quadruped, base):
    def logs(*conditions):
        return run_episodes(quadruped, base, conditions, np.random.default_rng(0), record=True)

    plain, late = logs({}, {}), logs({}, {"delay_s": 0.1})
    assert (plain.succeeded.tolist(), late.succeeded.tolist()) == ([True, True], [True, False])
    assert late.logs[0][OBSERVATION] == pytest.approx(plain.logs[0][OBSERVATION], abs=1e-4)
    assert late.logs[1][ACTION] == pytest.approx(base(late.logs[1][OBSERVATION]), abs=1e-5)


def test_a_fall_on_the_last_step_counts_and_is_logged(quadruped, base, monkeypatch):
    def run():
        conditions, rng = [{}, {"delay_s": 0.1}], np.random.default_rng(0)
        return run_episodes(quadruped, base, conditions, rng, record=True)

    steps = int(run().steps[1])
    shorter = quadruped.contract.model_copy(update={"episode_steps": steps})
    monkeypatch.setattr(quadruped, "contract", shorter)
    ran = run()
    assert (ran.fell.tolist(), ran.steps.tolist()) == ([False, True], [steps, steps])
    assert [len(log[ACTION]) for log in ran.logs] == [steps, steps + 1]
    assert shorter.fallen(ran.logs[1])[-2:].tolist() == [False, True]


def test_the_worlds_torques_and_the_effort_are_mujocos(quadruped, base):
    conditions = {"motor_strength": 0.8, "weak_leg_strength": 0.5, "load_kg": 9}
    options = {"record": True, "film": True, "measure": True}
    ran = run_episodes(quadruped, base, [conditions], np.random.default_rng(0), **options)
    model, targets = quadruped.model(conditions), quadruped.contract.targets(ran.logs[0][ACTION])
    data, torques = mujoco.MjData(model), []
    for state, target in zip(ran.states[0, 1:], targets, strict=False):
        mujoco.mj_setState(model, data, state, mujoco.mjtState.mjSTATE_FULLPHYSICS)
        data.ctrl[:] = target
        mujoco.mj_forward(model, data)
        torques.append(data.actuator_force.copy())
    power = np.abs(torques * ran.states[0, 1:, -12:]).sum(axis=1).mean()
    assert ran.effort.power_w == pytest.approx([power], rel=0.02)
    assert ran.effort.torque_nm**2 == pytest.approx([np.square(torques).mean(0).max()], rel=0.02)
    assert ran.effort.jerk**2 == pytest.approx([np.square(np.diff(targets, 2, axis=0)).mean()])


@pytest.mark.parametrize("training", [False, True])
def test_a_resumed_world_goes_on_as_the_first_did(quadruped, base, training):
    conditions, contract = {"friction": 0.7, "slope_deg": 8}, quadruped.contract
    rng = np.random.default_rng(0)
    ran = run_episodes(quadruped, base, [conditions], rng, record=True, film=True)
    log, states = ran.logs[0], ran.states[0]
    world = quadruped.world(1, rng, training=training)
    world.place(ONE, conditions)
    world.resume(ONE, quadruped.model(conditions), states[113], log[OBSERVATION][113])
    for at in range(113, 116):
        assert world.states()[0] == pytest.approx(states[at], abs=2 if training else 1e-6)
        seen = (world.observe()[0] - log[OBSERVATION][at]) * contract.observation_scale
        assert np.abs(seen).max() < (0.7 if training else 0.25)
        assert seen[contract.columns("last_action").start :] == pytest.approx(0, abs=1e-5)
        world.step(log[ACTION][at : at + 1], ACTIVE)
