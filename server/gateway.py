"""The server's end of a robot's connection. It checks consent again, and trusts no upload."""

import re

from sqlalchemy import select

from covey.compliance import consent, erasure
from covey.compliance.ledger import Ledger
from covey.core.clip import Clip
from covey.core.consent import Purpose, require
from covey.core.errors import RefusedError
from covey.core.gateway import Enrolment, ErasureReceipt, HealthReport, Orders
from covey.core.identity import Certificate, Identity, certify, verify
from covey.server import clips, releases, tables
from covey.server.fleet import Fleet
from covey.server.repository import Releases
from covey.server.roster import owner_of


def enrol(fleet: Fleet, identity: Identity, subject: str) -> Enrolment:
    certificate = certify(identity, fleet.key("enrolment"))
    with fleet.transaction() as ledger:
        connection, name = ledger.connection, identity.robot
        if connection.execute(select(tables.robots).filter_by(name=name)).first():
            raise RefusedError(f"a robot named {name} is already enrolled")
        row = {"name": name, "subject": subject, "certificate": certificate.model_dump_json()}
        connection.execute(tables.robots.insert(), row)
        ledger.append("robot.enrolled", subject, robot=name)
        root = Releases(fleet).pinned_root()
        if current := releases.in_production(connection):
            releases.assign(fleet, ledger, [name], current.version)
    return Enrolment(
        certificate=certificate, fleet_key=fleet.public_key("enrolment"), release_root=root
    )


class FleetGateway:
    """For one robot, whose name the transport has already proved."""

    def __init__(self, fleet: Fleet, robot: str) -> None:
        self._fleet, self._robot = fleet, robot

    def orders(self) -> Orders:
        with self._fleet.transaction() as ledger:
            Releases(self._fleet).renew()
            return Orders(
                consent=consent.granted_by(ledger.connection, self._owner(ledger)),
                erasures=tuple(erasure.awaited_from(ledger.connection, self._robot)),
            )

    def download(self, path: str) -> bytes | None:
        allowed = (
            r"metadata/(\d{1,12}\.)?[a-z]{1,20}\.json",
            r"targets/releases/[0-9a-f]{64}\.\d{1,12}\.bundle",
            rf"targets/assignments/[0-9a-f]{{64}}\.{re.escape(self._robot)}\.json",
        )
        if not any(re.fullmatch(pattern, path) for pattern in allowed):
            return None
        file = Releases(self._fleet).folder / path
        return file.read_bytes() if file.is_file() else None

    def upload_clip(self, clip: bytes) -> None:
        with self._fleet.transaction() as ledger:
            self._require(ledger, Purpose.CLIPS)
            header = Clip.checked(clip, self._fleet.contract).header
            clips.store(self._fleet, ledger, self._robot, clip, header)

    def report_health(self, report: HealthReport) -> None:
        """A report that is sent again replaces the first."""
        with self._fleet.transaction() as ledger:
            self._require(ledger, Purpose.MONITORING)
            key = {"robot": self._robot, "day": report.day, "policy_sha256": report.policy_sha256}
            ledger.connection.execute(tables.health.delete().filter_by(**key))
            ledger.connection.execute(tables.health.insert(), report.model_dump() | key)

    def acknowledge_erasure(self, receipt: ErasureReceipt) -> None:
        with self._fleet.transaction() as ledger:
            stored = select(tables.robots.c.certificate).filter_by(name=self._robot)
            certificate = Certificate.model_validate_json(ledger.connection.scalars(stored).one())
            key = certificate.identity.signing_key
            verify(key, receipt.signature, "erasure", receipt.erasure.encode())
            erasure.acknowledge(ledger, receipt.erasure, self._robot, receipt.signature)

    def _owner(self, ledger: Ledger) -> str:
        return owner_of(ledger.connection, self._robot)

    def _require(self, ledger: Ledger, purpose: Purpose) -> None:
        require(purpose, consent.granted_by(ledger.connection, self._owner(ledger)))
