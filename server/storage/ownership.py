"""A mirror has one owner: the fleet directory that set it up, or that last took it over.

The fleet directory holds a random token, which no backup takes. The mirror names that token and
the directory. So a fleet can tell that it was replaced, and a copy of a fleet that it is a copy.
"""

import secrets
from pathlib import Path
from typing import Literal

from covey.core.system.files import read_json, write_atomically
from covey.core.values import Value

CLAIM = "mirror.json"  # in the fleet directory
OWNER = "owner.json"  # in the mirror
RESTORING = "restoring"  # in the fleet directory, until a restore has ended
UNPACKING = "unpacking"  # there too, until a restore has written all that its backup holds


class Claim(Value):
    format: Literal[1] = 1
    token: str
    mirrors: tuple[Path, ...] = ()  # that it has written keys to
    restored_from: str | None = None  # a digest of the backup and the places it went to


class Owner(Value):
    format: Literal[1] = 1
    token: str
    fleet: Path


def claim_of(fleet: Path) -> Claim | None:
    try:
        return read_json(Claim, fleet / CLAIM)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None


def owner_of(mirror: Path) -> Owner | None:
    """A mirror of the first release has none, until its fleet next mends it."""
    try:
        return read_json(Owner, mirror / OWNER)
    except (FileNotFoundError, NotADirectoryError):
        return None


def owner_directory(mirror: Path) -> Path | None:
    """The owner's directory, if it is still where the mirror says."""
    owner = owner_of(mirror)
    claim = owner and claim_of(owner.fleet)
    return owner.fleet if owner and claim and claim.token == owner.token else None


def other_owner(fleet: Path, mirror: Path) -> Path | None:
    """The other fleet directory that owns the mirror. A directory that was moved is no other."""
    if (owner := owner_of(mirror)) is None:
        return None
    if (claim := claim_of(fleet)) is None or claim.token != owner.token:
        return owner.fleet
    if owner.fleet == fleet:
        return None
    is_copy = owner_directory(mirror) is not None and not owner.fleet.samefile(fleet)
    return owner.fleet if is_copy else None


def keep(fleet: Path, mirror: Path) -> None:
    """Record that the fleet owns a mirror which has no other owner."""
    claim = claim_of(fleet) or Claim(token=secrets.token_hex(16))
    _record(fleet, mirror, claim)


def take(fleet: Path, mirror: Path, restored_from: str) -> None:
    """Make a restored fleet the owner. The fleet that owned it then stops writing."""
    _record(fleet, mirror, Claim(token=secrets.token_hex(16), restored_from=restored_from))


def release(fleet: Path, mirror: Path) -> None:
    if claim := claim_of(fleet):
        kept = tuple(path for path in claim.mirrors if path != mirror)
        write_atomically(fleet / CLAIM, claim.model_copy(update={"mirrors": kept}).to_json())


def _record(fleet: Path, mirror: Path, claim: Claim) -> None:
    mirrors = tuple(dict.fromkeys((*claim.mirrors, mirror.resolve())))
    if (claim := claim.model_copy(update={"mirrors": mirrors})) != claim_of(fleet):
        write_atomically(fleet / CLAIM, claim.to_json())
    if (owner := Owner(token=claim.token, fleet=fleet.resolve())) != owner_of(mirror):
        write_atomically(mirror / OWNER, owner.to_json())
