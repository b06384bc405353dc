"""A RobotKind from a folder. A subclass adds what the description cannot say."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import mujoco
import numpy as np

from covey.core.errors import InputError, prefixed
from covey.core.system.files import read_toml
from covey.core.values import Array
from covey.simulation.backends.choice import MUJOCO, Backend
from covey.simulation.described import assembly, floor, height_scan, wiring
from covey.simulation.described import conditions as standard
from covey.simulation.described.description import FILE, Description
from covey.simulation.described.layout import HEIGHT, INTERNAL, StateLayout
from covey.simulation.described.motors.drives import Drives
from covey.simulation.described.start import StartPose
from covey.simulation.described.world import DescribedWorld
from covey.simulation.robot import Parameter, RobotKind, World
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
            raise InputError(
                f"{folder}: not a robot's folder, for it has no {FILE}; "
                "give the folder that holds one, or make one with `covey sim new`"
            )
        self.description = read_toml(Description, folder / FILE)
        self.definition, self.drift = self.description.to_json(), self.description.drift
        self._templates: dict[tuple[HeightField | None, int], assembly.Assembly] = {}
        self._rough_field = standard.rough_field(self.description)
        with prefixed(folder / FILE):
            self._read_body()
            self._read_scans()
            self._read_conditions()
            wiring.check(self.contract, self.description, self._probe())

    def __getstate__(self) -> dict[str, object]:
        """A Ray worker may not have the folder, so it is given the models for every scenario."""
        for scenario in self.all_scenarios:
            self.template(scenario.upper_bounds())
        if self._can_be_rough:
            self.template({}, self._rough_field)
        return self.__dict__

    def variant(self, given: Conditions) -> int:
        """Which structure these conditions call for. Variants share their joints and sensors."""
        return 0

    def shape(self, spec: mujoco.MjSpec, variant: int) -> None:
        """Give the model the structure of a variant, before it is compiled."""

    def template(self, conditions: Conditions, field: HeightField | None = None) -> mujoco.MjModel:
        """The model that has the structure for these conditions, and none of their values."""
        return self._assembly(conditions, field).model

    def _assembly(self, conditions: Conditions, field: HeightField | None) -> assembly.Assembly:
        field = field or (self._rough_field if conditions.get("roughness_m", 0) > 0 else None)
        variant = self.variant({**self.own_conditions, **conditions})
        if (template := self._templates.get((field, variant))) is None:
            spec = assembly.read_model(self.folder, self.description)
            self.shape(spec, variant)
            if type(self) is DescribedRobot:  # a subclass may render its cameras
                assembly.drop_textures(spec)
            template = assembly.assemble(spec, self.description, field)
            if len(self._templates) < _MOST_TEMPLATES:
                self._templates[field, variant] = template
        return template

    def model(self, conditions: Conditions, field: HeightField | None = None) -> mujoco.MjModel:
        standard.require_known(conditions, self.nominal, self.contract.hardware)
        values = {**self.nominal, **conditions}
        model = copy.copy(self.template(values, field))
        standard.apply(model, values, self._as_modelled, self.drives, self._carrier)
        return model

    def model_on(self, conditions: Conditions, ground: Ground) -> mujoco.MjModel | None:
        if not self._can_be_rough:
            return None
        model = self.model(conditions, ground.height_field)
        terrain = model.geom_dataid == model.hfield("terrain").id
        (geom,) = np.flatnonzero(terrain & (model.geom_type == mujoco.mjtGeom.mjGEOM_HFIELD))
        ground.write_to(model, model.geom(geom).name)
        return model

    def conditions_like(self, ground: Ground) -> Conditions:
        highest = {parameter.name: parameter.high for parameter in self.bounds}
        return ground.roughness_like(highest.get("roughness_m", 0))

    @property
    def bounds(self) -> Sequence[Parameter]:
        return self._bounds

    def controls(self, targets: Array) -> Array:
        return self.drives.controls(targets)

    def torque_range(self) -> Array:
        return self.drives.torque_range(self.model({}))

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
        for name, columns in self.layout.columns.items():
            if name in channels and channels[name].shape[1] == len(columns):
                state[:, columns] = channels[name]
        state[:, 0] = 0
        return state

    def complete_states(self, logged: Array, targets: Array) -> Array:
        """No log holds what actuators remember, so it is found by playing the targets to them."""
        states, model = super().complete_states(logged, targets), self.model({})
        internal = np.arange(1 + model.nq + model.nv, self.layout.size)
        if len(internal) and len(states) > 1:
            states[0, internal] = self.start_state(model)[internal]
            self.start_pose.activate(states[:1])
            controls, hz = self.controls(targets[None, :-1]), self.contract.control_hz
            (played,), _ = MUJOCO.physics(model).run([model], states[:1], controls, hz)
            states[1:, [0, *internal]] = played[:, [0, *internal]]  # a delay goes by the time
        return states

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
        return self.start_pose.state(model)

    def _read_body(self) -> None:
        description, assembled = self.description, self._assembly({}, None)
        model, actuators = assembled.model, description.contract.actuators
        self.changes, self.drives = assembled.changes, Drives(model, actuators, assembled.drivers)
        self.layout = layout = StateLayout.of(model, self.drives)
        logged = description.contract.clip_channels or wiring.usual_clip(description, layout)
        stated = {"clip_channels": logged, "actuators": self.drives.with_gains(model)}
        self.contract = description.contract.model_copy(update=stated)
        self.noise = layout.default_noise() | description.noise
        self.state_names = layout.names()
        noise = self.noise | {INTERNAL: 1.0}
        self.state_noise = np.array(
            [max(noise[name.rpartition("[")[0]], _FINEST_LOG) for name in self.state_names]
        )
        held = {joint.name: joint.offset for joint in description.held}
        placed = {
            _named(model, mujoco.mjtObj.mjOBJ_JOINT, name, "start.joints"): position
            for name, position in (held | description.start.joints).items()
        }
        self.start_pose = StartPose(model, self.drives, actuators, placed)
        for name, position in (description.start.joints | held).items():
            self.drives.hold(model, model.joint(name).id, position)
        if unknown := description.start.scatter.keys() - set(layout.loose):
            raise InputError(f"start.scatter: {min(unknown)} is not a loose body with a free joint")
        self.height_m = self.ground_m = 0.0
        self._stance, self._can_be_rough = None, False
        if layout.base is not None:
            stance = floor.stance_of(model, layout.base, self.start_state(model)[1 : 1 + model.nq])
            self.height_m = description.start.height_m or stance.height_m
            self.start_pose.positions[int(layout.columns[HEIGHT][0])] = self.height_m
            self._stance, self.ground_m = replace(stance, height_m=self.height_m), stance.ground_m
            self._can_be_rough = floor.is_one_plane(model, layout.base)
        self._carrier = layout.base or int(model.jnt_bodyid[self.drives.joints].max())
        if description.load_on:
            self._carrier = _named(model, mujoco.mjtObj.mjOBJ_BODY, description.load_on, "load_on")
        if not model.body_mass[self._carrier] > 0:
            raise InputError("the body that carries load_kg has no mass; name another in load_on")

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
        defaults = standard.standard(
            self.template({}), self.drives, self._stance, can_be_rough=self._can_be_rough
        )
        self._as_modelled = {name: parameter.nominal for name, parameter in defaults.items()}
        self.nominal, bounded = standard.resolve(description, defaults, self.own_conditions)
        reachable = standard.within_reach(bounded, description, self._stance)
        self._bounds, self.parameters = tuple(bounded.values()), tuple(reachable.values())
        self.fitted = tuple(bounded[name] for name in dict.fromkeys(description.fitted))
        self.nominal_scenario, *self.sites = standard.scenarios(
            description, self.nominal, bounded, reachable
        )

    def _probe(self) -> dict[str, Array]:
        world = self.world_type(self, 1, np.random.default_rng(0), MUJOCO)
        world.place(np.arange(1), {})
        return world.channels()


def _named(model: mujoco.MjModel, kind: int, name: str, where: str) -> int:
    if (index := int(mujoco.mj_name2id(model, kind, name))) < 0:
        raise InputError(f"{where}: the model has nothing of that kind named {name}")
    return index
