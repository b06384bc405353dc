"""Answer a request for access or portability: a ZIP file of JSON, with an MCAP file for each clip.

Public episodes are given as Parquet. A day or an episode that the subject shared with another is
left out, and so are teleoperators' words and the names of staff. Of a teleoperator or a visitor it
says what may be held, and gives no one's clips.
"""

import io
import json
import zipfile
from collections import Counter
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
from mcap.writer import Writer
from sqlalchemy import Connection, select

from covey.compliance.consent import decisions
from covey.compliance.consent.uses import subjects_on
from covey.compliance.ledger.log import size
from covey.compliance.requests import disclosures, records, scope, spellings, subject_requests
from covey.compliance.requests.scope import RequestScope
from covey.compliance.requests.subject_requests import RecordingSpan, Request
from covey.core.data.clip import Clip
from covey.core.errors import InputError, RefusedError
from covey.core.system.files import make_folder, move, refuse_existing, sync_file
from covey.core.system.progress import Progress, silent
from covey.core.system.temporary import temporary_folder
from covey.core.values import Array, Value
from covey.server.clips import encrypted_objects, inventory, recipients
from covey.server.clips.encrypted_objects import ClipId
from covey.server.fleet import Fleet
from covey.server.public import catalogue as public
from covey.server.public.catalogue import EpisodeEntry
from covey.server.rights import affected_models
from covey.server.storage import erasure_rules
from covey.server.storage.tables.clips import clips as clips_table
from covey.server.storage.tables.robots import check_ins

_VALUES = json.dumps(
    {
        "type": "object",
        "properties": {"values": {"type": "array", "items": {"type": ["number", "null"]}}},
    }
).encode()
_ABOUT = {
    "source": "The robots listed here, and any demonstrations that the controller added. What the "
    "robots recorded and did not send is on them alone.",
    "automated_decisions": "Covey makes none about people.",
    "rights": "You may ask for correction, erasure or restriction, withdraw consent, "
    "object, and complain to a supervisory authority.",
}


class Exported(Value):
    request: str
    path: Path
    clips: int
    withheld: dict[str, int]  # clips, by reason
    public_episodes: int


class _OwnDays:
    """Which days are the subject's alone."""

    def __init__(
        self, connection: Connection, subject: str, spans: Sequence[RecordingSpan]
    ) -> None:
        self._connection, self._subject, self.days = connection, subject, RequestScope(spans)
        self._others = RequestScope(
            span
            for request in subject_requests.listed(connection, active=True)
            if request.restricts and request.subject != subject
            for span in request.spans
            if span.passing
        )

    def objection(self, robot: str, day: date, covers: date | None = None) -> str | None:
        tied = subjects_on(self._connection, robot, day)
        if self._subject not in tied:
            return "they are another household's"
        if len(tied) > 1:
            return "another subject had the robot on that day too"
        if self._others.touches(robot, covers or day):
            return "someone else's request covers that day"
        return None

    def has(self, robot: str, day: date) -> bool:
        return self.days.touches(robot, day) and not self.objection(robot, day)


def export(fleet: Fleet, name: str, path: Path, progress: Progress = silent) -> Exported:
    """It completes the request. The file is not encrypted, and is yours to send and to delete."""
    refuse_existing(path)
    with fleet.reading() as connection:
        request = _answerable(subject_requests.find(connection, name))
        spans = scope.present(connection, request)
        own = _OwnDays(connection, request.subject, spans)
        query = select(clips_table).order_by("robot", "day", "sha256")
        rows = connection.execute(query.where(clips_table.c.robot.in_(own.days.periods))).all()
        rows = [row for row in rows if own.days.touches(row.robot, row.day)]
        objections = [own.objection(row.robot, row.day, row.covers) for row in rows]
        withheld = Counter(filter(None, objections))
        rows = [row for row, objection in zip(rows, objections, strict=True) if not objection]
        fields = _fields(fleet, connection, request, spans, own)
        named_in = [] if request.site else public.of_subject(connection, request.subject)
    episodes = [episode for episode in named_in if len(episode.subjects) == 1]
    listed: list[dict[str, Any]] = []
    fields |= {"clips": listed, "clips_withheld": withheld}
    make_folder(path.parent)
    with (
        temporary_folder(path.parent, linked_from=fleet.vault.path) as folder,
        (staged := folder / "export").open("wb") as file,
    ):
        staged.chmod(0o600)
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for done, row in enumerate(rows, start=1):
                clip = inventory.read(fleet, row.robot, row.sha256)
                lines = tuple(line for line in clip.header.lines if line.source != "teleoperation")
                header = clip.header.model_copy(update={"lines": lines}).model_dump(mode="json")
                member = f"clips/{row.robot}/{row.day}-{row.sha256[:12]}.mcap"
                archive.writestr(member, _mcap(clip, header, fleet.contract.control_hz))
                listed.append({"file": member, "robot": row.robot, **header})
                progress("Exporting clips", done, len(rows))
            fields["public_episodes"] = [
                _add_public(fleet, archive, episode) for episode in episodes
            ]
            fields["public_episodes_shared_with_others"] = len(named_in) - len(episodes)
            archive.writestr("subject.json", json.dumps(fields, indent=2, default=_plain))
        sync_file(file)
        sent = [ClipId(row.robot, row.sha256) for row in rows]
        _record(fleet, name, sent, episodes, staged, path)
    return Exported(
        request=name, path=path, clips=len(rows), withheld=withheld, public_episodes=len(episodes)
    )


def _add_public(fleet: Fleet, archive: zipfile.ZipFile, episode: EpisodeEntry) -> dict[str, Any]:
    member = f"public/{episode.dataset}/episode-{episode.number}.parquet"
    archive.writestr(member, encrypted_objects.read(fleet, episode.holding))
    return {"file": member, **episode.model_dump(include={"dataset", "steps", "test", "added"})}


def _record(
    fleet: Fleet,
    name: str,
    sent: Sequence[ClipId],
    episodes: Sequence[EpisodeEntry],
    staged: Path,
    path: Path,
) -> None:
    with fleet.transaction() as ledger:
        request = _answerable(subject_requests.find(ledger.connection, name))
        first = size(ledger.connection)
        for clip in sent:
            if not inventory.is_stored(ledger.connection, *clip):
                raise RefusedError("a clip was erased during the export; try again")
            facts = {"robot": clip.robot, "clip": clip.sha256, "recipient": "the subject"}
            ledger.append(recipients.EXPORTED, request.subject, **facts)
        recipients.record_export(ledger, first)
        if not all(
            encrypted_objects.is_held(ledger.connection, episode.holding) for episode in episodes
        ):
            raise RefusedError("a public episode was erased during the export; try again")
        if episodes:
            count = len(episodes)
            ledger.append(
                "public.exported", request.subject, episodes=count, recipient="the subject"
            )
        ledger.append(f"{request.kind}.answered", request=name)
        records.save(ledger, request.but(completed=request.completed or fleet.clock.now()))
        refuse_existing(path)
        move(staged, path)


def _answerable(request: Request) -> Request:
    if request.kind not in ("access", "portability"):
        raise InputError(f"request {request.id} is for {request.kind}, not for a copy of the data")
    if request.status in ("unverified", "refused"):
        raise RefusedError(f"request {request.id} is {request.status}; no data may be given out")
    return request


def _fields(
    fleet: Fleet,
    connection: Connection,
    request: Request,
    spans: Sequence[RecordingSpan],
    own: _OwnDays,
) -> dict[str, Any]:
    subject, visitor = request.subject, request.site is not None
    fields: dict[str, Any] = {
        "format": 2,
        "request": request.model_dump(include={"id", "kind", "law", "received"}),
        "subject": subject,
        "made": fleet.clock.now(),
        "robots": spans,
        "consent": [] if visitor else decisions.history(connection, subject).records,
        "tables": {} if visitor else _rows(connection, subject, own),
    }
    if request.kind == "portability":
        return fields
    filed = () if visitor else (*spellings.former(connection, subject), subject)
    about = [entry for name in filed for entry in fleet.ledger(connection).about(name)]
    requests = subject_requests.listed(connection, subject=subject)
    return {
        **fields,
        **_ABOUT,
        "controller": fleet.settings.controller,
        "retention": fleet.settings.retention,
        "recipients": disclosures.recipients(connection, spans),
        "models": affected_models.of_request(connection, request, fleet.clock.now()),
        "requests": [
            other.model_dump(include={"id", "kind", "received", "due"}) for other in requests
        ],
        "ledger": [{"kind": kind, **_without_staff(facts)} for _, kind, facts in about],
    }


def _rows(connection: Connection, subject: str, own: _OwnDays) -> dict[str, list[dict[str, Any]]]:
    tables = {}
    for table in erasure_rules.tables("subject"):
        rows = connection.execute(select(table).filter_by(subject=subject))
        tables[table.name] = [_without_staff(row._asdict()) for row in rows]
    for table in erasure_rules.tables("day"):
        every = connection.execute(select(table).where(table.c.robot.in_(own.days.periods))).all()
        tables[table.name] = [_flat(row._asdict()) for row in every if own.has(row.robot, row.day)]
    latest = connection.execute(select(check_ins).where(check_ins.c.robot.in_(own.days.periods)))
    tables["hours_ready_utc"] = [
        {"robot": row.robot, "day": day, "hours": [hour for hour in range(24) if bits >> hour & 1]}
        for row in latest.all()
        for day, bits in row.ready_hours.items()
        if own.has(row.robot, date.fromisoformat(day))
    ]
    return tables


def _without_staff(facts: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in facts.items() if name != "by"}


def _plain(value: object) -> object:
    if isinstance(value, Value):
        return value.model_dump(mode="json")
    return value.isoformat() if isinstance(value, date) else str(value)


def _mcap(clip: Clip, header: dict[str, Any], control_hz: float) -> bytes:
    """Times are from the clip's start."""
    writer = Writer(sink := io.BytesIO())
    writer.start()
    writer.add_metadata("covey.clip", {"header": json.dumps(header)})
    schema = writer.register_schema("covey.Values", "jsonschema", _VALUES)

    def add(topic: str, time_s: Array, values: Array) -> None:
        channel = writer.register_channel(topic, "json", schema)
        for at_s, row in zip(time_s, np.where(np.isfinite(values), values, None), strict=True):  # type: ignore[call-overload]
            ns = round(at_s * 1e9)
            writer.add_message(channel, ns, json.dumps({"values": row.tolist()}).encode(), ns)

    for name, values in clip.channels.items():
        add(f"/control/{name}", np.arange(len(values)) / control_hz, values)
    for name, signal in clip.telemetry.items():
        add(f"/telemetry/{name}", signal.time_s, signal.values)
    if clip.terrain is not None:
        add("/terrain/rows", np.full(len(clip.terrain), clip.header.event_s), clip.terrain)
    for camera, video in clip.videos.items():
        writer.add_attachment(0, 0, f"camera_{camera}.mp4", "video/mp4", video)
    writer.finish()  # type: ignore[no-untyped-call]
    return sink.getvalue()


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    """A report's figures share one sealed column."""
    figures = row.pop("figures", None)
    return row | (figures or {})
