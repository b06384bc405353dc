"""Where the engineer's commands go: a fleet directory, or a server's API."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from covey.core.errors import InputError

if TYPE_CHECKING:
    from covey.server.api.call import A, Call, Listing, Q
    from covey.server.console.routing import Page

Server = Annotated[
    str | None,
    typer.Option(
        "--server",
        envvar="COVEY_SERVER",
        metavar="URL",
        help="Use this console, with COVEY_TOKEN, and COVEY_CA for a private authority.",
    ),
]
L = TypeVar("L", bound="Listing")
P = TypeVar("P", bound="Page")  # type: ignore[type-arg]


class ApiClient:
    def __init__(self, context: typer.Context, fleet: Path, server: str | None) -> None:
        from covey.server.api.remote import RemoteApi
        from covey.server.fleet import Fleet

        self._place: Fleet | RemoteApi
        if server and _prefers_server(context):
            authority = Path(path) if (path := os.environ.get("COVEY_CA")) else None
            self._place = RemoteApi(server, os.environ.get("COVEY_TOKEN", ""), authority)
        else:
            self._place = Fleet(fleet)
        self.fleet = self._place if isinstance(self._place, Fleet) else None

    def __call__(self, call: "Call[Q, A]", /, **fields: object) -> "A":
        """A field that is None is not given."""
        from covey.core.system.files import check
        from covey.server.fleet import Fleet

        given = {name: value for name, value in fields.items() if value is not None}
        asked, place = check(call.takes, given, "the options"), self._place
        return call(place, asked) if isinstance(place, Fleet) else place(call, asked)

    def every(self, call: "Call[L, P]", most: int | None = None, /, **fields: object) -> "P":
        """A list's pages as one, up to the `most` first items."""
        from covey.server.api.call import LARGEST_PAGE

        size = min(most or LARGEST_PAGE, LARGEST_PAGE)
        items = (page := self(call, size=size, **fields)).items
        while page.items and len(items) < min(most or page.total, page.total):
            items += (page := self(call, size=size, page=page.page + 1, **fields)).items
        return page.model_copy(update={"items": items[:most]})


def _prefers_server(context: typer.Context) -> bool:
    """An option beats a variable. A tie is refused, lest a command reach the wrong fleet."""
    ranks = {"COMMANDLINE": 2, "ENVIRONMENT": 1}
    sources = map(context.get_parameter_source, ("fleet", "server"))
    here, there = (ranks.get(source.name, 0) if source else 0 for source in sources)
    if here == there:
        raise InputError(
            "both a fleet directory and a server are given; choose --fleet or --server"
        )
    return there > here
