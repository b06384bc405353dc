"""A RobotKind from a folder. A subclass adds what the description cannot say."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import mujoco
import numpy as np

from covey.core import signals
from covey.core.contract import Channel
from covey.core.errors import InputError
from covey.core.files import read_toml
from covey.core.values import Array
from covey.simulation.backend import MUJOCO, Backend
from covey.simulation.described import assembly, wiring
from covey.simulation.described import conditions as standard
from covey.simulation.described.description import FILE, Description, Ranges
from covey.simulation.described.layout import HEIGHT, Layout
from covey.simulation.described.world import DescribedWorld
from covey.simulation.robot import Parameter, RobotKind, World
from covey.simulation.scenarios import Conditions, Scenario

_FINEST_LOG = 1e-4  # replay measures errors in units of noise, which cannot be zero


class DescribedRobot(RobotKind):
    world_type: ClassVar[type[DescribedWorld]] = DescribedWorld
    own_conditions: ClassVar[Mapping[str, float]] = {}  # a subclass's, with their nominal values

    def __init__(self, folder: Path) -> None:
        self.folder, self.policies = folder.absolute(), folder.absolute() / "policies"
        if not (folder / FILE).is_file():
            raise InputError(f"{folder}: not a robot's folder, for it has no {FILE}")
        self.description = read_toml(Description, folder / FILE)
        self._templates: dict[tuple[bool, int], mujoco.MjModel] = {}
        try:
            self._read_body()
            self._read_conditions()
            wiring.check(self.contract, self.description, self._probe())
        except InputError as error:
            raise InputError(f"{folder / FILE}: {error}") from None

    def variant(self, given: Conditions) -> int:
        """Which structure these conditions call for. Variants share their joints and sensors."""
        return 0

    def shape(self, spec: mujoco.MjSpec, variant: int) -> None:
        """Give the model the structure of a variant, before it is compiled."""

    def template(self, conditions: Conditions) -> mujoco.MjModel:
        """The model that has the structure for these conditions, and none of their values."""
        key = (
            conditions.get("roughness_m", 0) > 0,
            self.variant({**self.own_conditions, **conditions}),
        )
        if key not in self._templates:
            spec = assembly.read_model(self.folder, self.description)
            self.shape(spec, key[1])
            self._templates[key] = assembly.assemble(spec, self.description, rough=key[0])
        return self._templates[key]

    def model(self, conditions: Conditions) -> mujoco.MjModel:
        self._require_known(conditions, self.contract.hardware)
        given = {**self.nominal, **conditions}
        model = copy.copy(self.template(given))
        standard.apply(model, given, self._as_modelled, self._carrier)
        return model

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

    def curriculum(self, place: float, difficulty: float, rng: np.random.Generator) -> Conditions:
        scenarios = self.home, *self.sites
        drawn = dict(scenarios[int(place * len(scenarios))].draw(rng))
        for each in self.parameters:
            if each.name in drawn:
                drawn[each.name] = each.nominal + difficulty * (drawn[each.name] - each.nominal)
        return {**self.home.draw(rng), **drawn}

    def prior(self, observation: Array) -> Array:
        return np.zeros((len(observation), len(self.contract.actuators)), dtype=np.float32)

    def start_state(self, model: mujoco.MjModel) -> Array:
        """At rest in the start pose, on level ground."""
        state = np.concatenate([[0.0], model.qpos0, np.zeros(model.nv)])
        state[list(self._pose)] = list(self._pose.values())
        return state

    def _read_body(self) -> None:
        description, model = self.description, self.template({})
        self.layout = layout = Layout.of(model)
        logged = description.contract.clip_channels or tuple(
            Channel(name=name, odometry=name == signals.ODOMETRY) for name in layout.columns
        )
        self.contract = description.contract.model_copy(update={"clip_channels": logged})
        self.noise = layout.default_noise() | description.noise
        self.state_names = layout.names()
        self.state_noise = np.array(
            [max(self.noise[name.rpartition("[")[0]], _FINEST_LOG) for name in self.state_names]
        )
        offsets = [each.offset for each in self.contract.actuators]
        self._pose = dict(
            zip(layout.columns[signals.JOINT_POSITION].tolist(), offsets, strict=True)
        )
        for name, value in description.start.joints.items():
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
            mujoco.mj_geomDistance(model, data, floor, each, 2 * lifted_m, None) for each in own
        ]
        return round(lifted_m - float(min(gaps)), 4)

    def _read_conditions(self) -> None:
        description = self.description
        bounded = standard.standard(self.template({}), self.layout.base, self.height_m)
        self._as_modelled = {name: each.nominal for name, each in bounded.items()}
        self.nominal = {**self._as_modelled, **standard.DETAILS, **self.own_conditions}
        self._require_known(description.conditions, "conditions")
        for name, given in description.conditions.items():
            self.nominal[name] = self.nominal[name] if given.nominal is None else given.nominal
            if given.range:
                bounded[name] = Parameter(name, 0.0, *given.range)
        bounded = {
            name: replace(each, nominal=self.nominal[name]) for name, each in bounded.items()
        }
        for name, each in bounded.items():
            if not (0 <= each.low <= each.nominal <= each.high and each.low < each.high):
                raise InputError(
                    f"conditions.{name}: the range must hold the nominal {each.nominal:g}, "
                    "be wider than one value, and not go below zero"
                )
        if unknown := set(description.fitted) - bounded.keys():
            raise InputError(f"fitted: {min(unknown)} is not among {', '.join(bounded)}")
        self.parameters = tuple(bounded.values())
        self.fitted = tuple(bounded[name] for name in dict.fromkeys(description.fitted))

        def scenario(name: str, ranges: Ranges) -> Scenario:
            self._require_known(ranges, name)
            for key in sorted(ranges.keys() & bounded.keys()):
                low, high = bounded[key].low, bounded[key].high
                if ranges[key][0] < low or ranges[key][1] > high:
                    raise InputError(
                        f"{name}: {key} must lie from {low:g} to {high:g}; "
                        f"narrow it, or widen conditions.{key}.range"
                    )
            return Scenario(name=name, ranges=ranges)

        home = standard.default_home(bounded) if description.home is None else description.home
        sites = description.sites or standard.default_sites(bounded)
        self.home = scenario("home", home)
        self.sites = tuple(scenario(*each) for each in sites.items())

    def _require_known(self, names: Mapping[str, object], where: str) -> None:
        if unknown := names.keys() - self.nominal.keys():
            raise InputError(
                f"{where}: {min(unknown)} is not among this robot's conditions, "
                f"which are {', '.join(self.nominal)}"
            )

    def _probe(self) -> dict[str, Array]:
        world = self.world_type(self, 1, np.random.default_rng(0), MUJOCO)
        world.place(np.arange(1), {})
        return world.channels()


def _named(model: mujoco.MjModel, kind: int, name: str, where: str) -> int:
    if (found := int(mujoco.mj_name2id(model, kind, name))) < 0:
        raise InputError(f"{where}: the model has nothing of that kind named {name}")
    return found
