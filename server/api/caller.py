"""Who runs an operation, and what they may do."""

import getpass
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from covey.core.errors import InputError, give
from covey.core.system.files import write_new
from covey.core.system.progress import Progress, silent
from covey.server.access.credentials import Bearer
from covey.server.access.roles import Scope
from covey.server.fleet import Fleet

if TYPE_CHECKING:
    from covey.server.rights.background import ReportTasks


class ForbiddenError(InputError):
    """The caller lacks a scope."""


@dataclass(frozen=True)
class Caller:
    """Without a `bearer` it is a command that has the fleet directory, and so every scope."""

    fleet: Fleet
    bearer: Bearer | None = None
    progress: Progress = silent
    ray: str | None = None  # the address that a local command was given
    out: Path | None = None  # a local command's --out, or the console's temporary folder
    report_tasks: "ReportTasks | None" = None  # which the console runs in the background

    def may(self, scope: Scope) -> bool:
        return self.bearer is None or scope in self.bearer.scopes

    def require(self, scope: Scope) -> None:
        if not self.may(scope):
            raise ForbiddenError(f"this needs the permission {scope}; ask an operator")

    def person(self, by: str | None) -> str | None:
        """Whom the ledger names. A user of the console cannot act in another's name."""
        actor = self.fleet.actor
        if actor and by not in (None, actor):
            raise InputError(
                f"the ledger names the token's holder, {actor}", give("leave out {}", "by")
            )
        return actor or by

    def person_or_login(self, by: str | None) -> str:
        """As `person`, for an act that must have a name."""
        try:
            return getpass.getuser() if (name := self.person(by)) is None else name
        except (KeyError, OSError):
            raise InputError("your login has no name", give("give {} NAME", "by")) from None

    def output(self, name: str) -> Path:
        """Where to write the one file that the operation gives. A download gets this `name`."""
        assert self.out, "declare the operation with gives_file=True"
        return self.out / Path(name).name if self.bearer else self.out

    def write(self, name: str, data: bytes) -> None:
        """Give these bytes as that file."""
        write_new(self.output(name), data, private=True)
