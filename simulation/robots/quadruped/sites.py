"""Where the quadruped walks, in tests and in training."""

import numpy as np

from covey.simulation.scenarios import Conditions, Scenario

_ANY_TERRAIN = (0, 2**30)

FLAT = Scenario(name="flat", ranges={"friction": (0.6, 1.0)})

# A designed benchmark: about where a policy trained on flat ground starts to fail.
SITES = (
    Scenario(name="ice", ranges={"friction": (0.05, 0.08)}),
    Scenario(name="mud", ranges={"damping": (2.2, 3.2)}),
    Scenario(name="gravel", ranges={"roughness_m": (0.12, 0.16), "terrain_seed": _ANY_TERRAIN}),
    Scenario(name="slope", ranges={"slope_deg": (17, 22), "uphill_rad": (-1, 1)}),
    Scenario(name="payload", ranges={"load_kg": (8, 12), "load_x_m": (-0.08, 0.08)}),
    Scenario(name="weak-leg", ranges={"weak_leg": (0, 4), "weak_leg_strength": (0.13, 0.22)}),
    Scenario(name="pushes", ranges={"push_m_s": (1.2, 1.8)}),
)

_TRAINING_SHARES = {
    "flat": 0.06,
    "ice": 0.10,
    "mud": 0.10,
    "gravel": 0.18,
    "slope": 0.12,
    "payload": 0.08,
    "weak-leg": 0.16,
    "pushes": 0.20,
}


def training_conditions(kind: float, difficulty: float, rng: np.random.Generator) -> Conditions:
    """At difficulty 1 these ranges contain those of `SITES`."""

    def scaled(low: float, high: float) -> float:
        return difficulty * rng.uniform(low, high)

    conditions = {
        "friction": rng.uniform(0.5, 1.0),
        "motor_strength": rng.uniform(0.9, 1.1),
        "push_m_s": scaled(0, 0.5),
    }
    edges = np.cumsum(list(_TRAINING_SHARES.values()))
    match list(_TRAINING_SHARES)[int(np.searchsorted(edges, kind))]:
        case "ice":
            friction = rng.uniform(0.04, 0.18) + 0.3 * (1 - difficulty)
            conditions.update(friction=friction, push_m_s=scaled(0, 0.3))
        case "mud":
            conditions.update(damping=scaled(1.0, 3.6))
        case "gravel":
            terrain = rng.uniform(*_ANY_TERRAIN)
            conditions.update(roughness_m=scaled(0.06, 0.18), terrain_seed=terrain)
        case "slope":
            spread = rng.choice([1.0, np.pi])
            conditions.update(slope_deg=scaled(8, 24), uphill_rad=rng.uniform(-spread, spread))
        case "payload":
            conditions.update(load_kg=scaled(4, 13), load_x_m=rng.uniform(-0.1, 0.1))
        case "weak-leg":
            lost = 1 - np.exp(rng.uniform(np.log(0.1), np.log(0.6)))
            conditions.update(weak_leg=rng.uniform(0, 4), weak_leg_strength=1 - difficulty * lost)
        case "pushes":
            conditions.update(push_m_s=scaled(1.0, 2.1))
    return conditions
