"""covey dossier."""

from pathlib import Path
from typing import Any

import typer

from covey.cli.shared.client import ApiClient
from covey.cli.shared.derived import add_commands, fleet_command, printer
from covey.cli.shared.options import OutFolder
from covey.cli.shared.output import emit, table, warn
from covey.core.system.files import claim_folder
from covey.server.api.caller import ForbiddenError
from covey.server.api.operations import evidence
from covey.server.api.paging import Page
from covey.server.dossiers import DossierRecord
from covey.simulation.evidence.verdicts import Validation

app = typer.Typer()
add_commands(app, "dossier", evidence)


@app.command()
@fleet_command
def export(
    client: ApiClient,
    request: evidence.DossierOpenRequest,
    out: OutFolder,
) -> None:
    """Write out a validation's dossier: JSON, a page, and the scenario files."""
    claim_folder(out, create=False)
    page, whole = write_dossier(client, request, out)
    emit(client.as_json, {"dossier": page.absolute(), "whole": whole}, f"Wrote {page}")


def write_dossier(
    client: ApiClient, request: evidence.DossierOpenRequest, out: Path
) -> tuple[Path, bool]:
    """Write as much of it as the caller may see. Gives its page, and whether it is whole."""
    reason = "a clip was erased or may no longer be used"
    try:
        dossier = client.run(evidence.whole_dossier, request)
    except ForbiddenError:
        reason = "the token may not view clips"
        dossier = client(evidence.export_dossier, id=request.id)
    if dossier.salt is None:
        warn(f"{reason}, so the part from clips is left out")
    return dossier.write(out), dossier.salt is not None


def verdict_fields(verdict: Validation) -> dict[str, object]:
    success = verdict.success.model_dump() if verdict.basis == "simulation" else None
    return {"passed": verdict.passed, "success": success} | verdict.model_dump(mode="json")


def verdict_in_words(verdict: Validation) -> str:
    result = "passed" if verdict.passed else f"failed: {', '.join(verdict.failed)}"
    return f"{result} (no closed-loop test)" if verdict.basis == "fleet" else result


def _as_json(page: Page[DossierRecord]) -> dict[str, Any]:
    rows = [{"id": row.id, "day": row.day} | verdict_fields(row.validation) for row in page.items]
    return {"validations": rows, "total": page.total}


@printer(evidence.list_dossiers, _as_json)
def _print_dossiers(page: Page[DossierRecord]) -> None:
    rows = []
    for record in page.items:
        verdict = record.validation
        policies = verdict.candidate_sha256[:12], verdict.current_sha256[:12]
        rows.append((record.id, record.day, *policies, verdict_in_words(verdict)))
    table(("ID", "DAY", "POLICY", "AGAINST", "RESULT"), rows)
