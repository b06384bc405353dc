"""The privacy notices that subjects agree under. A version's text never changes."""

from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import Field
from sqlalchemy import Connection, select

from covey.compliance.consent.ledger_check import NOTICE
from covey.compliance.ledger.journal import EntryKind
from covey.compliance.ledger.log import Ledger, size
from covey.compliance.tables.consent import notices
from covey.core.errors import InputError
from covey.core.system.files import check, read_limited
from covey.core.values import Digest, Label, Value, sha256

MAX_BYTES = 2**20


class Notice(Value):
    version: Label
    language: str = Field(pattern=r"^[A-Za-z]{2,3}(-[A-Za-z0-9]{1,8}){0,4}$")
    text: str = Field(max_length=MAX_BYTES, pattern=r"^[^\x00]*$")
    sha256: Digest  # of the text, in UTF-8
    added: datetime


class AddedNotice(Value):
    """A notice as the journal keeps it, so that a restore does not go back to an older one."""

    format: Literal[1] = 1
    notice: Notice
    position: int  # in the ledger


ADDED = EntryKind("notices", AddedNotice)


def read_text(path: Path) -> str:
    try:
        return read_limited(path, MAX_BYTES).decode()
    except UnicodeDecodeError:
        raise InputError(f"{path}: not text in UTF-8; save the notice as that") from None


def add(ledger: Ledger, version: str, text: str, language: str = "en") -> Notice:
    """Adding the same one again changes nothing."""
    if not text.strip():
        raise InputError("the notice is empty; give its text")
    fields = {"version": version, "language": language, "sha256": sha256(text.encode())}
    notice = check(Notice, fields | {"text": text, "added": ledger.clock.now()}, "the notice")
    if earlier := listed(ledger.connection).get(version):
        if (earlier.text, earlier.language) != (text, language):
            raise InputError(f"notice {version} exists with another text; give a new version")
        return earlier
    store(ledger, notice)
    return notice


def store(ledger: Ledger, notice: Notice) -> None:
    position = size(ledger.connection)
    ledger.journal.record(ADDED, str(position), AddedNotice(notice=notice, position=position))
    ledger.connection.execute(notices.insert(), notice.model_dump())
    ledger.append(NOTICE, version=notice.version, language=notice.language, sha256=notice.sha256)


def listed(connection: Connection) -> dict[str, Notice]:
    """By version, oldest first."""
    query = select(*(notices.c[name] for name in Notice.model_fields)).order_by(notices.c.number)
    return {row.version: Notice.model_validate(row._asdict()) for row in connection.execute(query)}


def fault(known: list[str], version: str | None) -> str | None:
    """A fleet that keeps its notices elsewhere may name any version."""
    if version is None or not known or version in known:
        return None
    return f"notice {version!r} is not one of {', '.join(known)}; add the notice first"
