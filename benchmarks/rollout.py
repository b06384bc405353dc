"""Covey's judge beside a fixed threshold, over seeded rollouts. See docs/rollout.md."""

from typing import Any

from covey.lab.rollouts import SITES, FleetModel, covey_judge, simulate
from covey.server.settings.rollout import Rules, Stage
from covey.server.staging.interim_analysis import StageEvidence
from covey.server.staging.judge import Verdict

FIRST_SEED = 1_000_000  # the judge was developed on seeds under 10,000
LOSSES = {"equal": 0.0, "10 points worse": 0.1, "30 points worse": 0.3}


def fixed_threshold(rules: Rules, stage: Stage, evidence: StageEvidence, day: int) -> Verdict:
    """After one day, promote if the stage's robots lost under half the margin from 85%."""
    after, trying = evidence.after, evidence.trying
    threshold = FleetModel.success - rules.judged(stage).margin / 2
    passed = after.successes[trying].sum() >= threshold * after.episodes[trying].sum()
    return Verdict.PROMOTE if passed else Verdict.ROLL_BACK


def compare(*, quick: bool = False) -> dict[str, Any]:
    seeds = range(FIRST_SEED, FIRST_SEED + (20 if quick else 1000))
    tables = {
        name: {
            robots: {
                case: dict(simulate(FleetModel(sites=sites), loss, seeds, judge))
                for case, loss in LOSSES.items()
            }
            for robots, sites in SITES.items()
        }
        for name, judge in (("covey", covey_judge), ("fixed threshold", fixed_threshold))
    }
    ours, peer = (
        (table[100]["equal"]["rolled_back"] + table[100]["10 points worse"]["production"]) / 2
        for table in tables.values()
    )
    return {
        "ours": ours,
        "peer": peer,
        "unit": "share of wrong outcomes, for an equal and a 10 points worse policy on 100 robots",
        "ratio": peer / ours if ours else None,
        "rollouts": len(seeds),
        "tables": tables,
    }
