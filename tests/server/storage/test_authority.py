from covey.client.directory import Pass
from covey.client.uplink.remote import follow_authority
from covey.core.protocol import tls
from covey.server import membership
from covey.server.releases import journal
from covey.server.signing import ceremony, upkeep
from covey.server.signing.keys import Keyring


def test_a_new_authority_counts_only_once_the_root_keys_have_signed(embedded):
    fleet, robot = embedded.fleet, embedded.add_robot()
    first, directory = fleet.authority.certificate, robot.directory
    directory.keep(Pass(authority=first, certificate=membership.renew(fleet, robot.name)))
    earlier_root = (directory.trusted / "root.json").read_bytes()

    drafted = ceremony.rotate_authority(fleet, Keyring())
    assert drafted.missing and drafted.changes[0].startswith("trust certificate authority 2 (")
    embedded.sync()
    assert follow_authority(directory).authority == fleet.authority.certificate == first

    with fleet.reading() as connection:
        draft = ceremony.required(connection)
    assert not ceremony.sign(fleet, draft).missing
    ceremony.renew(fleet, root=True)
    embedded.sync()
    second = fleet.authority.certificate
    assert follow_authority(directory).authority == second != first
    assert (upkeep.status(fleet).authority, tls.fleet_of(second)) == (2, tls.fleet_of(first))
    for root in earlier_root, b"":
        (directory.trusted / "root.json").write_bytes(root)
        assert follow_authority(directory).authority == second


def test_a_backup_from_before_the_rotation_gets_the_new_authority_from_the_vault(embedded):
    ceremony.rotate_authority(fleet := embedded.fleet)
    second = fleet.authority.certificate
    for path in (fleet.path / "keys").glob("authority-2.*"):
        path.unlink()
    with fleet.transaction() as ledger:
        journal.replay(fleet, ledger)
    assert fleet.authority.certificate == second
