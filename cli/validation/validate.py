"""covey validate."""

import re
from pathlib import Path
from typing import Annotated

import typer

from covey.cli.shared.client import ApiClient
from covey.cli.shared.derived import fleet_command
from covey.cli.shared.options import ByOption, Ray, unused_folder
from covey.cli.shared.output import print_json, progress_bars, show, table
from covey.cli.validation.dossier import verdict_fields, verdict_in_words, write_dossier
from covey.core.errors import InputError
from covey.core.release_file.bundle import read_policy
from covey.core.system.files import check, claim_folder
from covey.server.api.operations.evidence import DossierOpenRequest
from covey.server.api.operations.simulation import (
    ValidationOptions,
    ValidationRequest,
    validate_policy,
)
from covey.simulation import comparison
from covey.simulation.backends import parallel
from covey.simulation.evidence import folder
from covey.simulation.evidence.verdicts import Validation


@fleet_command
def validate(
    client: ApiClient,
    policy: Annotated[
        Path, typer.Argument(metavar="POLICY", help="An ONNX file, or a run's number.")
    ],
    options: ValidationOptions,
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
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the dossier into a new folder.")
    ] = None,
    ray: Ray = None,
    by: ByOption = None,
) -> None:
    """Compare a policy with the current one, in simulation if it can, and judge it by the gates."""
    if robot is None and (against or settings):
        raise InputError("--against and --settings go with --robot; a fleet has its own")
    if out:
        claim_folder(out, create=False)
    if robot:
        with parallel.over(ray) as map_, progress_bars() as progress:
            result = comparison.compare_files(
                robot,
                policy,
                against,
                settings=settings,
                scenarios=options.scenarios,
                episodes=options.episodes,
                seed=options.seed,
                backend=options.over(),
                map_=map_,
                progress=progress,
            )
        out = out or unused_folder("covey-validation")
        page = folder.write(out, result.validation, result.dossier)
        _report(result.validation, page, None, policy, client.as_json)
        return

    source: dict[str, object] = {"run": str(policy)}
    if not re.fullmatch("[0-9]{1,9}", str(policy)):
        source = {"file": {"name": str(policy), "onnx": read_policy(policy)}}
    request = check(ValidationRequest, dict(options) | source, "the options")
    record = client.run(validate_policy, request, ray=ray)
    written = (
        write_dossier(client, DossierOpenRequest(id=record.id, by=by), out)[0] if out else None
    )
    _report(record.validation, written, record.id, policy, client.as_json)


def _report(
    verdict: Validation, page: Path | None, number: int | None, policy: Path, as_json: bool
) -> None:
    if as_json:
        print_json(verdict_fields(verdict) | {"id": number, "dossier": page and page.absolute()})
    else:
        gates = [
            (gate.name, "passed" if gate.passed else "FAILED", gate.detail)
            for gate in verdict.gates
        ]
        table(("GATE", "RESULT", "EVIDENCE"), gates)
        print()
        rows = {
            "Result": verdict_in_words(verdict),
            "Rests on": verdict.fleet,
            "Inference": f"{verdict.inference_ms:.3g} ms a step, on the machine that validated it",
            "Dossier": page or f"covey dossier export {number} --out DIR",
            "Next": f"covey release create {policy}" if number and verdict.passed else None,
        }
        show({label: value for label, value in rows.items() if value})
    if not verdict.passed:
        raise typer.Exit(1)
