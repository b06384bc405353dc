"""What a restore cannot tell of where people's data went, so that no certificate says "nowhere".

The journal keeps exports and notices, but for those of the first release. Of a later release it has
only the number.
"""

import json
from collections import defaultdict
from collections.abc import Collection

from sqlalchemy import Connection, select

from covey.compliance.consent import notices
from covey.compliance.consent.ledger_check import NOTICE
from covey.compliance.ledger.log import Ledger
from covey.compliance.tables.ledger import entries
from covey.server.clips import recipients
from covey.server.fleet import Fleet
from covey.server.signing import journal
from covey.server.storage.tables.releases import releases

_LOST = "fleet.records_lost"


def replay(fleet: Fleet, ledger: Ledger, later: range) -> list[str]:
    """Give the gaps in words. `later` are the entries that came after the database's last."""
    connection, positions = ledger.connection, defaultdict(set)
    is_later = entries.c.position.between(later.start, later.stop - 1)
    for position, kind in connection.execute(
        select(*entries.c["position", "kind"]).where(is_later)
    ):
        positions[kind].add(position)
    newest = max(connection.scalars(select(releases.c.version)), default=0)
    lost = {
        "exports": bool(positions[recipients.EXPORTED] - recipients.replay(ledger)),
        "releases": list(range(newest + 1, journal.counters(fleet).release + 1)),
    }
    if any(lost.values()):
        ledger.append(_LOST, **lost)
    gaps = _replay_notices(ledger, positions[NOTICE])
    if positions["subject.merged"] or positions["subject.separated"]:
        gaps.append(
            "names: subjects were merged or told apart later; `covey doctor` lists them to decide "
            "again. Merging again ends the consent that the dropped spelling had, so enter it anew"
        )
    if lost["exports"]:
        gaps.append(
            "recipients: clips were exported later, and certificates say that to whom is unknown"
        )
    return gaps


def unknown(connection: Connection) -> tuple[str, ...]:
    """A sentence for each kind of record that any restore has lost."""
    bodies = connection.scalars(select(entries.c.body).filter_by(kind=_LOST))
    losses = [json.loads(body) for body in bodies if body]
    versions = sorted({version for loss in losses for version in loss["releases"]})
    sentences = []
    if any(loss["exports"] for loss in losses):
        sentences.append(
            "A restore lost the record of some exports of clips. Whether there are other "
            "recipients is unknown."
        )
    if versions:
        sentences.append(
            f"A restore lost the record of release {', '.join(map(str, versions))}. Whether the "
            "data reached it is unknown."
        )
    return tuple(sentences)


def _replay_notices(ledger: Ledger, added_at: Collection[int]) -> list[str]:
    added = {entry.position: entry.notice for entry in ledger.journal.entries(notices.ADDED)}
    for position in sorted(added.keys() & added_at):
        if added[position].version not in notices.listed(ledger.connection):
            notices.store(ledger, added[position])
    if set(added_at) - added.keys():
        return ["notices: a later one is lost; add it again with `covey consent notice add`"]
    return []
