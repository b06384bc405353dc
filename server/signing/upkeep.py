"""Keep the repository usable: report on its keys, and renew it in time."""

from contextlib import suppress
from datetime import datetime, timedelta

from covey.core import release_file
from covey.core.errors import InputError, RefusedError
from covey.core.protocol import tls
from covey.core.system.checkup import Caution
from covey.core.values import Digest, Value
from covey.server.alerts import notifications
from covey.server.fleet import Fleet
from covey.server.signing import ceremony, custody, drafts, keys, repository
from covey.server.signing.drafts import TUF_ROLES, DraftStatus, Role
from covey.server.signing.keys import DELEGATED, Keyring

WARNINGS_DAYS = 60, 30, 7, 0  # before an expiry


class RoleKeys(Value):
    role: Role
    threshold: int
    keys: tuple[str, ...]
    expires: datetime | None  # what the online key signs is always fresh


class KeyStatus(Value):
    root: Digest  # the fingerprint to pin
    roles: tuple[RoleKeys, ...]
    authority: int  # the number of the certificate authority
    delegated: bool
    pending: DraftStatus | None


def status(fleet: Fleet) -> KeyStatus:
    with fleet.reading() as connection:
        signed, draft = repository.published(connection), ceremony.pending(connection)
    root = signed.root.signed
    expiries = {"root": root.expires, "release": signed.targets.signed.expires}
    roles = tuple(
        RoleKeys(
            role=name,
            threshold=root.roles[role].threshold,
            keys=tuple(root.roles[role].keyids),
            expires=expiries.get(name),
        )
        for name, role in TUF_ROLES.items()
    )
    held, named = Keyring(fleet.path / DELEGATED).files(), tls.authority_in(signed.root_json)
    return KeyStatus(
        root=release_file.fingerprint(signed.root_json.encode()),
        roles=roles,
        authority=tls.authority_number(named) if named else 1,
        delegated=not held.keys().isdisjoint(root.roles["targets"].keyids),
        pending=draft and drafts.status_of(draft),
    )


def renew_or_warn(fleet: Fleet) -> None:
    """The server renews what a delegated key can sign alone, and asks for the rest."""
    key_status, now = status(fleet), fleet.clock.now()
    release = next(role for role in key_status.roles if role.role == "release")
    if key_status.delegated and release.threshold == 1 and _due_days(release, now) is not None:
        with suppress(RefusedError):  # another change waits
            ceremony.renew(fleet, ring=Keyring(fleet.path / DELEGATED))
            key_status = status(fleet)
    for role in key_status.roles:
        if (days := _due_days(role, now)) is not None:
            once = f"{role.role} {role.expires} {days}"
            notifications.queue_once(fleet, "release.expiring", _expiry(role, now), once)
    if pending := key_status.pending:
        notifications.queue_once(fleet, "release.unsigned", _waiting(pending), str(pending.changes))


def check(fleet: Fleet) -> str:
    """For `covey doctor`."""
    key_status, now = status(fleet), fleet.clock.now()
    with fleet.reading() as connection:
        repository.online_key(fleet, repository.published(connection).root.signed)
    expiring = [role for role in key_status.roles if _due_days(role, now) is not None]
    cautions = [_expiry(role, now) for role in expiring]
    if any(_due_days(role, now) == 0 for role in expiring):
        raise InputError("; ".join(cautions))
    if key_status.pending:
        cautions.append(_waiting(key_status.pending))
    custody.require_outside(fleet)
    if here := custody.inside(fleet):
        bare = "" if all(map(keys.is_protected, here)) else "; its keys have no passphrase"
        cautions.append(f"move {here[0].parent} off this machine with {custody.COMMAND}{bare}")
    if cautions:
        raise Caution("; ".join(cautions))
    until = min(role.expires for role in key_status.roles if role.expires)
    held = "delegated" if key_status.delegated else "offline"
    return f"the release key is {held}, and its approvals last until {until:%F}"


def _due_days(role: RoleKeys, now: datetime) -> int | None:
    """Of `WARNINGS_DAYS`, the last that is due."""
    due = (days for days in WARNINGS_DAYS if role.expires and role.expires - timedelta(days) <= now)
    return min(due, default=None)


def _expiry(role: RoleKeys, now: datetime) -> str:
    when = "since" if _due_days(role, now) == 0 else "after"
    option = " --root" if role.role == "root" else ""
    return (
        f"robots install nothing, and take no rollback, {when} {role.expires:%F}, until the "
        f"{role.role} keys sign again: run `covey release renew{option}`"
    )


def _waiting(pending: DraftStatus) -> str:
    changes, missing = "; ".join(pending.changes), " and ".join(pending.missing)
    return f"a change ({changes}) needs {missing}: run `covey release sign`"
