"""covey privacy."""

from typing import Annotated, Literal

import typer

from covey.cli.shared.options import Json, Seed
from covey.cli.shared.output import emit, progress_bars

app = typer.Typer()


@app.command()
def audit(
    seed: Seed = None,
    epsilon: Annotated[float, typer.Option(metavar="E")] = 8.0,
    mode: Literal["distributed", "local", "central"] = "distributed",
    as_json: Json = False,
) -> None:
    """Attack a training run with canaries, for a lower bound on its epsilon."""
    from covey.lab import audit as lab

    with progress_bars() as progress:
        result = lab.audit(seed, epsilon=epsilon, mode=mode, progress=progress)
    wrong = result.false_positives + result.false_negatives
    rows = {
        "Claimed": result.privacy,
        "Attack": f"{wrong} wrong guesses on {result.canaries} canaries",
        "Lower bound": f"{result.lower_bound:.2f}, at {result.confidence:.1%} confidence",
        "Verdict": "consistent with the claim" if result.passed else "the claim is false",
    }
    emit(as_json, result, rows)
    raise typer.Exit(0 if result.passed else 1)
