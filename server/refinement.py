"""Refine a policy on the fleet's clips. The result is recorded as a run, and treated as one."""

from collections.abc import Sequence
from dataclasses import dataclass

from covey.core.errors import InputError, RefusedError, give, see
from covey.core.model.onnx_file import from_onnx, to_onnx
from covey.core.policy.spec import Policy
from covey.core.runtime import PolicyRuntime
from covey.core.system.progress import Progress, silent
from covey.core.values import sha256
from covey.server import lineage, releases, runs
from covey.server import policies as policy_store
from covey.server.clips import data_engine, inventory, recipients
from covey.server.clips.curation import catalogue
from covey.server.clips.curation.catalogue import ANY, ClipFilter, RankedClip
from covey.server.fleet import Fleet
from covey.server.public import datasets, ranges
from covey.server.public.lineage import record_use
from covey.server.robots import roster
from covey.server.robots.selection import EVERYONE, Selection
from covey.server.runs import Run, RunState
from covey.server.storage.tables.runs import runs as runs_table
from covey.simulation.backends import parallel
from covey.simulation.backends.choice import Backend
from covey.simulation.training import refinement, teaching
from covey.simulation.training.learner import require_refinable
from covey.simulation.training.refinement import ClipScenario, Refining

MOST_CLIPS = 1000
DEFAULTS = Refining()


class NoUsableClipsError(RefusedError):
    """The clips reveal nothing to train on."""


@dataclass(frozen=True)
class Refined:
    run: Run
    clips: int
    corrected_steps: int  # by operators, in those clips


def refine(
    fleet: Fleet,
    settings: Refining = DEFAULTS,
    *,
    start: int | None = None,
    wanted: ClipFilter = ANY,
    backend: Backend | None = None,
    scheduled: bool = False,
    map_: parallel.ParallelMap = parallel.here,
    progress: Progress = silent,
) -> Refined:
    """Train a policy further in simulation, in the conditions fitted to the fleet's clips.

    It starts from the policy in production, or from the candidate of the run numbered `start`.
    `wanted` selects the clips, and `map_` spreads their fitting over processes. Returns the run,
    which is recorded only once it has finished; the server validates a `scheduled` one. Raises
    `InputError` if the fleet has no simulator or the policy cannot be refined, and `RefusedError`
    if replay reproduces no clip.

        refine(fleet, Refining(iterations=100)).run.id
    """
    robot, selection = data_engine.simulated(fleet), _selection(fleet, start, wanted.select)
    parent = runs.parent_release(fleet, start, selection)
    earlier = start and runs.find(fleet, start)
    before = runs.candidate(fleet, earlier) if earlier else releases.policy(fleet, parent)
    require_refinable(PolicyRuntime(before))
    policy, teleoperator = from_onnx(before, settings.trainable), None
    if settings.teleoperator and not (teleoperator := teaching.operator(robot)):
        raise InputError(
            "this robot has no simulated teleoperator", give("leave out {}", "teleoperator")
        )

    data_engine.fit_new_clips(fleet, progress, map_)
    scenarios = clip_scenarios(fleet, wanted.model_copy(update={"select": selection}))
    if not scenarios:
        raise NoUsableClipsError("no usable clip is matched by its replay", see("clips list"))
    refined = refinement.refine(
        robot,
        policy,
        list(scenarios.values()),
        settings,
        teleoperator=teleoperator,
        backend=backend or fleet.settings.simulator,
        progress=progress,
    )
    row = {
        "created": fleet.clock.now(),
        "kind": "refinement",
        "scheduled": scheduled,
        "state": RunState.VALIDATING if scheduled else RunState.STOPPED,
        "note": "" if scheduled else "not validated; `covey train resume` has the server do it",
        "selection": selection.model_dump(),
        "settings": settings.model_dump(mode="json"),
        "parent": parent,
        "start": start,
    }
    number = _record(fleet, row, before, refined, list(scenarios))
    inventory.move_to_cold(fleet, [clip.id for clip in scenarios])
    corrected = sum(len(scenario.corrections[0]) for scenario in scenarios.values())
    return Refined(runs.find(fleet, number), len(scenarios), corrected)


def clip_scenarios(fleet: Fleet, wanted: ClipFilter = ANY) -> dict[RankedClip, ClipScenario]:
    """A scenario for each of the trainable clips that rank highest, weighted by its score."""
    robot, usable = data_engine.simulated(fleet), data_engine.usable_clips(fleet, wanted.select)
    fits = {clip.id: clip.fit for clip in usable if clip.fit}
    ranked = catalogue.trainable(fleet, usable, wanted)
    scenarios = {}
    for clip in [clip for clip in ranked if clip.id in fits][:MOST_CLIPS]:
        recording = inventory.read(fleet, *clip.id)
        scenarios[clip] = refinement.clip_scenario(robot, recording, fits[clip.id], clip.score)
    return scenarios


def _selection(fleet: Fleet, start: int | None, given: Selection) -> Selection:
    """Unless it is narrowed, it is for the robots of the run that it continues."""
    roster.check_selection(fleet, given)
    return runs.find(fleet, start).selection if start is not None and given == EVERYONE else given


def _record(
    fleet: Fleet, row: dict[str, object], before: bytes, policy: Policy, used: Sequence[RankedClip]
) -> int:
    public = datasets.usable(fleet).train
    after = to_onnx(ranges.limited_to(policy, public))
    name, ids = sha256(after), [clip.id for clip in used]
    with fleet.transaction() as ledger:  # a policy that may not be kept is not written either
        data_engine.require_usable(fleet, ledger, ids)
        record_use(ledger, name, [episode.id for episode in public], "guided")
    policy_store.keep(fleet, after)
    with fleet.transaction() as ledger:
        data_engine.require_usable(fleet, ledger, ids)
        spent = next(iter(lineage.of(ledger.connection, sha256(before)).federated), None)
        privacy = spent and spent.privacy and spent.privacy.model_dump()
        added = runs_table.insert().values(row | {"policy_sha256": name, "privacy": privacy})
        number: int = ledger.connection.scalars(added.returning(runs_table.c.id)).one()
        recipients.record_refinement(ledger, name, ids)
        ledger.append(
            "policy.refined", run=number, start=sha256(before), policy_sha256=name, clips=len(ids)
        )
        for clip in used:
            roster.note(ledger, "clip.used", clip.robot, clip.day, clip=clip.sha256, run=number)
    return number
