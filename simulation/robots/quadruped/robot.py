"""The quadruped, as the simulator sees it."""

from collections.abc import Mapping
from pathlib import Path

import mujoco
import numpy as np

from covey.core.values import Array
from covey.simulation.backends.choice import MUJOCO, Backend
from covey.simulation.robot import Parameter, RobotKind, World
from covey.simulation.robots.quadruped import body
from covey.simulation.robots.quadruped.contract import CONTRACT, STATE_CHANNELS, STATE_NOISE, trot
from covey.simulation.robots.quadruped.sites import FLAT, SITES, training_conditions
from covey.simulation.robots.quadruped.world import QuadrupedWorld
from covey.simulation.scenarios import Conditions
from covey.simulation.terrain import Ground


class Quadruped(RobotKind):
    contract = CONTRACT
    policies = Path(__file__).parent / "policies"
    nominal_scenario = FLAT
    sites = SITES
    parameters = tuple(
        Parameter(name, body.NOMINAL[name], low, high)
        for name, low, high in (
            ("friction", 0.03, 1.2),
            ("damping", 0.0, 5.0),
            ("load_kg", 0.0, 20.0),
            ("motor_strength", 0.3, 1.3),
            ("roughness_m", 0.0, 0.25),
            ("slope_deg", 0.0, 35.0),
            ("push_m_s", 0.0, 3.0),
        )
    )
    fitted = (
        Parameter("friction", nominal=body.NOMINAL["friction"], low=0.03, high=1.2),
        Parameter("load_kg", nominal=0.0, low=0.0, high=16.0),
        Parameter("damping", nominal=0.0, low=0.0, high=4.0),
        Parameter("motor_strength", nominal=1.0, low=0.3, high=1.3),
        Parameter("load_x_m", nominal=0.0, low=-0.15, high=0.15),
        Parameter("slope_deg", nominal=0.0, low=0.0, high=35.0),
        Parameter("uphill_rad", nominal=0.0, low=-np.pi, high=np.pi),
    )
    state_names = tuple(
        f"{name}[{column}]" for name, width, _ in STATE_CHANNELS for column in range(width)
    )
    state_noise = STATE_NOISE

    def model(self, conditions: Conditions) -> mujoco.MjModel:
        return body.build(conditions)

    def model_on(self, conditions: Conditions, ground: Ground) -> mujoco.MjModel:
        return body.build(conditions, ground=ground)

    def conditions_like(self, ground: Ground) -> Conditions:
        return ground.roughness_like(0.25)

    def world(
        self,
        slots: int,
        rng: np.random.Generator,
        *,
        training: bool = False,
        backend: Backend = MUJOCO,
    ) -> World:
        return QuadrupedWorld(slots, rng, backend, training=training)

    def physics_state(self, channels: Mapping[str, Array]) -> Array:
        parts = [channels[name] for name, _, _ in STATE_CHANNELS]
        return np.column_stack([np.zeros(len(parts[0])), *parts])

    def curriculum(self, kind: float, difficulty: float, rng: np.random.Generator) -> Conditions:
        return training_conditions(kind, difficulty, rng)

    def prior(self, observation: Array) -> Array:
        return trot(observation)
