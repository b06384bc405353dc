"""What a restore must not undo. It goes to the vault before its transaction commits."""

from typing import Literal

from pydantic import Field

from covey.core.values import Bytes32, Value
from covey.server.fleet import Fleet
from covey.server.storage.authority import AuthorityFiles

_KIND = "releases"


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


def counters(fleet: Fleet) -> Counters:
    return fleet.vault.recall(_KIND, "counters", Counters) or Counters()


def count(fleet: Fleet, **changes: object) -> None:
    fleet.vault.remember(_KIND, "counters", counters(fleet).model_copy(update=changes))


def published(fleet: Fleet) -> Published | None:
    return fleet.vault.recall(_KIND, "published", Published)


def keep(fleet: Fleet, latest: Published) -> None:
    fleet.vault.remember(_KIND, "published", latest)


def authorities(fleet: Fleet) -> list[AuthorityFiles]:
    """Those after the first, which is in every backup."""
    return list(fleet.vault.remembered("authorities", AuthorityFiles))


def keep_authority(fleet: Fleet, made: AuthorityFiles) -> None:
    fleet.vault.remember("authorities", str(made.number), made)
