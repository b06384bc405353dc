"""covey validate and covey dossier."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from covey.cli.console import (
    By,
    FleetFolder,
    Json,
    progress_bars,
    show,
    table,
    unused_folder,
)
from covey.cli.sim import BackendName, Device, IsaacPython, backend_of
from covey.cli.target import local_only
from covey.core.errors import InputError

if TYPE_CHECKING:
    from covey.simulation.evidence.verdicts import Validation


@local_only("it simulates on this machine, with the fleet's clips")
def validate(
    policy: Annotated[
        Path, typer.Argument(metavar="POLICY", help="An ONNX file, or a run's number.")
    ],
    robot: Annotated[
        str | None, typer.Option(metavar="NAME", help="Use this simulated robot, and no fleet.")
    ] = None,
    against: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="With --robot: the current policy. [default: its base]"),
    ] = None,
    settings: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="With --robot: a TOML file with a [validation] table."),
    ] = None,
    scenarios: Annotated[
        list[Path] | None, typer.Option(metavar="PATH", help="Add a scenario file, or a folder.")
    ] = None,
    episodes: Annotated[
        int | None, typer.Option(min=1, max=10_000, help="In each nominal or site scenario.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Chooses the episodes.")] = 0,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the dossier into a new folder.")
    ] = None,
    backend: BackendName = None,
    python: IsaacPython = None,
    device: Device = None,
    ray: Annotated[
        str | None,
        typer.Option(metavar="[ADDRESS]", help="Run on Ray: a new local one, or HOST:PORT."),
    ] = None,
    by: By = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Compare a policy with the current one, in simulation if it can, and judge it by the gates."""
    from covey.core.system.files import claim_folder
    from covey.server.fleet_policy import for_contract, for_fleet
    from covey.simulation import validation
    from covey.simulation.backends import parallel
    from covey.simulation.evidence import folder, suites
    from covey.simulation.evidence.settings import ValidationSettings, read_table
    from covey.simulation.loading import load_robot

    if robot is None and (against or settings):
        raise InputError("--against and --settings go with --robot; a fleet has its own")
    if out:
        claim_folder(out, create=False)
    if robot:
        candidate = read_onnx(policy)
        kind, simulator = load_robot(robot), backend_of(backend, python, device)
        if against is None:
            from covey.simulation.training.teaching import base_policy  # it loads torch

            against = base_policy(kind)
        candidate = for_contract(kind.contract, candidate, policy)
        current = for_contract(kind.contract, read_onnx(against), against)
        validation.checked(kind, candidate, policy)
        validation.checked(kind, current, against)
        limits = read_table(settings) if settings else ValidationSettings()
        files = suites.read(kind, [*limits.scenarios, *(scenarios or ())])
        with parallel.over(ray) as map_, progress_bars() as progress:
            evidence = validation.validate(
                kind,
                candidate,
                current,
                settings=limits.with_episodes(episodes),
                seed=seed,
                scenarios=files,
                backend=simulator,
                map_=map_,
                progress=progress,
            )
        out = out or unused_folder("covey-validation")
        page = folder.write(out, evidence.validation, evidence.dossier)
        _report(evidence.validation, page, None, policy, as_json)
        return

    from covey.server import dossiers, runs
    from covey.server.api.caller import Caller
    from covey.server.api.operations.evidence import OpenDossier, whole_dossier
    from covey.server.clips import data_engine
    from covey.server.dossiers import fleet_evidence
    from covey.server.fleet import Fleet
    from covey.server.robots.selection import EVERYONE

    server = Fleet(fleet)
    run = runs.find(server, int(str(policy))) if re.fullmatch("[0-9]{1,9}", str(policy)) else None
    candidate = runs.candidate(server, run) if run else for_fleet(server, read_onnx(policy), policy)
    if server.settings.simulated_as:
        validation.checked(data_engine.simulated(server), candidate, policy)
    elif ray is not None:
        raise InputError("this fleet has no simulator, so there is nothing for --ray to run")
    else:
        fleet_evidence.checked(server, candidate, policy)
    chosen = backend or python or device
    simulator = backend_of(backend, python, device, server.settings.simulator)
    with parallel.over(ray) as map_, progress_bars() as progress:
        record = dossiers.validate(
            server,
            candidate,
            seed,
            selection=run.selection if run else EVERYONE,
            scenarios=scenarios or (),
            episodes=episodes,
            must_improve=not run or run.left_out is None,
            backend=simulator if chosen else None,
            map_=map_,
            progress=progress,
        )
    written = None
    if out:
        written = whole_dossier(Caller(server), OpenDossier(id=record.id, by=by)).write(out)
    _report(record.validation, written, record.id, policy, as_json)


def read_onnx(policy: Path) -> bytes:
    from covey.core.release_file.bundle import MAX_POLICY_BYTES

    with policy.open("rb") as file:
        if len(onnx := file.read(MAX_POLICY_BYTES + 1)) > MAX_POLICY_BYTES:
            raise InputError(f"{policy}: larger than {MAX_POLICY_BYTES:,} bytes; is it a policy?")
    return onnx


def _report(
    verdict: "Validation", page: Path | None, number: int | None, policy: Path, as_json: bool
) -> None:
    if as_json:
        print(
            json.dumps(
                verdict_fields(verdict) | {"id": number, "dossier": page and str(page.absolute())}
            )
        )
    else:
        table(
            ("GATE", "RESULT", "EVIDENCE"),
            (
                (gate.name, "passed" if gate.passed else "FAILED", gate.detail)
                for gate in verdict.gates
            ),
        )
        print()
        rows = [
            ("Result", verdict_in_words(verdict)),
            *[("Rests on", verdict.fleet)] * bool(verdict.fleet),
            ("Inference", f"{verdict.inference_ms:.3g} ms a step, on this machine"),
            ("Dossier", page or f"covey dossier export {number} --out DIR"),
        ]
        show(rows + [("Next", f"covey release create {policy}")] * bool(number and verdict.passed))
    if not verdict.passed:
        raise typer.Exit(1)


def verdict_fields(verdict: "Validation") -> dict[str, object]:
    success = verdict.success.model_dump() if verdict.basis == "simulation" else None
    summary = {"passed": verdict.passed, "success": success}
    return summary | verdict.model_dump(mode="json")


def verdict_in_words(verdict: "Validation") -> str:
    result = "passed" if verdict.passed else f"failed: {', '.join(verdict.failed)}"
    return result + " (no closed-loop test)" * (verdict.basis == "fleet")
