import json
import shutil
import sys
from hashlib import sha256

import pytest
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from hypothesis import given
from hypothesis import strategies as st
from securesystemslib.signer import CryptoSigner

from covey.cli import main
from covey.core import release_file
from covey.core.errors import InputError, RefusedError
from covey.core.policy.spend import Spend
from covey.core.release_file import framing
from covey.core.system.checkup import Caution
from covey.server import dossiers, releases
from covey.server.alerts import notifications
from covey.server.backup import recovery
from covey.server.signing import ceremony, drafts, keys, repository, upkeep
from covey.server.signing.keys import Keyring
from covey.server.storage.tables.runs import runs
from covey.simulation.evidence.verdicts import SuccessComparison
from tests.releasing import assign, holds, install, sign, verdict
from tests.support import World, toy_policy

DAY_S = 86_400
SECRET = "correct horse, café " * 5


@pytest.fixture
def covey(embedded, monkeypatch, capsys):
    """Runs `covey release`, and gives its status with its JSON or its error."""
    monkeypatch.setenv("COVEY_FLEET", str(embedded.fleet.path))
    monkeypatch.setattr("covey.server.fleet.SystemClock", lambda: embedded.clock)

    def run(*arguments, as_json=True):
        given = ["covey", "release", *map(str, arguments), *["--json"] * as_json]
        monkeypatch.setattr(sys, "argv", given)
        with pytest.raises(SystemExit) as ended:
            main.main()
        out, error = capsys.readouterr()
        return ended.value.code, (json.loads(out) if as_json else out) if out else error

    return run


def take_keys_away(world):
    return (world.fleet.path / keys.OFFLINE_KEYS).rename(world.fleet.path.parent / "safe")


def two_of_three(world, role="release"):
    made = [world.fleet.path.parent / f"{role}-{letter}" for letter in "abc"]
    for path in made:
        keys.generate(path, None)
    ring = Keyring(world.fleet.path / keys.OFFLINE_KEYS, *made[:2])
    assert not ceremony.rotate(world.fleet, role, made, 2, ring).missing
    return made


def waiting(world):
    with world.fleet.reading() as connection:
        return ceremony.pending(connection)


def told(world):
    upkeep.renew_or_warn(world.fleet)
    with world.fleet.reading() as connection:
        return [
            notification.text
            for notification in notifications.listed(connection)
            if notification.kind.startswith("release")
        ]


def test_a_key_under_a_passphrase_signs_only_with_it(embedded, covey, tmp_path, monkeypatch):
    key, policy = embedded.fleet.path / "offline-keys/release.key", tmp_path / "policy.onnx"
    (file := tmp_path / "passphrase").write_bytes(f"\ufeff{SECRET}\r\n".encode())
    assert covey("protect", key, "--new-passphrase-file", file)[0] == 0
    assert load_ssh_private_key(key.read_bytes(), SECRET.encode())
    policy.write_bytes(onnx := toy_policy(1))
    dossiers.keep(embedded.fleet, onnx, verdict(onnx))
    status, error = covey("create", policy)
    assert status == 2 and "it has a passphrase" in error
    monkeypatch.setenv(keys.VARIABLE, SECRET[:-1])
    assert "wrong passphrase" in covey("create", policy)[1]
    assert not waiting(embedded)
    status, manifest = covey("create", policy, "--passphrase-file", file)
    assert (status, manifest["version"], manifest["overridden"]) == (0, 2, False)


def test_a_prompt_asks_for_the_passphrase_of_only_the_key_that_is_needed(tmp_path, monkeypatch):
    from covey.cli.shared import signing

    asked, folder = [], tmp_path / "keys"
    keyid = keys.public_half(keys.generate(folder / "mine", SECRET)).keyid
    shutil.copy(folder / "mine.pub", folder / "notes.txt")
    keys.generate(folder / "other", None)
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(signing.getpass, "getpass", lambda text: asked.append(text) or SECRET)
    assert list(signing.keyring(tmp_path, [folder], None).unlock([keyid])) == [keyid]
    assert asked == [f"Passphrase of {folder / 'mine'}: "]


def test_a_file_is_released_only_if_that_very_file_passed(embedded, covey, tmp_path):
    (policy := tmp_path / "policy.onnx").write_bytes(toy_policy(2))
    dossiers.keep(embedded.fleet, toy_policy(1), verdict(toy_policy(1)))
    status, error = covey("create", policy)
    assert status == 1 and "has not been validated" in error
    assert covey("create", policy, "--override", " ")[0] == 2
    for _ in range(2):
        assert covey("create", policy, "--override", "drill")[1]["version"] == 2
    assert covey("revoke", 2, "--reason", "drill") == (0, {"revoked": [2], "signed": True})
    dossiers.keep(embedded.fleet, toy_policy(2), verdict(toy_policy(2)))
    assert "was revoked for good" in covey("create", policy)[1]
    assert [release["state"] for release in covey("list")[1]["releases"]] == ["signed", "revoked"]
    assert embedded.fleet.verify_ledger().kinds["release.signed"] == 2


def test_the_manifest_holds_verdicts_and_ancestry_and_names_no_scenario(embedded):
    fleet, spent = embedded.fleet, []
    for number in 1, 2:
        spent.append(
            Spend(
                mode="local",
                unit="robot",
                epsilon=number,
                delta=1e-5,
                noise_multiplier=1,
                releases=1,
            )
        )
        row = {
            "id": number,
            "created": embedded.clock.now(),
            "scheduled": False,
            "state": "finished",
        }
        row |= {
            "note": "",
            "selection": {},
            "settings": {},
            "parent": 1,
            "start": number - 1 or None,
        }
        row |= {"kind": "federated", "privacy": spent[-1].model_dump()}
        with fleet.transaction() as ledger:
            digest = sha256(onnx := toy_policy(number)).hexdigest()
            ledger.connection.execute(runs.insert(), row | {"policy_sha256": digest})
    kitchen = SuccessComparison(name="secret", group="field", episodes=9, before=4, won=3, lost=1)
    evidence = verdict(onnx, comparisons=(kitchen, kitchen), commitment="c" * 64)
    manifest = releases.create(fleet, onnx, evidence)
    assert (manifest.privacy, *manifest.ancestors_privacy) == (spent[1], spent[0])
    assert (manifest.gated_by_clips, manifest.refined_by_clips) == (True, False)
    assert manifest.evidence.model_dump() == {
        "fleet": None,
        "basis": "simulation",
        "gates": {"only": True},
        "totals": ({"group": "field", "episodes": 18, "before": 8, "after": 12},),
        "commitment": "c" * 64,
    }
    assert b"secret" not in repository.bundle_file(fleet, 2).read_bytes()


@pytest.mark.both_stores
def test_holders_sign_in_turn_and_nothing_is_assigned_before_the_last(world):
    robot, (first, second, third) = world.add_robot(), two_of_three(world)
    with pytest.raises(InputError, match="no release key of this fleet"):
        sign(world)
    version = sign(world, keys=Keyring(third))
    with pytest.raises(RefusedError, match="awaits signatures"):
        assign(world, robot, version)
    with pytest.raises(RefusedError, match="another change awaits"):
        sign(world, 2, keys=Keyring(first, second))
    with pytest.raises(InputError, match="needs 1 more of the release keys"):
        ceremony.sign(world.fleet, waiting(world), Keyring(third))
    assert "approve releases/2.bundle" in told(world)[0]
    assert not ceremony.sign(world.fleet, waiting(world), Keyring(first)).missing
    install(world, robot, version)
    assert holds(robot) == (2, 1)


def test_keys_that_never_come_near_the_server_sign_a_file(embedded, covey, tmp_path):
    robot, holders = embedded.add_robot(), two_of_three(embedded, "root")
    take_keys_away(embedded)
    pin, copies = covey("keys")[1]["root"], [tmp_path / "one", tmp_path / "two", tmp_path / "3"]
    new = tmp_path / "new"
    assert covey("keygen", new)[1]["passphrase"] is False
    assert covey("rotate", "release", "--trust", f"{new}.pub")[0] == 2
    status, standing = covey("rotate", "release", "--trust", f"{new}.pub", "--draft")
    assert (status, len(standing["missing"])) == (0, 2) and "trust 1 of" in standing["changes"][0]
    for copy, key in zip(copies, (*holders[1:], new), strict=True):
        assert covey("draft", "--out", copy)[0] == 0
        assert covey("sign", copy, "--keys", key, "--root", "0" * 64)[0] == 1
        assert covey("sign", copy, "--keys", key, "--root", pin, "--fleet", tmp_path)[0] == 0
    assert [len(covey("submit", copy)[1]["missing"]) for copy in copies] == [2, 1, 0]
    assert covey("submit", copies[0])[0] == 2
    install(embedded, robot, sign(embedded, keys=Keyring(new)))
    assert holds(robot) == (2, 1)


def test_a_draft_takes_no_bad_signature_and_hides_no_change(embedded, tmp_path):
    fleet = embedded.fleet
    sign(embedded, keys=Keyring())
    draft, stranger = waiting(embedded), keys.generate(tmp_path / "stranger", None)
    (targets := draft.new.targets).sign(CryptoSigner(stranger))
    (keyid,) = drafts.awaited(draft)
    (signature,) = targets.signatures.values()
    signature.keyid, targets.signatures = keyid, {keyid: signature}
    forged = draft.model_copy(update={"new": drafts.SignedRoles.of(draft.new.root, targets)})
    assert ceremony.submit(fleet, forged).missing
    (file := tmp_path / "draft").write_bytes(draft.model_copy(update={"old": draft.new}).to_json())
    with pytest.raises(InputError, match="does not verify"):
        drafts.read(file)
    with fleet.transaction() as ledger:
        ceremony.discard(fleet, ledger)
    assert sign(embedded, 2, keys=Keyring()) == 3
    with pytest.raises(RefusedError, match="not the change that waits"):
        ceremony.submit(fleet, draft)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rotate", "root"], "--trust"),
        (["rotate", "online", "--threshold", 2], "leave out"),
        (["rotate", "root", "--trust", "KEY", "--trust", "KEY", "--threshold", 2], "1 different"),
        (["rotate", "root", "--trust", __file__], "not an Ed25519 key"),
        (["keygen", "KEY"], "already exists"),
        (["sign"], "no change awaits"),
        (["sign", __file__], "Invalid JSON"),
        (["verify", __file__], "not an exported release"),
        (["create", __file__], "not a valid ONNX file"),
        (["revoke", 7, "--reason", "x"], "no release 7"),
        (["export", 1, "--out", "KEY"], "already exists"),
    ],
)
def test_bad_input_says_what_is_wrong(embedded, covey, arguments, message):
    key = embedded.fleet.path / "offline-keys/root.key"
    status, error = covey(*(key if argument == "KEY" else argument for argument in arguments))
    assert status == 2 and message in error


def test_a_revoked_release_leaves_the_fallback_slot_and_the_running_one(embedded):
    first, second = embedded.add_robot(), embedded.add_robot()
    for version in sign(embedded), sign(embedded, 2):
        install(embedded, first, version)
    install(embedded, second, 2)
    assert releases.revoke(embedded.fleet, [2], "it learned a face") is None
    embedded.sync()
    assert (holds(first), holds(second)) == ((3, None), (1, None))
    assert not list(embedded.fleet.path.parent.glob("*/policies/2.onnx"))
    with pytest.raises(RefusedError, match="is revoked"):
        assign(embedded, first, 2)


def test_without_the_offline_keys_a_revocation_only_ends_assignments(embedded):
    first, second = embedded.add_robot(), embedded.add_robot()
    for version in sign(embedded), sign(embedded, 2):
        install(embedded, first, version)
    install(embedded, second, 2)
    safe = take_keys_away(embedded)
    assert "revoke release 2" in releases.revoke(embedded.fleet, [2], "test").changes
    embedded.sync()
    assert (holds(first), holds(second)) == ((3, 2), (1, None))
    with pytest.raises(Caution, match="revoke release 2"):
        upkeep.check(embedded.fleet)
    with embedded.fleet.transaction() as ledger:
        ceremony.discard(embedded.fleet, ledger)
    sign(embedded, 3, keys=Keyring(safe))  # the revocation goes with it
    embedded.sync()
    assert holds(first) == (3, None)


def test_the_last_release_in_production_is_not_revoked_by_accident(embedded):
    robot = embedded.add_robot()
    with pytest.raises(RefusedError, match="--stop-robots"):
        releases.revoke(embedded.fleet, [1], "test")
    embedded.sync()
    assert (holds(robot), waiting(embedded)) == ((1, None), None)
    releases.revoke(embedded.fleet, [1], "test", stop_robots=True)
    with pytest.raises(RefusedError, match="has not passed its gates"):
        releases.create(embedded.fleet, toy_policy(1), None)


def test_offline_keys_are_asked_for_in_time_and_once_at_each_step(embedded):
    with pytest.raises(Caution, match="its keys have no passphrase"):
        upkeep.check(embedded.fleet)
    safe, counts = take_keys_away(embedded), []
    for days in 304, 2, 1, 30, 22, 7:
        embedded.clock.sleep(days * DAY_S)
        counts.append(len(told(embedded)))
    assert counts == [0, 1, 1, 2, 3, 4]
    with pytest.raises(InputError, match=r"since 2031-01-07.*covey release renew"):
        upkeep.check(embedded.fleet)
    ceremony.renew(embedded.fleet, ring=Keyring(safe))
    assert upkeep.check(embedded.fleet).endswith("offline, and its approvals last until 2032-01-08")


def test_a_delegated_key_renews_the_approvals_but_not_the_root(embedded):
    releases.delegate(embedded.fleet)
    safe = take_keys_away(embedded)
    embedded.clock.sleep(310 * DAY_S)
    assert told(embedded) == [] and "delegated" in upkeep.check(embedded.fleet)
    embedded.clock.sleep(3300 * DAY_S)
    assert [warning.endswith("renew --root`") for warning in told(embedded)] == [True]
    ceremony.renew(embedded.fleet, root=True, ring=Keyring(safe))
    embedded.clock.sleep(100 * DAY_S)
    assert holds(embedded.add_robot()) == (1, None)


def test_an_export_verifies_with_no_server_and_says_what_that_rests_on(embedded, covey, tmp_path):
    old, version = covey("keys")[1]["root"], sign(embedded)
    two_of_three(embedded)
    new = covey("export", version, "--out", sealed := tmp_path / "sealed")[1]["root"]
    covey("export", version, "--out", opened := tmp_path / "opened", "--with-key")
    shutil.rmtree(embedded.fleet.path)
    assert covey("verify", sealed)[0] == 2
    found = covey("verify", sealed, "--root", new)[1]
    assert (found["pinned"], found["self_tested"], len(found["signed_by"])) == (True, False, 2)
    assert new in covey("verify", sealed, "--root", new, as_json=False)[1]
    for pin in old, new.upper():
        found = covey("verify", opened, "--root", pin)[1]
        assert (found["pinned"], found["self_tested"], found["root"]) == (True, True, new)
    other = World(tmp_path / "other" / "fleet")
    releases.export(other.fleet, 1, theirs := tmp_path / "theirs")
    assert [covey("verify", theirs, "--root", trusted)[0] for trusted in (new, "abc")] == [1, 2]


def test_no_changed_export_verifies_even_with_a_new_checksum(embedded, tmp_path):
    ceremony.rotate(embedded.fleet, "online")
    signed = releases.export(embedded.fleet, 1, file := tmp_path / "export", with_key=True)
    whole = file.read_bytes()

    @given(st.integers(16, len(whole) - 33), st.integers(1, 255))
    def changed(at, bits):
        body = whole[:at] + bytes([whole[at] ^ bits]) + whole[at + 1 : -32]
        for data in body + whole[-32:], whole[:at]:
            file.write_bytes(data)
            with pytest.raises(RefusedError):
                release_file.verify(file)
        file.write_bytes(body + sha256(body).digest())
        try:
            found = release_file.verify(file, signed.root)
        except (RefusedError, InputError):
            return
        assert found.manifest == signed.manifest  # the change was to white space, or a hex's case

    changed()
    listed, targets, sealed, _ = framing.split(whole[16:-32], 4)
    roots, other = json.loads(listed), World(tmp_path / "other" / "fleet")
    with other.fleet.reading() as connection:
        (foreign,) = repository.roots(connection)
    for chain, data, message in (
        ([foreign, roots[1]], sealed, "root was signed by 0/1"),
        ([foreign], sealed, "targets was signed by 0/1"),
        (roots, sealed[:-1] + bytes([sealed[-1] ^ 1]), "hash"),
    ):
        file.write_bytes(release_file.pack(chain, targets.decode(), data))
        with pytest.raises(RefusedError, match=message):
            release_file.verify(file)


def test_a_restore_undoes_no_rotation_or_revocation_and_robots_follow(embedded, tmp_path):
    fleet, robot, names = embedded.fleet, embedded.add_robot(), ("keys", "repository")
    install(embedded, robot)
    releases.delegate(fleet)
    ceremony.renew(fleet, root=True, ring=Keyring())
    for name in names:
        shutil.copytree(fleet.path / name, tmp_path / "backup" / name)
    database = (fleet.path / "fleet.db").read_bytes()

    ceremony.sign(fleet, waiting(embedded))
    releases.delegate(fleet, revoke=True)
    ceremony.rotate(fleet, "online")
    for version in sign(embedded, 2), 1, 3, 1, 3:
        install(embedded, robot, version)
    later, safe = embedded.add_robot(), take_keys_away(embedded)
    releases.revoke(fleet, [2], "not yet signed")

    fleet.database.close()
    (fleet.path / "fleet.db").write_bytes(database)
    for name in names:
        shutil.rmtree(fleet.path / name)
        shutil.copytree(tmp_path / "backup" / name, fleet.path / name)
    gaps = " ".join(recovery.recover(fleet))
    assert "3 came later and are lost" in gaps and "later assignments are lost" in gaps
    assert not upkeep.status(fleet).delegated
    assert "revoke release 2" in upkeep.status(fleet).pending.changes
    embedded.sync()
    assert (holds(robot), holds(later)) == ((1, None), (1, None))
    assert releases.revoke(fleet, [3], "lost", keys=Keyring(safe)) is None
    version = sign(embedded, 3, keys=Keyring(safe))
    for updated in robot, later:
        install(embedded, updated, version)
        assert (holds(updated), updated.slots.index.revoked) == ((4, 1), (2, 3))
