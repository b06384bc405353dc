"""Invite the robots of a spreadsheet, all or none."""

import csv
import io
from collections.abc import Collection
from datetime import datetime

from covey.compliance.requests import spellings
from covey.core.errors import InputError, prefixed
from covey.core.protocol import tls
from covey.core.protocol.token import Token
from covey.core.system.files import InputFile
from covey.core.text import sheets
from covey.core.text.names import folded
from covey.core.values import Value
from covey.server import membership
from covey.server.consent_import import FaultsError
from covey.server.fleet import Fleet
from covey.server.robots import invitation_sheet, invitations, lifecycle, roster
from covey.server.robots.invitation_sheet import InvitationRows
from covey.server.robots.roster import Placement
from covey.server.subjects import make_keys

MAX_ROBOTS = 500  # in one sheet, since they share a transaction that withdrawals wait for


class InvitedRobot(Placement):
    robot: str
    token: str | None  # none in a dry run
    expires: datetime


class Invitations(Value):
    robots: tuple[InvitedRobot, ...]
    warnings: tuple[str, ...]

    def tokens_csv(self) -> str:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(("robot", "token", "expires"))
        writer.writerows((row.robot, row.token, row.expires.isoformat()) for row in self.robots)
        return text.getvalue()


def invite(
    fleet: Fleet,
    path: InputFile,
    *,
    hours: float = 24.0,
    ignore: Collection[str] = (),
    sheet: str | None = None,
    encoding: str | None = None,
    dry_run: bool = False,
) -> Invitations:
    """Invite each robot of a CSV or xlsx file. Its token replaces any earlier one.

    `ignore` names columns to leave out. Raises `FaultsError` with every row that is wrong.
    """
    table = sheets.read(
        path, invitation_sheet.is_header, invitation_sheet.HEADER, sheet=sheet, encoding=encoding
    )
    with prefixed(path):
        reading = invitation_sheet.read(table, ignore)
    if not (reading.entries or reading.faults):
        raise InputError(f"{path}: it names no robot; add a row for each under the header")
    if len(reading.entries) > MAX_ROBOTS:
        raise InputError(f"{path}: more than {MAX_ROBOTS:,} robots; split it")
    invitations.new_token(fleet, "any", hours)  # so that bad hours are not blamed on every row
    planned = _plan(fleet, reading, hours)
    if reading.faults:
        raise FaultsError(path, reading.faults)
    if not dry_run:
        make_keys(fleet, (name for _, placement in planned for name in placement.subjects))
        with fleet.transaction() as ledger:
            for token, placement in planned:
                state = membership.state_of(ledger.connection, fleet.clock.now(), token.robot)
                lifecycle.after(token.robot, state, "invite")  # it may have enrolled meanwhile
                invitations.keep(ledger, token, placement)
    robots = tuple(
        InvitedRobot(
            **dict(placement),
            robot=token.robot,
            token=None if dry_run else token.text(),
            expires=tls.expiry(token.certificate),
        )
        for token, placement in planned
    )
    return Invitations(robots=robots, warnings=tuple(reading.warnings))


def _plan(fleet: Fleet, reading: InvitationRows, hours: float) -> list[tuple[Token, Placement]]:
    """Adds to the reading's faults. Of a new name, the first spelling stands."""
    planned = []
    sites, subjects = dict[str, str](), dict[str, str]()  # by the folded name
    models = {folded(model): model for model in fleet.settings.hardware}
    for entry in reading.entries:
        try:
            site = entry.site and sites.setdefault(folded(entry.site), entry.site)
            if (hardware := entry.hardware) and hardware not in fleet.settings.hardware:
                hardware = models.get(folded(hardware), hardware)
            placement = membership.placement_of(fleet, None, site, hardware, entry.subjects)
            with fleet.reading() as connection:
                robot = roster.spelling(connection, entry.robot)
                state = membership.state_of(connection, fleet.clock.now(), robot)
                placement = roster.spelt(connection, placement)
                names = tuple(
                    name
                    if spellings.alike(connection, name)
                    else subjects.setdefault(folded(name), name)
                    for name in placement.subjects
                )
            if state in ("enrolled", "isolated"):
                raise InputError(f"{robot} is already enrolled; remove its row")
            lifecycle.after(robot, state, "invite")
            placement = placement.model_copy(update={"subjects": names})
            planned.append((invitations.new_token(fleet, robot, hours), placement))
        except InputError as error:
            reading.faults.append((entry.line, error.cause))
    return planned
