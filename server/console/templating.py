"""The console's templates, and the links between its pages."""

from pathlib import Path
from urllib.parse import urlencode

from covey.core.pages import templates

TEMPLATES = templates.in_folder(Path(__file__).parent / "templates")


def link(path: str, /, **query: object) -> str:
    """Names go in the query, where any text is safe."""
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{path}?{urlencode(given, doseq=True)}" if given else path


TEMPLATES.globals["link"] = link
