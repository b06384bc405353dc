"""Validate a policy against the one in production, and keep the verdict and its dossier.

The verdict is kept for good. The dossier and its salt go with any clip that took part, and a copy
without the part from clips remains. Start with `validate`.
"""

import secrets
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from datetime import date
from pathlib import Path

from sqlalchemy import Connection, select

from covey.core.errors import InputError, see
from covey.core.runtime import PolicyRuntime
from covey.core.system.progress import Progress, silent
from covey.core.values import Value
from covey.server import policies as policy_store
from covey.server import releases
from covey.server.clips import data_engine, encrypted_objects, inventory
from covey.server.clips.encrypted_objects import ClipId
from covey.server.fleet import Fleet
from covey.server.releases.preparation import for_fleet
from covey.server.robots import roster
from covey.server.robots.selection import EVERYONE, Selection
from covey.server.staging import production
from covey.server.storage.tables.clips import clips as clips_table
from covey.server.storage.tables.clips import sources
from covey.server.storage.tables.validations import validations
from covey.simulation import validation
from covey.simulation.backends import parallel
from covey.simulation.backends.choice import Backend
from covey.simulation.evidence import folder, suites
from covey.simulation.evidence.dossier import Dossier, Replayed, commitment
from covey.simulation.evidence.fleet import FleetDossier
from covey.simulation.evidence.verdicts import Validation
from covey.simulation.replay.counterfactual import counterfactual

_SALT_DIGITS = 64


class DossierRecord(Value):
    id: int
    day: date
    validation: Validation


class OpenedDossier(Value):
    """`salt` is None if the part from clips has gone, and then nothing matches the commitment."""

    dossier: Dossier | FleetDossier
    stored: bytes
    salt: bytes | None


def validate(
    fleet: Fleet,
    candidate: bytes,
    seed: int = 0,
    *,
    selection: Selection = EVERYONE,
    scenarios: Sequence[Path] = (),
    episodes: int | None = None,
    must_improve: bool = True,
    backend: Backend | None = None,
    map_: parallel.ParallelMap = parallel.here,
    progress: Progress = silent,
) -> DossierRecord:
    """Judge a candidate against the policy in production, and keep and return the verdict.

    `candidate` is an ONNX file with the fleet's contract, or any export from elsewhere, which
    is given that contract first. `selection` names the robots that it is for, `scenarios` more
    scenario files, and `episodes` how many to run in each. Without `must_improve`, being no worse
    is enough. With no simulator, open-loop errors and shadow running stand in for one. A failed
    gate is no error. Raises `InputError` for a policy that does not fit the fleet.

        validate(fleet, Path("candidate.onnx").read_bytes()).validation.passed
    """
    candidate = for_fleet(fleet, candidate, "the candidate")
    settings = fleet.settings.validation
    if not must_improve:
        settings = settings.model_copy(update={"must_improve": False})
    if cause := why_not_simulated(fleet, candidate, selection):
        if scenarios or episodes or backend:
            remedy = "" if fleet.settings.simulated_as else ", or set simulated_as in fleet.toml"
            raise InputError(
                f"{cause}, so it takes no scenarios, episodes or back end; leave them out{remedy}"
            )
        from covey.server.dossiers import fleet_evidence  # which loads torch

        verdict, dossier = fleet_evidence.gather(fleet, candidate, selection, settings)
        return keep(fleet, candidate, verdict, dossier, selection=selection)
    robot = data_engine.simulated(fleet)
    files = suites.read(robot, [fleet.path / scenario for scenario in settings.scenarios])
    files += suites.read_more(robot, files, scenarios)
    current = releases.policy(fleet, production.production_version(fleet, selection))
    backend = backend or fleet.settings.simulator
    data_engine.fit_new_clips(fleet, progress, map_)
    usable = sorted(data_engine.usable_clips(fleet, selection), key=lambda clip: clip.day)
    fits = {
        clip.id: clip.fit
        for clip in reversed(usable)
        if clip.finding and not clip.finding.flag and clip.fit and clip.fit.matches
    }
    field = {clip: fit.conditions for clip, fit in fits.items() if fit.explains}
    policies = (
        validation.checked(robot, current, "the current policy"),
        validation.checked(robot, candidate, "the candidate"),
    )
    replayed = {}
    for name in list(fits)[: settings.counterfactuals]:
        clip = inventory.read(fleet, *name)
        before, after = (
            counterfactual(robot, clip, fits[name], policy, seed=seed, backend=backend)
            for policy in policies
        )
        if before and after:
            replayed[name] = Replayed(
                clip=name.sha256,
                event=clip.header.kind,
                runs=after.runs,
                current_falls=before.falls,
                candidate_falls=after.falls,
            )
    evidence = validation.validate(
        robot,
        candidate,
        current,
        settings=settings.with_episodes(episodes),
        seed=seed,
        scenarios=files,
        field=list(field.values()),
        replayed=list(replayed.values()),
        backend=backend,
        map_=map_,
        progress=progress,
    )
    return keep(
        fleet, candidate, evidence.validation, evidence.dossier, {*field, *replayed}, selection
    )


def why_not_simulated(fleet: Fleet, candidate: bytes, selection: Selection) -> str | None:
    """Why the fleet's own evidence has to judge a candidate, or None if a simulator can."""
    if fleet.settings.simulated_as is None:
        return "this fleet has no simulator"
    if fleet.contract.cameras:
        current = releases.policy(fleet, production.production_version(fleet, selection))
        if PolicyRuntime(candidate).cameras or PolicyRuntime(current).cameras:
            return "this validation needs pictures, which the simulator does not render"
    return None


def keep(
    fleet: Fleet,
    candidate: bytes,
    verdict: Validation,
    dossier: Dossier | FleetDossier | None = None,
    used: Collection[ClipId] = (),
    selection: Selection = EVERYONE,
) -> DossierRecord:
    """Store a verdict, its dossier, and the policy. `used` are the clips that took part."""
    objects: dict[str, tuple[bytes, Collection[ClipId]]] = {}
    if dossier:
        salt, whole = secrets.token_hex(_SALT_DIGITS // 2).encode(), dossier.to_json()
        verdict = verdict.model_copy(update={"commitment": commitment(salt, whole)})
        objects[object_name(verdict)] = salt + whole, used
        if used and isinstance(dossier, Dossier):
            objects[object_name(verdict, whole=False)] = dossier.without_clips().to_json(), ()
    policy_store.keep(fleet, candidate)
    with ExitStack() as stack:
        staged = [
            (stack.enter_context(encrypted_objects.staged(fleet, name, data)), clips)
            for name, (data, clips) in objects.items()
        ]
        ledger = stack.enter_context(fleet.transaction())
        connection, day = ledger.connection, fleet.clock.now().date()
        if used:
            data_engine.require_usable(fleet, ledger, used)
        for new, clips in staged:
            encrypted_objects.keep(fleet, connection, new, clips)
        facts = {"policy_sha256": verdict.candidate_sha256}
        row = facts | {
            "day": day,
            "selection": selection.model_dump(),
            "validation": verdict.model_dump(mode="json"),
        }
        number = connection.scalars(validations.insert().returning(validations.c.id), row).one()
        gates = {gate.name: gate.passed for gate in verdict.gates}
        ledger.append("policy.validated", **facts, gates=gates, commitment=verdict.commitment)
        for clip in sorted(used):
            clip_day = connection.scalar(select(clips_table.c.day).filter_by(**clip._asdict()))
            roster.note(ledger, "clip.used", clip.robot, clip_day, clip=clip.sha256, dossier=number)
    return DossierRecord(id=number, day=day, validation=verdict)


def latest(
    connection: Connection, policy_sha256: str, selection: Selection = EVERYONE
) -> Validation | None:
    """The newest verdict on a policy, passed or not, that drew on the clips of all these robots."""
    query = select(validations).filter_by(policy_sha256=policy_sha256)
    for row in connection.execute(query.order_by(validations.c.id.desc())).all():
        if Selection.model_validate(row.selection).covers(selection):
            return Validation.model_validate(row.validation)
    return None


def find(connection: Connection, number: int) -> DossierRecord:
    row = connection.execute(select(validations).filter_by(id=number)).first()
    if row is None:
        raise InputError(f"there is no validation {number}", see("dossier list"))
    return DossierRecord(id=row.id, day=row.day, validation=row.validation)


def read(fleet: Fleet, verdict: Validation) -> OpenedDossier:
    """It is whole only while every clip in it may still be used."""
    if verdict.commitment is None:
        raise InputError("this verdict was kept without a dossier")
    with fleet.reading() as connection:
        held = encrypted_objects.is_held(connection, object_name(verdict))
        rows = connection.execute(select(sources).filter_by(holding=object_name(verdict)))
        used = {(row.robot, row.sha256) for row in rows}
    if held and used <= {(clip.robot, clip.sha256) for clip in data_engine.usable_clips(fleet)}:
        data = encrypted_objects.read(fleet, object_name(verdict))
        salt, stored = data[:_SALT_DIGITS], data[_SALT_DIGITS:]
    else:
        salt, stored = None, encrypted_objects.read(fleet, object_name(verdict, whole=False))
    return OpenedDossier(dossier=folder.parsed(verdict, stored), stored=stored, salt=salt)


def object_name(verdict: Validation, *, whole: bool = True) -> str:
    return f"dossiers/{verdict.commitment}{'' if whole else '-without-clips'}"
