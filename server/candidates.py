"""What follows a run: validate its policy, and sign it."""

from covey.core.errors import InputError
from covey.core.release_file.bundle import Manifest
from covey.core.system.progress import Progress, silent
from covey.core.values import sha256
from covey.server import dossiers, releases, runs
from covey.server.fleet import Fleet
from covey.server.runs import RunState
from covey.server.signing.keys import Keyring
from covey.simulation.backends import parallel
from covey.simulation.backends.choice import Backend
from covey.simulation.evidence.fleet import ENOUGH_SHADOW
from covey.simulation.evidence.verdicts import Validation


def validate(
    fleet: Fleet,
    number: int,
    seed: int | None = None,
    progress: Progress = silent,
    *,
    backend: Backend | None = None,
    map_: parallel.ParallelMap = parallel.here,
) -> Validation:
    """Judge a run's policy by the gates. Each run has episodes of its own, unless given a seed."""
    run = runs.find(fleet, number)
    result = dossiers.validate(
        fleet,
        runs.candidate(fleet, run),
        number if seed is None else seed,
        selection=run.selection,
        must_improve=run.left_out is None,
        backend=backend,
        map_=map_,
        progress=progress,
    ).validation
    state, note = RunState.AWAITING, "passed its gates"
    if lacks_only_shadow(result):
        note = (
            f"there is no simulator, so shadow it (`covey release create {number} --shadow-only`), "
            f"and then run `covey validate {number}`"
        )
    elif result.failed:
        state, note = RunState.FINISHED, f"failed its gates: {', '.join(result.failed)}"
    with fleet.transaction() as ledger:
        stored = result.model_dump(mode="json")
        runs.update(ledger.connection, number, state=state, note=note, validation=stored)
    return result


def lacks_only_shadow(verdict: Validation) -> bool:
    return verdict.failed == [ENOUGH_SHADOW]


def release(
    fleet: Fleet, number: int, *, override: str | None = None, keys: Keyring | None = None
) -> Manifest:
    """Sign a run's policy, for the robots that it was trained for. Asking again changes nothing."""
    run = runs.find(fleet, number)
    if run.state in runs.ACTIVE:
        raise InputError(f"run {number} is still {run.state}; see `covey train show {number}`")
    policy = runs.candidate(fleet, run)
    with fleet.reading() as connection:
        manifest = releases.reusable(connection, sha256(policy), run.selection)
        verdict = dossiers.latest(connection, sha256(policy), run.selection) or run.validation
    manifest = manifest or releases.create(
        fleet, policy, verdict, selection=run.selection, override=override, keys=keys
    )
    with fleet.transaction() as ledger:
        note = f"signed as release {manifest.version}"
        runs.update(ledger.connection, number, state=RunState.FINISHED, note=note)
    return manifest
