"""covey privacy."""

from enum import StrEnum
from typing import Annotated

import typer

from covey.cli.shared.options import Json, Seed
from covey.cli.shared.output import progress_bars, show

app = typer.Typer()


class Mode(StrEnum):
    distributed = "distributed"
    local = "local"
    central = "central"


@app.command()
def audit(
    seed: Seed = None,
    epsilon: Annotated[float, typer.Option(metavar="E")] = 8.0,
    mode: Mode = Mode.distributed,
    as_json: Json = False,
) -> None:
    """Attack a training run with canaries, for a lower bound on its epsilon."""
    from covey.lab import audit as lab

    with progress_bars() as progress:
        found = lab.audit(seed, epsilon=epsilon, mode=mode.value, progress=progress)
    if as_json:
        print(found.model_dump_json())
    else:
        wrong = found.false_positives + found.false_negatives
        show(
            {
                "Claimed": found.privacy,
                "Attack": f"{wrong} wrong guesses on {found.canaries} canaries",
                "Lower bound": f"{found.lower_bound:.2f}, at {found.confidence:.1%} confidence",
                "Verdict": "consistent with the claim" if found.passed else "the claim is false",
            }.items()
        )
    raise typer.Exit(0 if found.passed else 1)
