"""Validate a candidate policy, and sign it as a release."""

import re
from pathlib import Path

from covey.core.errors import InputError, see
from covey.core.policy.manifest import Manifest
from covey.core.release_file.bundle import read_policy
from covey.core.system.progress import Progress, silent
from covey.core.values import sha256
from covey.server import dossiers, releases, runs
from covey.server.fleet import Fleet
from covey.server.releases.preparation import for_fleet
from covey.server.robots.selection import EVERYONE
from covey.server.runs import RunState
from covey.server.signing.keys import Keyring
from covey.server.staging import production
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
    """Sign the policy of run `number` as a release, for the robots that it was trained for.

    `override` is a reason to sign one that has not passed its gates, and `keys` says where the
    release keys are. Returns the release's manifest; asking again changes nothing. Raises
    `InputError` if the run has no policy yet, and `RefusedError` if the gates forbid it.

        rollout.start(fleet, candidates.release(fleet, run.id).version)
    """
    run = runs.find(fleet, number)
    if run.state in runs.ACTIVE:
        raise InputError(f"run {number} is still {run.state}", see(f"train show {number}"))
    policy = runs.candidate(fleet, run)
    with fleet.reading() as connection:
        manifest = production.reusable(connection, sha256(policy), run.selection)
        verdict = dossiers.latest(connection, sha256(policy), run.selection) or run.validation
    manifest = manifest or releases.create(
        fleet, policy, verdict, selection=run.selection, override=override, keys=keys
    )
    with fleet.transaction() as ledger:
        note = f"signed as release {manifest.version}"
        runs.update(ledger.connection, number, state=RunState.FINISHED, note=note)
    return manifest


def release_run_or_file(
    fleet: Fleet,
    source: str,
    *,
    override: str | None = None,
    shadow_only: bool = False,
    keys: Keyring | None = None,
) -> Manifest:
    """Sign the policy of the run with this number, or in the file with this path.

    Asking again changes nothing, unless its release was revoked or production has moved on.
    """
    if re.fullmatch(r"[0-9]{1,9}", source):
        if not shadow_only:
            return release(fleet, int(source), override=override, keys=keys)
        run = runs.find(fleet, int(source))
        onnx, selection = runs.candidate(fleet, run), run.selection
    else:
        onnx, selection = read_policy(Path(source)), EVERYONE
    onnx = for_fleet(fleet, onnx, source)
    digest = sha256(onnx)
    with fleet.reading() as connection:
        known = production.reusable(connection, digest, selection, shadow_only=shadow_only)
        validation = dossiers.latest(connection, digest, selection)
    return known or releases.create(
        fleet,
        onnx,
        validation,
        selection=selection,
        override=override,
        shadow_only=shadow_only,
        keys=keys,
    )
