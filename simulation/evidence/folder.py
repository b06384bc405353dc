"""Write a dossier out: its JSON, a page that loads nothing, and its scenario files."""

from pathlib import Path

from covey.core.pages import templates
from covey.core.system.files import claim_folder, parse, write_atomically
from covey.simulation.evidence import drawing, gates, intervals
from covey.simulation.evidence.dossier import Dossier
from covey.simulation.evidence.fleet import FleetDossier
from covey.simulation.evidence.verdicts import MAIN_GROUPS, Validation

PAGE = "dossier.html"
_EFFORTS = {"power_w": "Power (W)", "jerk": "Jerk of the targets", "torque_nm": "Torque (N m)"}
_MOST_DOTS = 500


def parsed(validation: Validation, stored: bytes) -> Dossier | FleetDossier:
    if validation.basis == "fleet":
        return parse(FleetDossier, stored, "the dossier")
    return parse(Dossier, stored, "the dossier")


def write(
    out: Path,
    validation: Validation,
    dossier: Dossier | FleetDossier,
    *,
    stored: bytes | None = None,
    salt: bytes | None = None,
) -> Path:
    """`stored` is the JSON as it was committed to, with `salt`. Returns the page's path."""
    claim_folder(out)
    files = {
        "dossier.json": stored or dossier.to_json(),
        "validation.json": validation.to_json(),
        PAGE: page(dossier).encode(),
    }
    if isinstance(dossier, Dossier):
        for number, file in enumerate(dossier.scenario_files):
            files[f"scenarios/{number}.toml"] = file.to_toml()
        for number, failure in enumerate(dossier.failures, start=1):
            files[f"failures/{number}.toml"] = failure.file.to_toml()
    for name, data in (files | ({"dossier.salt": salt} if salt else {})).items():
        write_atomically(out / name, data, private=dossier.from_clips is not None)
    return out / PAGE


def page(dossier: Dossier | FleetDossier) -> str:
    values = dict(dossier, verdict=dossier.verdict())
    if isinstance(dossier, FleetDossier):
        return templates.render(Path(__file__).with_name("fleet.html"), values)
    main = [result for result in dossier.results if result.group in MAIN_GROUPS]
    efforts = {}
    for field, label in _EFFORTS.items():
        dots = list(zip(*gates.pairs(main, field), strict=True))
        if dots and (top := max(map(max, dots))) > 0:
            efforts[label] = top, dots[:: len(dots) // _MOST_DOTS + 1]
    values.update(
        points=gates.points,
        interventions=[result.compared("intervened") for result in main],
        efforts=efforts,
        change=gates.change,
        share=intervals.share,
        frame=(drawing.WIDTH, drawing.HEIGHT),
    )
    return templates.render(Path(__file__).with_name("page.html"), values)
