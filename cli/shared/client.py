"""Run operations for a command: on a fleet directory, or through a server's API."""

import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import click

from covey.cli.shared.output import print_line, progress_bars
from covey.core.errors import InputError
from covey.core.system.files import atomic_file, check, refuse_existing
from covey.core.system.temporary import temporary_folder
from covey.core.values import without_none
from covey.server.api import paging
from covey.server.api.caller import Caller
from covey.server.api.operation import Operation, Q, R
from covey.server.api.paging import Page, PageParams
from covey.server.fleet import Fleet

L = TypeVar("L", bound=PageParams)
P = TypeVar("P", bound=Page[Any])


class ApiClient:
    """It uses `server` if there is one, and otherwise the fleet in `folder`."""

    def __init__(self, folder: Path, server: str | None, as_json: bool) -> None:
        self.folder, self.server, self.as_json = folder, server, as_json

    @cached_property
    def fleet(self) -> Fleet | None:
        return None if self.server else Fleet(self.folder)

    @property
    def fleet_if_any(self) -> Fleet | None:
        """For a command that also works with no fleet."""
        return self.fleet if (self.folder / "fleet.toml").exists() else None

    def __call__(self, operation: Operation[Q, R], /, **fields: object) -> R:
        """Run an operation with these parameters. One that is None is not given."""
        return self.run(operation, check(operation.takes, without_none(**fields), "the options"))

    def run(
        self,
        operation: Operation[Q, R],
        request: Q,
        out: Path | None = None,
        ray: str | None = None,
    ) -> R:
        """`out` is for the file that the operation gives."""
        if self.fleet:
            with progress_bars() as progress:
                return operation(Caller(self.fleet, None, progress, ray, out), request)
        if ray is not None:
            raise InputError("--ray needs the fleet directory; leave it out, or give --fleet")
        from covey.server.api.remote import RemoteApi

        authority = Path(path) if (path := os.environ.get("COVEY_CA")) else None
        remote = RemoteApi(self.server or "", os.environ.get("COVEY_TOKEN", ""), authority)
        if out is None:
            return remote.run(operation, request)
        refuse_existing(out)
        with atomic_file(out, private=True) as file:
            return remote.run(operation, request, file)

    def write_or_print(self, operation: Operation[Q, R], request: Q, out: Path | None) -> R:
        """Write an operation's file, or print it. `--json` prints it with the `format` json."""
        if out:
            result = self.run(operation, request, out)
            if not self.as_json:
                print_line(f"Wrote {out}")
                return result
        if self.as_json:
            request = request.model_copy(update={"format": "json"})
        with temporary_folder(self.folder if self.fleet else None) as folder:
            result = self.run(operation, request, path := folder / "file")
            data = path.read_bytes()
        click.echo(f"{json.dumps(json.loads(data))}\n" if self.as_json else data, nl=False)
        return result

    def pages(
        self, operation: Operation[L, P], request: L, offset: int = 0, limit: int | None = None
    ) -> P:
        """A list's pages as one, with `limit` items from `offset` on."""
        end = offset + limit if limit else None
        size = min(end or paging.LARGEST_PAGE, paging.LARGEST_PAGE)
        page = self.run(operation, request.model_copy(update={"size": size}))
        items = page.items
        while page.items and len(items) < min(end or page.total, page.total):
            following = request.model_copy(update={"size": size, "page": page.page + 1})
            items += (page := self.run(operation, following)).items
        return page.model_copy(update={"items": items[offset:end]})
