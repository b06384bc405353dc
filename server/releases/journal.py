"""Replay the journal of releases: undo no rotation and no revocation, and use no number twice."""

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from covey.compliance.ledger.log import Ledger
from covey.core.release_file.bundle import bundle_target
from covey.core.system.files import remove
from covey.server.fleet import Fleet
from covey.server.releases import assignments
from covey.server.robots.roster import enrolled
from covey.server.signing import catalogue, ceremony, repository
from covey.server.signing.journal import AUTHORITIES, LATEST, PUBLISHED, counters
from covey.server.signing.keys import DELEGATED
from covey.server.staging import production


def replay(fleet: Fleet, ledger: Ledger) -> list[str]:
    """Gives the gaps, in words. Robots that saw newer metadata then accept the server again."""
    connection, recorded, gaps = ledger.connection, counters(fleet), []
    waiting = ceremony.pending(connection)
    for authority in ledger.journal.entries(AUTHORITIES):
        authority.write(fleet.path / "keys")
    if latest := ledger.journal.find(PUBLISHED, LATEST):
        repository.keep_online_key(fleet, Ed25519PrivateKey.from_private_bytes(latest.online_key))
        repository.put(connection, latest)
    if waiting and waiting.old != repository.published(connection):
        ceremony.discard(fleet, ledger)
    if not recorded.delegated:
        remove(fleet.path / DELEGATED)
    elif not (fleet.path / DELEGATED).exists():
        gaps.append("releases: the server's release key is lost; run `covey release delegate`")
    known = {manifest.version for manifest in catalogue.listed(connection)}
    approved = repository.published(connection).targets.signed.targets
    later = sorted(set(range(1, recorded.release + 1)) - known)
    if lost := [str(version) for version in later if bundle_target(version) in approved]:
        gaps.append(f"releases: {', '.join(lost)} came later and are lost; sign them again")
    if recorded.assignment > assignments.last_serial(connection):
        gaps.append("releases: later assignments are lost, so robots return to the earlier ones")
    assignments.withdraw(fleet, ledger, recorded.revoked)
    assignments.reissue(fleet, ledger, [robot.name for robot in enrolled(connection)])
    if not production.in_production(connection):
        gaps.append(
            "releases: those that were in production have been revoked since, so the server has "
            "none to assign; sign a policy with --override, and roll it out"
        )
    return gaps
