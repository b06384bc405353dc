"""A RobotKind from a folder. A subclass adds what the description cannot say."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

import mujoco
import numpy as np

from covey.core import signals
from covey.core.errors import InputError, prefixed
from covey.core.system.files import read_toml
from covey.core.values import Array
from covey.simulation.backends.choice import MUJOCO, Backend
from covey.simulation.described import assembly, height_scan, wiring
from covey.simulation.described import conditions as standard
from covey.simulation.described.description import FILE, Description
from covey.simulation.described.layout import HEIGHT, StateLayout
from covey.simulation.described.world import DescribedWorld
from covey.simulation.robot import RobotKind, World
from covey.simulation.scenarios import Conditions
from covey.simulation.terrain import Ground, HeightField

_MOST_TEMPLATES = 64
_FINEST_LOG = 1e-4  # replay measures errors in units of noise, which cannot be zero


class DescribedRobot(RobotKind):
    """A simulated robot from a folder that holds description.toml and an MJCF or URDF.

    A subclass adds what the description cannot say, as the bundled arm does. Raises `InputError`,
    naming the key at fault, if the folder does not describe a robot that can be simulated.

        robot = DescribedRobot(Path("examples/go1"))
    """

    world_type: ClassVar[type[DescribedWorld]] = DescribedWorld
    own_conditions: ClassVar[Mapping[str, float]] = {}  # a subclass's, with their nominal values

    def __init__(self, folder: Path) -> None:
        self.folder, self.policies = folder.absolute(), folder.absolute() / "policies"
        if not (folder / FILE).is_file():
            raise InputError(f"{folder}: not a robot's folder, for it has no {FILE}")
        self.description = read_toml(Description, folder / FILE)
        self.definition, self.drift = self.description.to_json(), self.description.drift
        self._templates: dict[tuple[HeightField | None, int], mujoco.MjModel] = {}
        with prefixed(folder / FILE):
            self._read_body()
            self._read_scans()
            self._read_conditions()
            wiring.check(self.contract, self.description, self._probe())

    def __getstate__(self) -> dict[str, object]:
        """A Ray worker may not have the folder, so it is given the models for every scenario."""
        for scenario in self.all_scenarios:
            self.template(scenario.upper_bounds())
        if self.layout.base is not None:
            self.template({}, HeightField())
        return self.__dict__

    def variant(self, given: Conditions) -> int:
        """Which structure these conditions call for. Variants share their joints and sensors."""
        return 0

    def shape(self, spec: mujoco.MjSpec, variant: int) -> None:
        """Give the model the structure of a variant, before it is compiled."""

    def template(self, conditions: Conditions, field: HeightField | None = None) -> mujoco.MjModel:
        """The model that has the structure for these conditions, and none of their values."""
        field = field or (HeightField() if conditions.get("roughness_m", 0) > 0 else None)
        variant = self.variant({**self.own_conditions, **conditions})
        if (template := self._templates.get((field, variant))) is None:
            spec = assembly.read_model(self.folder, self.description)
            self.shape(spec, variant)
            _hold_joints(spec, self.description)
            template = assembly.assemble(spec, self.description, field)
            if len(self._templates) < _MOST_TEMPLATES:
                self._templates[field, variant] = template
        return template

    def model(self, conditions: Conditions, field: HeightField | None = None) -> mujoco.MjModel:
        standard.require_known(conditions, self.nominal, self.contract.hardware)
        values = {**self.nominal, **conditions}
        model = copy.copy(self.template(values, field))
        standard.apply(model, values, self._as_modelled, self._carrier)
        return model

    def model_on(self, conditions: Conditions, ground: Ground) -> mujoco.MjModel | None:
        if self.layout.base is None:
            return None
        model = self.model(conditions, ground.height_field)
        terrain = model.geom_dataid == model.hfield("terrain").id
        (floor,) = np.flatnonzero(terrain & (model.geom_type == mujoco.mjtGeom.mjGEOM_HFIELD))
        ground.write_to(model, model.geom(floor).name)
        return model

    def conditions_like(self, ground: Ground) -> Conditions:
        highest = {parameter.name: parameter.high for parameter in self.parameters}
        return ground.roughness_like(highest.get("roughness_m", 0))

    def world(
        self,
        slots: int,
        rng: np.random.Generator,
        *,
        training: bool = False,
        backend: Backend = MUJOCO,
    ) -> World:
        return self.world_type(self, slots, rng, backend)

    def physics_state(self, channels: Mapping[str, Array]) -> Array:
        """NaN where a channel is missing or has another width, so that no replay matches."""
        state = np.full((len(next(iter(channels.values()))), self.layout.size), np.nan)
        state[:, 0] = 0
        for name, columns in self.layout.columns.items():
            if name in channels and channels[name].shape[1] == len(columns):
                state[:, columns] = channels[name]
        return state

    def curriculum(self, kind: float, difficulty: float, rng: np.random.Generator) -> Conditions:
        scenarios = self.all_scenarios
        drawn = dict(scenarios[int(kind * len(scenarios))].draw(rng))
        for parameter in self.parameters:
            if parameter.name in drawn:
                departure = drawn[parameter.name] - parameter.nominal
                drawn[parameter.name] = parameter.nominal + difficulty * departure
        return {**self.nominal_scenario.draw(rng), **drawn}

    def prior(self, observation: Array) -> Array:
        return np.zeros((len(observation), len(self.contract.actuators)), dtype=np.float32)

    def start_state(self, model: mujoco.MjModel) -> Array:
        """At rest in the start pose, on level ground."""
        state = np.concatenate([[0.0], model.qpos0, np.zeros(model.nv)])
        state[list(self._pose)] = list(self._pose.values())
        return state

    def _read_body(self) -> None:
        description, model = self.description, self.template({})
        self.layout = layout = StateLayout.of(model)
        logged = description.contract.clip_channels or wiring.usual_clip(description, layout)
        self.contract = description.contract.model_copy(update={"clip_channels": logged})
        self.noise = layout.default_noise() | description.noise
        self.state_names = layout.names()
        self.state_noise = np.array(
            [max(self.noise[name.rpartition("[")[0]], _FINEST_LOG) for name in self.state_names]
        )
        offsets = [actuator.offset for actuator in self.contract.actuators]
        columns = layout.columns[signals.JOINT_POSITION].tolist()
        self._pose = dict(zip(columns, offsets, strict=True))
        held = {joint.name: joint.offset for joint in description.held}
        for name, value in (held | description.start.joints).items():
            joint = _named(model, mujoco.mjtObj.mjOBJ_JOINT, name, "start.joints")
            self._pose[1 + int(model.jnt_qposadr[joint])] = value
        if unknown := description.start.scatter.keys() - set(layout.loose):
            raise InputError(f"start.scatter: {min(unknown)} is not a loose body with a free joint")
        self.height_m = 0.0
        if layout.base is not None:
            self.height_m = description.start.height_m or self._standing_height_m(model)
            self._pose[int(layout.columns[HEIGHT][0])] = self.height_m
        self._carrier = layout.base or int(model.jnt_bodyid[model.actuator_trnid[:, 0]].max())
        if description.load_on:
            self._carrier = _named(model, mujoco.mjtObj.mjOBJ_BODY, description.load_on, "load_on")
        if not model.body_mass[self._carrier] > 0:
            raise InputError("the body that carries load_kg has no mass; name another in load_on")

    def _standing_height_m(self, model: mujoco.MjModel) -> float:
        data, column = mujoco.MjData(model), self.layout.columns[HEIGHT][0] - 1
        data.qpos[:] = self.start_state(model)[1 : 1 + model.nq]
        data.qpos[column] = lifted_m = 100.0
        mujoco.mj_kinematics(model, data)
        floor = np.flatnonzero(model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE)[0]
        solid = (model.geom_contype | model.geom_conaffinity) != 0
        solid[[*model.pair_geom1, *model.pair_geom2]] = True
        own = np.flatnonzero(solid & (model.body_rootid[model.geom_bodyid] == self.layout.base))
        if not len(own):
            raise InputError(
                "no part of the robot collides, so it cannot stand; give it collisions"
            )
        gaps = [
            mujoco.mj_geomDistance(model, data, floor, geom, 2 * lifted_m, None) for geom in own
        ]
        return round(lifted_m - float(min(gaps)), 4)

    def _read_scans(self) -> None:
        self.scan_grids: dict[str, tuple[int, Array]] = {}  # each one's body and points
        for name, scan in self.description.height_scans.items():
            body, where = self.layout.base, f"height_scans.{name}"
            if scan.body:
                body = _named(self.template({}), mujoco.mjtObj.mjOBJ_BODY, scan.body, where)
            if body is None:
                raise InputError(f"{where}: the base is fixed; name the body that carries the scan")
            self.scan_grids[name] = body, height_scan.grid(scan)

    def _read_conditions(self) -> None:
        description = self.description
        defaults = standard.standard(self.template({}), self.layout.base, self.height_m)
        self._as_modelled = {name: parameter.nominal for name, parameter in defaults.items()}
        self.nominal, bounded = standard.resolve(description, defaults, self.own_conditions)
        self.parameters = tuple(bounded.values())
        self.fitted = tuple(bounded[name] for name in dict.fromkeys(description.fitted))
        self.nominal_scenario, *self.sites = standard.scenarios(description, self.nominal, bounded)

    def _probe(self) -> dict[str, Array]:
        world = self.world_type(self, 1, np.random.default_rng(0), MUJOCO)
        world.place(np.arange(1), {})
        return world.channels()


def _hold_joints(spec: mujoco.MjSpec, description: Description) -> None:
    """A servo with a fixed target is a spring and a damper."""
    driven = [actuator.name for actuator in description.contract.actuators]
    for held in description.held:
        if (joint := spec.joint(held.name)) is None or held.name in driven:
            raise InputError(f"held: {held.name} must be a joint that is not in contract.actuators")
        in_degrees = spec.compiler.degree and joint.type == mujoco.mjtJoint.mjJNT_HINGE
        joint.springref = np.degrees(held.offset) if in_degrees else held.offset
        joint.stiffness[0] = held.stiffness
        joint.damping[0] += held.damping


def _named(model: mujoco.MjModel, kind: int, name: str, where: str) -> int:
    if (index := int(mujoco.mj_name2id(model, kind, name))) < 0:
        raise InputError(f"{where}: the model has nothing of that kind named {name}")
    return index
