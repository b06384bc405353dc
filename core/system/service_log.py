"""A service's log: one JSON object a line, on standard error."""

import json
import logging
import traceback
from datetime import UTC, datetime
from pathlib import Path


class _Lines(logging.Formatter):
    def __init__(self, part: str, private: bool) -> None:
        super().__init__()
        self._part, self._private = part, private

    def format(self, record: logging.LogRecord) -> str:
        ours = record.name.startswith(("covey", "__main__"))
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "part": self._part,
            "event": record.getMessage() if ours or self._private else f"{record.name} complained",
            **getattr(record, "facts", {}),
        }
        if record.exc_info and (error := record.exc_info[1]):
            frames = traceback.extract_tb(error.__traceback__)
            line["error"] = repr(error) if self._private else type(error).__name__
            line["stack"] = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames]
        return json.dumps(line, default=str)


def start(part: str, *, private: bool = False) -> None:
    """Only a `private` log has the text of errors or of libraries, which may name people."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines(part, private))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.raiseExceptions = False
    logging.getLogger("flwr").handlers.clear()
    logging.getLogger("flwr").setLevel(logging.ERROR)
    for name in "covey", "__main__":
        logging.getLogger(name).setLevel(logging.INFO)


def facts(**fields: object) -> dict[str, object]:
    """For the `extra` of a log call."""
    return {"facts": fields}
