"""Get every redaction model: what `covey models fetch` does."""

from pathlib import Path

from covey.core.system.progress import Progress, silent
from covey.privacy.redaction import speech, text
from covey.privacy.redaction.models import Installed, MissingModelError, fetch, models_folder
from covey.privacy.redaction.vision import catalogue

REQUIRED = catalogue.PEOPLE, *speech.MODELS, *text.MODELS
OPTIONAL = catalogue.FACES, catalogue.TEXT


def fetch_all(
    models: Path | None = None, progress: Progress = silent
) -> tuple[list[Installed], list[str]]:
    """Those that are now installed, and a warning for each optional one that cannot be had."""
    installed, warnings, wanted = [], [], (*REQUIRED, *OPTIONAL)
    for done, model in enumerate(wanted):
        progress("Fetching models", done, len(wanted))
        try:
            installed.append(fetch(model, models))
        except MissingModelError as error:
            if model in REQUIRED:
                raise
            place = models_folder(models) / model.name / model.main
            warnings.append(
                f"{error}; video and pictures are not redacted until you save that file as "
                f"{place}, or leave its layer out"
            )
    progress("Fetching models", len(wanted), len(wanted))
    return installed, warnings
