"""Versioned datasets. Each clip gives one Parquet part, which is named by its hash.

Versions share their parts. Erasing a clip takes its part from all of them, and leaves the rest.
"""

import re
from collections.abc import Iterator
from datetime import date, datetime
from pathlib import Path
from typing import Literal

from sqlalchemy import Connection, func, select

from covey.core.episode import pack, unpack
from covey.core.errors import InputError, RefusedError, see
from covey.core.system.files import check, staged
from covey.core.system.progress import Progress, silent
from covey.core.values import Array, Name, Value, sha256
from covey.server.clips import data_engine, encrypted_objects, inventory
from covey.server.clips.curation import catalogue, exports
from covey.server.clips.curation.catalogue import ANY, ClipFilter, RankedClip
from covey.server.clips.curation.exports import Format, PartHeader
from covey.server.clips.encrypted_objects import ClipId
from covey.server.clips.findings import tags
from covey.server.fleet import Fleet
from covey.server.robots import roster
from covey.server.storage.tables.datasets import datasets, parts
from covey.simulation.backends import parallel


class Version(Value):
    name: str
    version: int
    created: datetime
    digest: str  # of its parts' hashes, as it was built
    parts: int  # that it still has
    lost: int  # to erasure or retention
    steps: int

    def __str__(self) -> str:
        return f"{self.name}@{self.version}"


class Part(Value):
    robot: str
    clip: str
    day: date
    sha256: str
    steps: int


class Contents(Value):
    dataset: Version
    withheld: int  # parts that are held, and may not be used now
    parts: tuple[Part, ...]  # a page of the others


class DatasetManifest(Contents):
    """Written into each export. `parts` are its episodes, in order."""

    format: Literal[1] = 1


class _Named(Value):
    name: Name


def build(
    fleet: Fleet,
    name: str,
    wanted: ClipFilter = ANY,
    top: int | None = None,
    progress: Progress = silent,
    map_: parallel.ParallelMap = parallel.here,
) -> Version:
    """From the `top` trainable clips. If the newest version has just these, it is kept."""
    check(_Named, {"name": name}, "the dataset")
    data_engine.fit_new_clips(fleet, progress, map_)
    usable = data_engine.usable_clips(fleet, wanted.select)
    chosen = catalogue.trainable(fleet, usable, wanted)[:top]
    if not chosen:
        raise RefusedError("no trainable clip matches, so there is no dataset", see("clips list"))
    rows = []
    for done, entry in enumerate(chosen, start=1):
        rows.append(_keep_part(fleet, entry))
        progress("Building the dataset", done, len(chosen))
    digest = sha256("\n".join(sorted(str(row["holding"]) for row in rows)).encode())
    with fleet.transaction() as ledger:
        data_engine.require_usable(fleet, ledger, [clip.id for clip in chosen])
        connection = ledger.connection
        last = next(reversed(_versions(connection, name).values()), None)
        if not (last and last.digest == digest and not last.lost):
            facts = {"name": name, "version": last.version + 1 if last else 1, "digest": digest}
            added = datasets.insert().values(facts | {"created": ledger.clock.now()})
            number = connection.scalar(added.values(built_with=len(rows)).returning(datasets.c.id))
            connection.execute(parts.insert(), [row | {"dataset": number} for row in rows])
            ledger.append("dataset.built", None, **facts, parts=len(rows))
            for clip in chosen:
                used = {"clip": clip.sha256, "dataset": f"{name}@{facts['version']}"}
                roster.note(ledger, "clip.used", clip.robot, clip.day, **used)
        built = _find(connection, name)[1]
    inventory.move_to_cold(fleet, [clip.id for clip in chosen])
    return built


def listed(fleet: Fleet) -> list[Version]:
    with fleet.reading() as connection:
        return list(_versions(connection).values())


def show(fleet: Fleet, name: str, offset: int = 0, limit: int | None = 50) -> Contents:
    """`name` is NAME for the newest version, or NAME@VERSION."""
    usable = {clip.id for clip in data_engine.usable_clips(fleet)}
    with fleet.reading() as connection:
        number, version = _find(connection, name)
        query = select(parts).filter_by(dataset=number).order_by("day", "robot", "sha256")
        rows = connection.execute(query).all()
    members = [
        Part(
            robot=row.robot,
            clip=row.sha256,
            day=row.day,
            sha256=row.holding.rpartition("/")[2],
            steps=row.steps,
        )
        for row in rows
        if (row.robot, row.sha256) in usable
    ]
    return Contents(
        dataset=version, withheld=len(rows) - len(members), parts=members[offset:][:limit]
    )


def export(
    fleet: Fleet,
    name: str,
    out: Path,
    kind: Format,
    *,
    recipient: str,
    by: str,
    progress: Progress = silent,
) -> DatasetManifest:
    """Nothing appears at `out` before the ledger has the export."""
    manifest = DatasetManifest(**dict(show(fleet, name, limit=None)))
    if not manifest.parts:
        raise RefusedError(f"{manifest.dataset} has no part left that may be used")

    def read() -> Iterator[tuple[bytes, PartHeader, dict[str, Array]]]:
        for done, part in enumerate(manifest.parts, start=1):
            stored = f"datasets/{part.sha256}"
            data = encrypted_objects.read(fleet, stored)
            yield data, *unpack(PartHeader, data, stored)
            progress("Exporting", done, len(manifest.parts))

    with staged(out) as place:
        with fleet.transaction() as ledger:
            exported = [ClipId(part.robot, part.clip) for part in manifest.parts]
            catalogue.record_export(fleet, ledger, exported, recipient, by)
            ledger.append("dataset.exported", dataset=str(manifest.dataset), parts=len(exported))
        exports.WRITERS[kind](place, fleet.contract, read(), manifest.to_json())
        place.chmod(0o700 if place.is_dir() else 0o600)
        with fleet.transaction() as ledger:  # a long export may outlast a consent
            data_engine.require_usable(fleet, ledger, exported)
    return manifest


def _keep_part(fleet: Fleet, entry: RankedClip) -> dict[str, object]:
    clip = inventory.read(fleet, *entry.id)
    header = PartHeader(
        robot=entry.robot,
        clip=entry.sha256,
        day=entry.day,
        kind=entry.kind,
        event_row=clip.header.event_row,
        tags=tuple(tags(clip)),
        policy_sha256=clip.header.policy_sha256,
    )
    data = pack(header, dict(sorted(clip.channels.items())))
    name = f"datasets/{sha256(data)}"
    with fleet.reading() as connection:
        is_held = encrypted_objects.is_held(connection, name)
    if not is_held:
        with encrypted_objects.staged(fleet, name, data) as new, fleet.transaction() as ledger:
            if not encrypted_objects.is_held(ledger.connection, name):
                encrypted_objects.keep(fleet, ledger.connection, new, [entry.id])
    steps = len(next(iter(clip.channels.values())))
    return entry.id._asdict() | {"day": entry.day, "holding": name, "steps": steps}


def _versions(connection: Connection, name: str | None = None) -> dict[int, Version]:
    count = func.count(parts.c.holding)
    lost = (datasets.c.built_with - count).label("lost")
    steps = func.coalesce(func.sum(parts.c.steps), 0).label("steps")
    query = select(datasets, count.label("parts"), lost, steps).outerjoin(parts)
    query = query if name is None else query.where(datasets.c.name == name)
    query = query.group_by(datasets.c.id).order_by(datasets.c.name, datasets.c.version)
    rows = connection.execute(query)
    return {row.id: Version.model_validate(row, from_attributes=True) for row in rows}


def _find(connection: Connection, text: str) -> tuple[int, Version]:
    if named := re.fullmatch(r"([\w.-]+)(?:@([0-9]{1,9}))?", text):
        for number, dataset in reversed(_versions(connection, named[1]).items()):
            if dataset.version == int(named[2] or dataset.version):
                return number, dataset
    raise InputError(f"there is no dataset {text!r}", see("dataset list"))
