"""The server's end of a robot's connection. It checks consent again, and trusts no upload."""

import re
from contextlib import suppress
from dataclasses import replace
from datetime import date, timedelta

from pydantic.alias_generators import to_snake
from sqlalchemy import Connection

from covey.compliance.consent import decisions
from covey.compliance.consent.uses import Uses
from covey.compliance.requests import scope
from covey.core.data.clip import Clip
from covey.core.errors import InputError, RefusedError, StorageError
from covey.core.protocol.consent import JOB_PURPOSES, Purpose, require
from covey.core.protocol.gateway import (
    Call,
    ChargeCount,
    CheckIn,
    ClipChunk,
    DownloadRequest,
    ErasureOrder,
    ErasureReceipt,
    FileChunk,
    Nothing,
    Orders,
    ReplyT,
    RequestT,
    TlsCertificate,
    UploadState,
)
from covey.core.protocol.grants import Withdrawal
from covey.core.protocol.health import HealthReport, Incident
from covey.server import membership, rollout, runs
from covey.server.clips import inventory
from covey.server.clips.uploads import Uploads
from covey.server.erasures import orders as erasure_orders
from covey.server.fleet import Fleet
from covey.server.releases import assignments
from covey.server.robots import folders, presence, roster, versions, wipes
from covey.server.service import robot_consent
from covey.server.signing import catalogue, repository
from covey.server.staging import reports


class FleetGateway:
    """Answers the calls of one robot, whose name the transport has already proved.

    A robot with protocol 1 cannot say which erasures it has carried out. So it gets them all again
    on each connection, and `erased` holds those that it has acknowledged on this one.
    """

    def __init__(self, fleet: Fleet, robot: str, erased: set[str] | None = None) -> None:
        self._fleet, self._robot, self._erased = fleet, robot, erased

    def call(self, call: Call[RequestT, ReplyT], request: RequestT) -> ReplyT:
        """Answer with the method that has the call's name: `check_in` for CheckIn."""
        reply: ReplyT | None = getattr(self, to_snake(call.name))(request)
        return call.reply() if reply is None else reply

    def renew(self, request: Nothing) -> TlsCertificate:
        return TlsCertificate(certificate=membership.renew(self._fleet, self._robot))

    def check_in(self, state: CheckIn) -> Orders:
        self._fleet.vault.require_owner()  # a replaced server's consent and holds are out of date
        with self._fleet.reading() as connection:
            stored = roster.find(connection, self._robot)
            if stored.dismissal:
                return self._last_orders(connection, stored, state)
        folder, start_heard = folders.record_report(self._fleet, self._robot, state.folder)
        if stored.protocol != state.protocol:  # before the orders, for it may change the release
            with suppress(StorageError):
                assignments.record_protocol(self._fleet, self._robot, state.protocol)
            with self._fleet.reading() as connection:
                stored = roster.find(connection, self._robot)
        with self._fleet.reading() as connection:
            robot = replace(stored, protocol=state.protocol)
            consent = robot_consent.for_orders(connection, self._fleet.clock.now(), robot)
            granted = consent.allowed
            may_train = bool(JOB_PURPOSES & granted) and not robot.isolated
            may_train = may_train and not versions.is_outdated(robot) and not folder.copied
            done = state.folder.erasures if state.folder else ()
            erasures = erasure_orders.awaited(connection, self._robot, done)
            erasures += self._repeated(connection, state)
            orders = Orders(
                time=self._fleet.clock.now(),
                check_in_s=self._fleet.settings.check_in_s,
                consent=granted,
                consent_since=robot.subjects_since,
                erasures=erasures,
                restraints=scope.restraints(connection, self._robot),
                hardware=robot.hardware,
                release=None if robot.isolated else robot.version,
                directions=repository.serial_of(connection, self._robot),
                train=may_train and runs.wants(connection, robot, granted),
                isolated=_is_told_of_isolation(connection, robot),
                grants=consent.grants,
                restricted=consent.restricted,
                withdrawal_heard=consent.withdrawal_heard,
                gaps=consent.gaps,
                start_heard=start_heard,
                charges=folder.charges,
                copied=folder.copied,
            )
        reported = state if Purpose.MONITORING in granted else CheckIn()
        with suppress(StorageError):  # orders reach the robot even when the disk is full
            reported = reported.model_copy(update={"ready": state.ready and may_train})
            presence.record(self._fleet, self._robot, reported)
        return orders

    def _last_orders(
        self, connection: Connection, robot: roster.Enrolled, state: CheckIn
    ) -> Orders:
        """A dismissed robot is told to erase what no hold keeps, and nothing about anyone."""
        restraints = scope.restraints(connection, robot.name)
        repeated = self._repeated(connection, state, dismissed=True)
        return Orders(
            time=self._fleet.clock.now(),
            check_in_s=self._fleet.settings.check_in_s,
            erasures=wipes.awaited(connection, robot.name) + repeated,
            restraints=tuple(restraint for restraint in restraints if restraint.hold),
            hardware=robot.hardware,
            isolated=True,
            dismissal=robot.dismissal,
        )

    def download(self, request: DownloadRequest) -> FileChunk:
        path, offset = request.path, request.offset
        with self._fleet.reading() as connection:
            is_isolated = roster.find(connection, self._robot).state == "isolated"
            if not (is_isolated and path.startswith("metadata/")):  # which tells of revocations
                self._require(connection)
            if since := re.fullmatch(r"ledger/([0-9]{1,18})", path):
                data = self._fleet.ledger(connection).growth(int(since[1])).to_json()[offset:]
                return FileChunk(data=data)
            chunk = repository.download(self._fleet, connection, self._robot, path, offset)
        return FileChunk(data=chunk)

    def upload_clip(self, chunk: ClipChunk) -> UploadState:
        fleet, uploads = self._fleet, Uploads(self._fleet.path, self._robot)
        with fleet.transaction() as ledger:  # so that no chunk slips in behind an erasure
            self._require(ledger.connection, Purpose.CLIPS)
            is_held = inventory.is_stored(ledger.connection, self._robot, chunk.sha256)
            data = None if is_held else uploads.add(chunk)
        if isinstance(data, int):
            return UploadState(held=data)
        if data is not None:
            try:
                self._keep_clip(data)
            except InputError as error:
                if not isinstance(error, StorageError):  # or the robot need not send it all again
                    uploads.forget(chunk.sha256)
                raise
        uploads.forget(chunk.sha256)
        return UploadState(held=chunk.size)

    def _keep_clip(self, data: bytes) -> None:
        """Consent is checked after the store has answered, since it may have ended meanwhile."""
        fleet, robot = self._fleet, self._robot
        header = Clip.checked(data, fleet.contract).header
        with inventory.staged(fleet, robot, data) as new, fleet.transaction() as ledger:
            self._require(ledger.connection, Purpose.CLIPS)
            for purpose in header.purposes:
                self._require_on(ledger.connection, purpose, header.day, header.covers)
            inventory.store(fleet, ledger, robot, new, header)

    def count_charges(self, charges: ChargeCount) -> ChargeCount:
        with self._fleet.reading() as connection:
            self._require(connection)
        return folders.count_charges(self._fleet, self._robot, charges)

    def report_health(self, report: HealthReport) -> None:
        with self._fleet.transaction() as ledger:
            self._require(ledger.connection, Purpose.MONITORING)
            self._require_on(ledger.connection, Purpose.MONITORING, report.day)
            reports.store(ledger.connection, self._robot, report)

    def report_incident(self, incident: Incident) -> None:
        with self._fleet.transaction() as ledger:
            self._require(ledger.connection, Purpose.MONITORING)
            self._require_on(ledger.connection, Purpose.MONITORING, incident.day)
            rollout.take_incident(self._fleet, ledger, self._robot, incident)

    def withdraw_consent(self, withdrawal: Withdrawal) -> None:
        with self._fleet.reading() as connection:
            dismissal = roster.find(connection, self._robot).dismissal
            wipe = wipes.latest(connection, self._robot)
        was_in_service = wipe and withdrawal.time and withdrawal.time <= wipe.ordered
        if dismissal == "revoked" or (dismissal and not was_in_service):
            raise RefusedError(f"the fleet has {dismissal} this robot")
        robot_consent.record_withdrawal(self._fleet, self._robot, withdrawal)

    def acknowledge_erasure(self, receipt: ErasureReceipt) -> None:
        with self._fleet.transaction() as ledger:
            erasure_orders.acknowledge(self._fleet, ledger, self._robot, receipt)
        if self._erased is not None:
            self._erased.add(ErasureOrder.mark(receipt.erasure, held=receipt.held))

    def require_job_consent(self) -> None:
        """Let a robot reach Flower. Each run asks only those that consent to its own purpose."""
        with self._fleet.reading() as connection:
            self._require(connection)
            folders.require_not_copied(folders.find(connection, self._robot))
            people = roster.find(connection, self._robot).subjects
            granted = decisions.granted_by(connection, self._fleet.clock.now(), *people)
        if Purpose.STATISTICS not in granted:
            require(Purpose.TRAIN, granted)

    def _repeated(
        self, connection: Connection, state: CheckIn, *, dismissed: bool = False
    ) -> tuple[ErasureOrder, ...]:
        """The finished erasures that the caller's directory lacks, or may lack."""
        if state.folder is None and (state.protocol != 1 or self._erased is None):
            return ()
        done = state.folder.erasures if state.folder else self._erased or ()
        if dismissed:
            return folders.missing_wipe(connection, self._robot, done)
        lacking = folders.missing_erasures(connection, self._robot, done, self._fleet.clock.now())
        return lacking if state.folder else tuple(order.up_to_its_end() for order in lacking)

    def _require(self, connection: Connection, purpose: Purpose | None = None) -> None:
        self._fleet.vault.require_owner()
        robot = roster.find(connection, self._robot)
        if robot.isolated:
            raise RefusedError(f"the fleet has {robot.state} this robot")
        if purpose:
            folders.require_not_copied(folders.find(connection, self._robot))
            granted = decisions.granted_by(connection, self._fleet.clock.now(), *robot.subjects)
            require(purpose, granted)

    def _require_on(
        self, connection: Connection, purpose: Purpose, day: date, covers: date | None = None
    ) -> None:
        if day > self._fleet.clock.now().date() + timedelta(days=1):
            raise InputError(f"it is dated {day}, which is still to come: the clock was wrong")
        now = self._fleet.clock.now()
        if not Uses(connection, now).may_use(self._robot, day, purpose, covers):
            raise InputError(f"a subject of the robot on {day} has not consented to '{purpose}'")


def _is_told_of_isolation(connection: Connection, robot: roster.Enrolled) -> bool:
    """A robot with protocol 1 that is told fetches no metadata, and would miss revocations.

    The gateway refuses its other calls whatever it believes.
    """
    return robot.isolated and not (robot.protocol == 1 and catalogue.revoked(connection))
