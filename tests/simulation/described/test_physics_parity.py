"""A described robot moves as its model does in plain MuJoCo."""

import copy
import random
import re

import mujoco
import numpy as np
import pytest
import tomli_w

from covey.core.errors import InputError
from covey.simulation.backends.isaac.layout import layout as isaac_layout
from covey.simulation.described.description import FILE
from covey.simulation.loading import load_robot

ONE, ALL = np.arange(1), np.ones(1, bool)
FULL = mujoco.mjtState.mjSTATE_FULLPHYSICS

# What drives the joint J, the contract's control, and MuJoCo's control for a target of one.
ACTUATORS = [
    ('<position joint="J" kp="9" kv=".3"/>', "position", 1),
    ('<position joint="J" kp="9" kv=".3" forcerange="-2 .4"/>', "position", 1),
    ('<position joint="J" kp="2" kv=".1" gear="-2" ctrlrange="-.1 .5"/>', "position", -2),
    ('<position joint="J" kp="9" dampratio=".7" inheritrange=".2"/>', "position", 1),
    ('<position joint="J" kp="9" kv=".3" timeconst=".05"/>', "position", 1),
    ('<position joint="J" kp="9" kv=".3" delay=".012" nsample="8"/>', "position", 1),
    ('<position jointinparent="J" kp="9" kv=".3"/>', "position", 1),
    ('<position joint="J" kp="9"/><velocity joint="J" kv=".4"/>', "position", 1),
    ('<position joint="J" kp="9" kv=".3"/><motor joint="J" gear="3"/>', "position", 1),
    ('<general joint="J" gainprm="2" biastype="affine" biasprm=".1 -8 -.3"/>', "position", 4),
    ('<pid joint="J" kp="9" kv=".3" ki="4"/>', "position", 1),
    ('<velocity joint="J" kv=".2" gear="1.5" forcerange="-.1 1"/>', "velocity", 1.5),
    ('<intvelocity joint="J" kp="9" kv=".3" actrange="-.3 .1"/>', "velocity", 1),
    ('<motor joint="J" gear="-4" ctrlrange="-.05 1"/>', "torque", -0.25),
    ('<general joint="J" gainprm="2" dyntype="filter" dynprm=".03"/>', "torque", 0.5),
]
JOINTS = ["", 'actuatorfrcrange="-1.5 .6"', 'actuatorgravcomp="true"', 'frictionloss=".05"']
OPTIONS = [
    "<option/>",
    '<option integrator="implicitfast" cone="elliptic" impratio="5"/>',
    '<option integrator="RK4" gravity="1 -2 -9"/>',
    '<option integrator="implicit" density="100" viscosity=".1" wind="1 0 0"/>',
    '<option solver="PGS" iterations="3"/>',
    '<option iterations="1" ls_iterations="5"><flag eulerdamp="disable"/></option>',
    '<option noslip_iterations="2"><flag clampctrl="disable" limit="disable"/></option>',
]
EXTRAS = [
    "",
    '<equality><joint joint1="wrist" joint2="elbow" polycoef="0 -.5 0 0 0"/></equality>',
    '<actuator><position joint="wrist" kp="2" kv=".05"/></actuator>',
    '<actuator><dcmotor joint="wrist" motorconst=".2" resistance="1"/></actuator>',
    '<actuator><damper joint="elbow" kv="1" ctrlrange="0 1"/></actuator>',
    '<keyframe><key name="bent" time="3"/></keyframe>',
    '<equality><connect body1="hand" body2="handle" anchor="0 0 0" solref=".3 1"/></equality>',
    '<contact><pair geom1="palm" geom2="ground" friction=".2 .2 .01 0 0"/></contact>',
]
GROUNDS = [
    '<geom name="ground" type="plane" size="0 0 1" friction=".6"/>',
    '<body pos="0 0 -.3"><geom name="ground" type="plane" size="0 0 1"/></body>',
    '<geom name="ground" type="box" size="2 2 .1" pos="0 0 -.5"/>',
    '<geom name="ground" type="hfield" hfield="dunes" pos="0 0 -.4"/>',
]
LINK = '<geom type="capsule" size=".02" fromto="0 0 0 .15 0 0" friction=".3"/>'
MODEL = f"""<mujoco><compiler angle="radian"/><include file="included.xml"/>
<size memory="256K"/>
<default><joint axis="0 1 0" range="-1 1" armature=".01" damping=".02"/></default>
<asset><hfield name="dunes" nrow="2" ncol="3" size="2 2 .1 .1" elevation="0 1 0 1 .5 0"/></asset>
<worldbody>{{ground}}<body name="handle" mocap="true" pos=".3 0 .2"/>
<body name="base" pos="0 0 .2">{{base}}<geom type="box" size=".2 .15 .03"/>
 <body pos="0 0 .1" gravcomp="{{gravcomp}}"><joint name="shoulder" {{shoulder}}/>{LINK}
  <body pos=".15 0 0"><joint name="elbow" {{elbow}}/>{LINK}
   <body name="hand" pos=".15 0 0"><joint name="wrist"/><geom name="palm" size=".02" pos=".05 0 0"/>
    <body><joint name="left" axis="0 0 1"/><geom size=".01" pos=".1 .03 0"/></body>
    <body><joint name="right" axis="0 0 -1"/><geom size=".01" pos=".1 -.03 0"/></body>
</body></body></body></body></worldbody>
<tendon><fixed name="grip"><joint joint="left" coef=".5"/><joint joint="right" coef=".5"/></fixed>
</tendon><actuator>{{actuators}}</actuator>{{extra}}</mujoco>"""
GRIPPER = (
    '<general name="gripper" tendon="grip" gainprm=".01" biastype="affine" biasprm="0 -2 -.1" '
    'ctrlrange="0 255" forcerange="-.5 .5"/>'
)


def write(folder, motors, description=(), *, option="<option/>", floating=False, **parts):
    """`motors` are the contract's actuators."""
    plain = {"ground": "", "gravcomp": 0, "shoulder": "", "elbow": "", "extra": "", "actuators": ""}
    base = "<freejoint/>" if floating else ""
    (folder / "arm.xml").write_text(MODEL.format(base=base, **plain | parts))
    (folder / "included.xml").write_text(f"<mujoco>{option}</mujoco>")
    contract = {
        "hardware": "arm",
        "control_hz": 50,
        "episode_steps": 40,
        "actuators": motors,
        "observation": [{"name": "joint_position_rad", "size": len(motors)}],
    }
    success = [{"channel": "joint_position_rad", "at_most": 0.01}]
    fields = {"model": "arm.xml", "contract": contract, "success": success, "start": {"spread": 0}}
    (folder / FILE).write_text(tomli_w.dumps(fields | dict(description)))
    return folder


def generated(folder, seed):
    """A robot, and for each of its actuators MuJoCo's control for a target of one."""
    rng = random.Random(seed)
    chosen = {"shoulder": ACTUATORS[seed % len(ACTUATORS)], "elbow": rng.choice(ACTUATORS)}
    xml = [
        text.replace(" ", f' name="{name}_motor" ', 1).replace("J", name)
        for name, (text, _, _) in chosen.items()
    ]
    motors = [{"name": name, "control": control} for name, (_, control, _) in chosen.items()]
    per_target = {f"{name}_motor": factor for name, (_, _, factor) in chosen.items()}
    if rng.random() < 0.3:
        xml.append(GRIPPER)
        motors.append({"name": "gripper"})
        per_target["gripper"] = 200
    rng.shuffle(xml)
    write(
        folder,
        motors,
        option=OPTIONS[seed % len(OPTIONS)],
        floating=seed % 2,
        ground=rng.choice(GROUNDS),
        gravcomp=rng.choice([0, 1]),
        shoulder=rng.choice(JOINTS),
        elbow=rng.choice(JOINTS),
        actuators="".join(xml),
        extra=rng.choice(EXTRAS),
    )
    return load_robot(folder), per_target


def placed(robot, conditions=()):
    world = robot.world(1, np.random.default_rng(0))
    world.place(ONE, dict(conditions))
    return world


def actions(count, steps=40):
    return 0.4 * np.sin(np.arange(steps)[:, None] / 4 + np.arange(count))


def check_parity(folder, seed):
    robot, per_target = generated(folder, seed)
    world, model = placed(robot), mujoco.MjModel.from_xml_path(str(folder / "arm.xml"))
    data, state = mujoco.MjData(model), np.empty(world.states().shape[1])
    data.qpos[:] = world.states()[0, 1 : 1 + model.nq]
    controls = [model.actuator_ctrladr[model.actuator(name).id] for name in per_target]
    dofs = [model.joint(name).dofadr[0] for name in ("shoulder", "elbow")]
    for action in actions(len(controls)):
        data.ctrl[controls] = action * list(per_target.values())
        mujoco.mj_step(model, data, 10)
        world.step(action[None], ALL)
        mujoco.mj_getState(model, data, state, FULL)
        assert world.states()[0] == pytest.approx(state, abs=1e-4)
        mujoco.mj_forward(model, now := copy.copy(data))
        joints = world.joints()
        assert joints.torque[0, :2] == pytest.approx(now.qfrc_actuator[dofs], abs=1e-3)
        if "gripper" in per_target:
            assert joints.position[0, 2] == pytest.approx(now.ten_length[0], abs=1e-4)
            assert joints.torque[0, 2] == pytest.approx(now.actuator("gripper").force[0], abs=1e-3)
    assert not robot.changes


@pytest.mark.parametrize("seed", range(2 * len(ACTUATORS)))
def test_a_generated_model_moves_as_in_plain_mujoco(tmp_path, seed):
    check_parity(tmp_path, seed)


@pytest.mark.full_size
def test_many_generated_models_move_as_in_plain_mujoco(tmp_path):
    for seed in range(30, 330):
        check_parity(tmp_path, seed)


@pytest.mark.parametrize("seed", range(len(ACTUATORS)))
def test_stating_the_pinned_gains_changes_nothing(tmp_path, seed):
    robot, _ = generated(tmp_path, seed)
    pinned = robot.description.model_copy(update={"contract": robot.contract})
    (tmp_path / FILE).write_text(tomli_w.dumps(pinned.model_dump(exclude_none=True)))
    again = load_robot(tmp_path)
    assert again.contract == robot.contract and not again.changes
    assert (again.model({}).actuator_biasprm == robot.model({}).actuator_biasprm).all()


@pytest.mark.parametrize(
    "actuators",
    [
        "",
        '<motor joint="elbow" gear="-5" ctrlrange="-9 9"/>',
        '<position joint="elbow" kp="1" gear="2" dampratio="1"/><velocity joint="elbow" kv="3"/>',
        '<intvelocity joint="elbow" kp="9" actrange="-1 1"/>',
        '<pid joint="elbow" kp="9" kv="2"/>',
    ],
)
@pytest.mark.parametrize(
    ("control", "stiffness", "damping"),
    [("position", 6, 0.2), ("velocity", 0, 0.2), ("torque", 0, 0.1)],
)
@pytest.mark.parametrize("strength", [1, 0.5])
def test_stated_gains_are_those_that_act(
    tmp_path, actuators, control, stiffness, damping, strength
):
    motor = {"name": "elbow", "control": control, "stiffness": stiffness, "damping": damping}
    limit = {"motors": [{"torque_limit": 1.0}]}
    robot = load_robot(write(tmp_path, [motor], limit, actuators=actuators))
    world = placed(robot, {"motor_strength": strength})
    assert robot.torque_range().T.tolist() == [[-1, 1]]
    for (target,) in 3 * actions(1, 20):
        world.step(np.array([[target]]), ALL)
        position, velocity, torque = (values[0, 0] for values in vars(world.joints()).values())
        pull = {"position": stiffness * (target - position), "velocity": damping * target}
        expected = np.clip(pull.get(control, target) - damping * velocity, -1, 1)
        assert torque == pytest.approx(strength * expected, abs=1e-9)


def test_a_stiff_servo_made_of_a_torque_motor_does_not_chatter(tmp_path):
    motor = {"name": "wrist", "stiffness": 40, "damping": 10}
    torque_motor = '<motor joint="wrist" ctrlrange="-5 5"/>'
    robot = load_robot(write(tmp_path, [motor], {"timestep_s": 0.005}, actuators=torque_motor))
    world = placed(robot)
    for target in [0.8] * 5 + [0.0] * 50:  # a step that takes it to its limit
        world.step(np.array([[target]]), ALL)
    assert abs(world.joints().velocity[0, 0]) < 0.2 and abs(world.joints().torque[0, 0]) < 0.2
    assert "implicitfast" in robot.changes[-1]


def test_default_sites_follow_the_stance_and_a_stored_scenario_may_go_further(tmp_path):
    folder = write(tmp_path, [{"name": "gripper"}], floating=True, actuators=GRIPPER)
    steady, model = load_robot(folder), folder / "arm.xml"
    model.write_text(model.read_text().replace('size=".2 .15 .03"', 'size=".2 .01 .2"'))
    narrow = load_robot(folder)
    pushes = [
        next(site.ranges["push_m_s"] for site in robot.sites if site.name == "pushed")
        for robot in (steady, narrow)
    ]
    assert pushes[0] == (0.9, 1.5) and pushes[1][1] < 0.9
    assert {bounds.name: bounds.high for bounds in narrow.bounds}["push_m_s"] == 3


def test_isaac_lab_is_told_which_control_drives_each_joint(tmp_path):
    motors = [{"name": "wrist", "control": "torque"}, {"name": "shoulder", "control": "velocity"}]
    actuators = '<velocity joint="shoulder" kv="2" gear="3"/><motor joint="wrist" gear="-4"/>'
    robot = load_robot(write(tmp_path, motors, actuators=actuators))
    with pytest.raises(InputError, match="cannot carry tendons"):
        isaac_layout(robot.model({}))
    model = tmp_path / "arm.xml"
    model.write_text(re.sub("<tendon>.*</tendon>", "", model.read_text(), flags=re.DOTALL))
    robot = load_robot(tmp_path)
    (links,), controls = isaac_layout(robot.model({}))["trees"], robot.controls(np.array([2, 5]))
    assert [controls[links[joint]["actuator"]] for joint in (0, 2)] == [15, -0.5]


@pytest.mark.parametrize(("control", "torque"), [("torque", 0.3), ("velocity", 0.2 * 0.3)])
def test_an_actuator_of_a_disabled_group_is_not_driven_or_counted(tmp_path, control, torque):
    actuators = (
        '<position joint="wrist" kp="50"/><motor joint="wrist" group="0"/>'
        '<cylinder joint="wrist" group="1" area="2" timeconst=".004"/>'
    )
    if control == "velocity":
        actuators = actuators.partition("<cylinder")[0]
    motor = {"name": "wrist", "control": control, "damping": 0.2 * (control == "velocity")}
    option = '<option actuatorgroupdisable="0"/>'
    robot = load_robot(write(tmp_path, [motor], option=option, actuators=actuators))
    world = placed(robot)
    for _ in range(3):
        world.step(np.array([[0.3]]), ALL)
    joints, (pinned,) = world.joints(), robot.contract.actuators
    assert pinned.stiffness == 0
    assert joints.torque + pinned.damping * joints.velocity == pytest.approx(torque, abs=1e-4)


def test_a_gentle_servo_keeps_the_models_integrator(tmp_path):
    robot = load_robot(write(tmp_path, [{"name": "wrist", "stiffness": 5, "damping": 0.2}]))
    assert robot.model({}).opt.integrator == mujoco.mjtIntegrator.mjINT_EULER


def test_a_servo_that_the_contract_does_not_name_holds_its_start(tmp_path):
    servos = "".join(
        f'<position joint="{name}" kp="20" kv=".5" gear="2" timeconst=".1"/>'
        for name in ("elbow", "wrist")
    )
    start = {"start": {"joints": {"wrist": 0.5}}}
    world = placed(load_robot(write(tmp_path, [{"name": "elbow"}], start, actuators=servos)))
    for _ in range(5):
        world.step(np.zeros((1, 1)), ALL)
    assert world.channels()["passive_joint_position_rad"][0, 1] == pytest.approx(0.5, abs=0.01)


def test_a_mimic_joint_starts_and_stays_with_its_leader_on_a_base_that_overlaps_them(tmp_path):
    part = (
        '<inertial><mass value="1"/><inertia ixx=".01" iyy=".01" izz=".01" ixy="0" ixz="0" '
        'iyz="0"/></inertial><collision><origin xyz="0 0 {}"/><geometry><box size=".1 .05 {}"/>'
        "</geometry></collision>"
    )
    hinge = (
        '<joint name="{0}" type="revolute"><parent link="base"/><child link="{0}"/>'
        '<axis xyz="0 0 1"/><limit lower="-2" upper="2" effort="9" velocity="9"/>{1}</joint>'
    )
    (tmp_path / "hand.urdf").write_text(
        f'<robot name="hand"><link name="base">{part.format(0, 0.3)}</link>'
        f'<link name="thumb">{part.format(0.15, 0.1)}</link>'
        f'<link name="finger">{part.format(-0.15, 0.1)}</link>{hinge.format("thumb", "")}'
        + hinge.format("finger", '<mimic joint="thumb" multiplier="-2" offset=".1"/>')
        + "</robot>"
    )
    motor = {"name": "thumb", "offset": 0.3, "stiffness": 10, "damping": 1}
    description = {"model": "hand.urdf", "base": "fixed", "start": {"spread": 0.2}}
    world = placed(load_robot(write(tmp_path, [motor], description)))
    for _ in range(40):
        thumb, finger = world.states()[0, 1:3]
        assert finger == pytest.approx(0.1 - 2 * thumb, abs=0.005)
        world.step(np.zeros((1, 1)), ALL)
    assert thumb == pytest.approx(0.3, abs=0.002)


def test_friction_scales_every_surface_from_what_the_model_has(tmp_path):
    parts = {"ground": GROUNDS[0], "extra": EXTRAS[-1], "actuators": GRIPPER}
    robot = load_robot(write(tmp_path, [{"name": "gripper"}], floating=True, **parts))
    modelled, halved = robot.template({}), robot.model({"friction": 0.1})
    assert robot.nominal["friction"] == 0.2
    assert halved.pair_friction[0, 0] == 0.1
    assert halved.geom_friction[:, 0] == pytest.approx(modelled.geom_friction[:, 0] / 2)


@pytest.mark.parametrize("ground", GROUNDS)
def test_a_robot_starts_on_the_models_own_ground(tmp_path, ground):
    folder = write(tmp_path, [{"name": "gripper"}], floating=True, ground=ground, actuators=GRIPPER)
    robot = load_robot(folder)
    assert placed(robot).channels()["clearance_m"][0, 0] == pytest.approx(0.03, abs=0.012)
    assert ("roughness_m" in robot.nominal) == ("plane" in ground)


@pytest.mark.parametrize("actuator", [4, 5, 12, 14])
def test_a_log_gives_back_what_the_actuators_remember(tmp_path, actuator):
    text, control, _ = ACTUATORS[actuator]
    motors = [{"name": "elbow", "control": control}]
    robot = load_robot(write(tmp_path, motors, actuators=text.replace("J", "elbow")))
    world, states, rows = placed(robot), [], []
    for action in actions(1):
        states.append(world.states()[0])
        rows.append({name: values.copy() for name, values in world.channels().items()})
        world.step(action[None], ALL)
    log = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
    completed = robot.complete_states(robot.physics_state(log), actions(1))
    assert completed == pytest.approx(np.array(states), abs=1e-9)


@pytest.mark.parametrize(
    ("motor", "parts", "message"),
    [
        ({}, {"actuators": ACTUATORS[12][0]}, 'keep its own motor with control = "velocity"'),
        ({"control": "velocity"}, {}, "give its damping"),
        ({"control": "torque", "stiffness": 3}, {}, "has no stiffness; set it to 0"),
        ({"stiffness": 3}, {"actuators": ACTUATORS[14][0]}, "filters its torque"),
        ({"stiffness": 3}, {"actuators": '<damper joint="J" ctrlrange="0 1"/>'}, "no linear motor"),
        ({"name": "left", "stiffness": 3}, {"actuators": GRIPPER}, "name that actuator"),
        (
            {"name": "cup"},
            {"actuators": '<adhesion name="cup" body="hand" ctrlrange="0 1"/>'},
            "through a site, a body",
        ),
        (
            {"stiffness": 3},
            {"description": {"motors": [{"stiffness": 4}]}},
            "3 in the contract and 4",
        ),
        ({"stiffness": 3}, {"option": '<option><flag sleep="enable"/></option>'}, "sleep"),
        ({"stiffness": 3}, {"option": '<option><flag actuation="disable"/></option>'}, "disables"),
    ],
)
def test_what_cannot_move_as_modelled_is_refused(tmp_path, motor, parts, message):
    parts = parts | {"actuators": parts.get("actuators", "").replace("J", "elbow")}
    with pytest.raises(InputError, match=message):
        load_robot(write(tmp_path, [{"name": "elbow"} | motor], **parts))
