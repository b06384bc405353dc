"""What the journal keeps of releases and keys, so that a restore undoes none of it."""

from typing import Literal

from pydantic import Field

from covey.compliance.ledger.journal import EntryKind
from covey.core.values import Bytes32, Value
from covey.server.fleet import Fleet
from covey.server.storage.authority import AuthorityFiles


class Counters(Value):
    format: Literal[1] = 1
    release: int = 0  # the last version that was given out
    assignment: int = 0  # the last serial number
    revoked: dict[int, str] = Field(default_factory=dict)  # with the reason, signed or not
    delegated: bool = False


class Published(Value):
    format: Literal[1] = 1
    roots: tuple[str, ...]
    targets: str
    online_key: Bytes32


_COUNTERS = EntryKind("releases", Counters)
PUBLISHED = EntryKind("releases", Published)  # it has one entry, named LATEST
AUTHORITIES = EntryKind("authorities", AuthorityFiles)  # but for the first, which backups hold
LATEST = "published"


def counters(fleet: Fleet) -> Counters:
    return fleet.journal.find(_COUNTERS, "counters") or Counters()


def record_counters(fleet: Fleet, **changes: object) -> None:
    fleet.journal.record(_COUNTERS, "counters", counters(fleet).model_copy(update=changes))
