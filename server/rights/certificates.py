"""An erasure's certificate: what went, what stays and why, and what erasure cannot undo."""

from datetime import date, timedelta
from typing import Literal

from pydantic import AwareDatetime
from sqlalchemy import Connection, func, select

from covey.compliance.requests import disclosures, records, scope, subject_requests
from covey.compliance.requests.disclosures import Recipient
from covey.compliance.requests.holds import in_words
from covey.compliance.requests.subject_requests import Request, RobotProgress, Scan
from covey.compliance.tables import erasure as tables
from covey.core.errors import InputError, RefusedError
from covey.core.values import Value
from covey.server.fleet import Fleet
from covey.server.rights import affected_models
from covey.server.rights.affected_models import AffectedModels
from covey.server.storage import erasure_rules

_INTERIM = timedelta(days=2)  # before the due date
_LIMITS = (
    "Erasure is not unlearning. A release listed here keeps what it learned from the data.",
    "A robot's erasure rests on its signed word. Copies that recipients hold are theirs to erase.",
    "Covey's backups still hold the erased rows and objects, under keys that have been destroyed. "
    "Copies of the disks or of the vault, made by other means, are beyond this certificate.",
)
_POSTGRESQL = (
    "PostgreSQL's old pages, write-ahead log, replicas and own backups may hold erased rows until "
    "they expire. Their remarks, ledger bodies and health figures are under keys that have been "
    "destroyed. Robots' names, days, times, kinds of incident and clips' hashes are not encrypted."
)


class HeldData(Value):
    hold: str
    ground: str
    owner: str
    review: date


class RetainedData(Value):
    table: str
    rows: int
    why: str


class ErasureCertificate(Value):
    format: Literal[1, 2] = 2
    fleet: str
    request: str
    subject: str
    law: str
    received: date
    due: date
    completed: AwareDatetime | None  # none while it is interim
    scope: tuple[str, ...]
    erased: dict[str, int]
    empty: tuple[str, ...]  # the stores that had nothing of theirs
    outstanding: tuple[str, ...]
    held: dict[str, int]
    holds: tuple[HeldData, ...]
    robots: dict[str, RobotProgress]
    kept: tuple[RetainedData, ...]
    recipients: tuple[Recipient, ...]
    models: AffectedModels
    scan: Scan | None
    limits: tuple[str, ...]
    issued: AwareDatetime
    checkpoint: str  # of the ledger, just before


def issue(fleet: Fleet, name: str) -> ErasureCertificate:
    """Certify the erasure whose request has the id `name`, as it now stands.

    The certificate is interim until the erasure is complete. If nothing has changed, the last one
    is returned again. Raises `InputError` for an unknown request or one of another kind, and
    `RefusedError` for one that was refused.

        certificates.issue(fleet, request.id).erased
    """
    with fleet.transaction() as ledger:
        connection = ledger.connection
        request = subject_requests.find(connection, name)
        if request.kind != "erasure":
            raise InputError(f"request {name} is for {request.kind}; only an erasure is certified")
        if request.status == "refused":
            raise RefusedError(f"request {name} was refused, and nothing was erased")
        new = _describe(fleet, connection, request, ledger.checkpoint())
        last = latest(connection, name)
        if last and last == new.model_copy(
            update={"format": last.format, "issued": last.issued, "checkpoint": last.checkpoint}
        ):
            return last
        row = {"request": name, "document": new.model_dump_json()}
        connection.execute(tables.certificates.insert(), row | {"final": bool(new.completed)})
        ledger.append("erasure.certified", request=name, final=bool(new.completed))
        return new


def issue_due(fleet: Fleet) -> None:
    """An interim one shortly before the due date, and a final one at the end."""
    requests, issued, today = tables.requests, tables.certificates, fleet.clock.now().date()
    final = select(issued).where(issued.c.request == requests.c.id, issued.c.final).exists()
    due = []
    with fleet.reading() as connection:
        erasures = select(requests.c.record).where(requests.c.kind == "erasure", ~final)
        for request in map(Request.model_validate_json, connection.scalars(erasures).all()):
            if request.completed:
                due.append(request.id)
            elif request.is_open and today >= request.due - _INTERIM:
                last = latest(connection, request.id)
                if not last or last.issued.date() < request.due - _INTERIM:
                    due.append(request.id)
    for name in due:
        issue(fleet, name)


def latest(connection: Connection, name: str) -> ErasureCertificate | None:
    issued = tables.certificates
    query = select(issued.c.document).filter_by(request=name).order_by(issued.c.id.desc())
    document = connection.scalar(query.limit(1))
    return ErasureCertificate.model_validate_json(document) if document else None


def _describe(
    fleet: Fleet, connection: Connection, request: Request, checkpoint: str
) -> ErasureCertificate:
    spans, stores = scope.present(connection, request), request.stores
    outstanding = request.obstacles
    if not request.verified:
        outstanding = ["the identity of the person who asked has not been checked"]
    elif not (request.scan or request.completed):
        outstanding.append("the server has yet to finish its sweep and scan")
    return ErasureCertificate(
        fleet=fleet.settings.name,
        **request.model_dump(include={"subject", "law", "received", "due", "completed"}),
        request=request.id,
        scope=tuple(f"{span.robot}, {in_words(span.period)}" for span in spans),
        erased={name: store.erased for name, store in stores.items() if store.erased},
        empty=tuple(
            name
            for name, store in stores.items()
            if request.scan and name not in (*erasure_rules.UPKEEP, *request.scan.found)
            if not (store.erased or store.held or store.failure)
        ),
        outstanding=tuple(outstanding),
        held={name: store.held for name, store in stores.items() if store.held},
        holds=tuple(
            HeldData(hold=hold.id, ground=hold.ground, owner=hold.owner, review=hold.review)
            for hold in records.listed_holds(connection)
            if hold.id in request.holds
        ),
        robots=request.robots_without_clips,
        kept=tuple(_kept(connection, request)),
        recipients=tuple(disclosures.recipients(connection, spans, request)),
        models=affected_models.of_request(connection, request, request.entered),
        scan=request.scan,
        limits=(*_LIMITS, _POSTGRESQL) if fleet.settings.database else _LIMITS,
        issued=fleet.clock.now(),
        checkpoint=checkpoint,
    )


def _kept(connection: Connection, request: Request) -> list[RetainedData]:
    """The kept tables that have rows with their name, or that of a robot of theirs."""
    owned, kept = {span.robot for span in request.spans if not span.passing}, []
    for table in sorted(erasure_rules.tables("kept"), key=str):
        if "subject" in table.c and (request.site is None or table is tables.requests):
            condition = table.c.subject == request.subject
        elif "robot" in table.c and table is not tables.concerned:
            condition = table.c.robot.in_(owned)
        else:
            continue
        if rows := connection.scalar(select(func.count()).where(condition)):
            why = table.info["erasure"].removeprefix("kept: ")
            kept.append(RetainedData(table=table.name, rows=rows, why=why))
    return kept
