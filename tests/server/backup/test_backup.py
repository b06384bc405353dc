import shutil
import tempfile
import zipfile
from dataclasses import replace

import pytest
from sqlalchemy import select

from covey.client.consent import ledger_monitor
from covey.compliance.consent import notices
from covey.core.errors import InputError, RefusedError, StorageError
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import CheckIn
from covey.core.system import processes
from covey.server import doctor, erasures, membership, releases, subjects
from covey.server.backup import backup, recovery, restore
from covey.server.clips import encrypted_objects, recipients
from covey.server.clips.encrypted_objects import ClipId
from covey.server.erasures import scanning
from covey.server.fleet import LOCK, Fleet
from covey.server.rights import certificates, profile, signed
from covey.server.robots import folders, roster
from covey.server.storage import ledger_mirror, turns
from covey.server.storage.schema import schema
from covey.server.storage.tables.clips import clips
from tests.support import World, back_up, fall_clip, owner, toy_policy, whole_chunk


def send_clip(world, robot, seed):
    world.gateway(robot).upload_clip(chunk := whole_chunk(fall_clip(seed, world.clock.now())))
    return encrypted_objects.clip_name(ClipId(robot.name, chunk.sha256))


def rows(fleet, names):
    with fleet.reading() as connection:
        tables = [schema().tables[name] for name in names]
        return [
            connection.execute(select(table).order_by(*table.primary_key)).all() for table in tables
        ]


def restored(world, file, name="again", **places):
    path = world.fleet.path.with_name(name)
    gaps = restore(
        file, path, world.fleet.vault.mirror, take_over=True, clock=world.clock, **places
    ).gaps
    world.fleet.database.close()
    world.fleet = Fleet(path, world.clock)
    return gaps


@pytest.mark.both_stores
def test_a_restore_brings_back_every_row_and_clip(world, stores, tmp_path):
    robots = world.add_robots(2)
    for robot in robots:
        world.work(robot)
    world.next_day()
    hot, cold = (send_clip(world, robot, 0) for robot in robots)
    encrypted_objects.move_to_cold(world.fleet, cold)
    back_up(world.fleet, file := tmp_path / "backup")
    with world.fleet.transaction() as ledger:
        folders.forget_starts(world.fleet, ledger)  # a restore forgets when robots started
    names = sorted(set(schema().tables) - {"ledger_entries", "robots", "alerts"})
    before, data = rows(world.fleet, names), encrypted_objects.read(world.fleet, hot)
    assert restored(world, file, **stores()) == ()
    assert rows(world.fleet, names) == before
    assert (
        encrypted_objects.read(world.fleet, hot)
        == encrypted_objects.read(world.fleet, cold)
        == data
    )
    world.add_robots(1)
    world.next_day()
    assert world.fleet.verify_ledger().lost == 0


def test_robots_accept_a_ledger_that_was_restored_from_before_their_checkpoint(embedded, tmp_path):
    world, (robot,) = embedded, embedded.add_robots(1)
    early = send_clip(world, robot, 0)
    back_up(world.fleet, file := tmp_path / "backup")
    late = send_clip(world, robot, 1)
    world.next_day()
    shutil.copy(robot.directory.path / ledger_monitor.KEPT, kept := tmp_path / "kept")
    gaps = restored(world, file)
    assert "1 later entries" in gaps[0] and "clips" in gaps[1]
    world.next_day()
    assert world.fleet.verify_ledger(kept).lost == 1
    assert encrypted_objects.read(world.fleet, early) and not world.fleet.vault.has_key(late)


@pytest.mark.parametrize("lost", ["keys", "keys/clips", "notes"])
def test_a_vault_that_lost_files_leaves_them_in_its_mirror(embedded, tmp_path, lost):
    clip = send_clip(embedded, embedded.add_robot(*Purpose), 0)
    back_up(embedded.fleet, tmp_path / "first")
    vault = embedded.fleet.vault
    before = {path: path.read_bytes() for path in vault.mirror.glob("*/*/*")}
    shutil.rmtree(vault.path / lost)
    for use in vault.mend, lambda: vault.make_key("fleet/new"):
        with pytest.raises(StorageError, match="lost; copy"):
            use()
    assert {path: path.read_bytes() for path in vault.mirror.glob("*/*/*")} == before
    shutil.copytree(vault.mirror, vault.path, dirs_exist_ok=True)
    backup(embedded.fleet, tmp_path / "second")
    assert encrypted_objects.read(embedded.fleet, clip)


def test_a_database_that_was_put_back_by_hand_is_refused_until_it_is_mended(embedded):
    world, (robot,) = embedded, embedded.add_robots(1)
    old = (world.fleet.path / "fleet.db").read_bytes()
    send_clip(world, robot, 0)
    world.fleet.database.close()
    (world.fleet.path / "fleet.db").write_bytes(old)
    for use in lambda: Fleet(world.fleet.path), lambda: send_clip(world, robot, 1):
        with pytest.raises(RefusedError, match="covey restore"):
            use()
    assert recovery.recover(Fleet(world.fleet.path, world.clock, recovering=True))
    assert Fleet(world.fleet.path).verify_ledger().lost == 1
    assert rows(world.fleet, [clips.name]) == [[]] and not world.fleet.store.keys("clips")


def test_a_restore_needs_this_fleets_latest_vault_and_a_whole_file(embedded, tmp_path):
    fleet = embedded.fleet
    back_up(fleet, tmp_path / "first")
    shutil.copytree(fleet.vault.path, stale := tmp_path / "stale")
    back_up(fleet, file := tmp_path / "backup")
    (cut := tmp_path / "cut").write_bytes(file.read_bytes()[:-100])
    with zipfile.ZipFile(file) as whole, zipfile.ZipFile(less := tmp_path / "less", "w") as part:
        for name in set(whole.namelist()) - {"3"}:
            part.writestr(name, whole.read(name))
    other = World(tmp_path / "other").fleet.vault.path
    for given, vault, message in [
        (file, stale, "older than the backup"),
        (file, other, "does not open it"),
        (file, tmp_path, "not a vault"),
        (cut, fleet.vault.path, "not a whole backup"),
        (less, fleet.vault.path, "not a whole backup"),
    ]:
        with pytest.raises(InputError, match=message):
            restore(given, tmp_path / "again", vault, take_over=True)
        assert not any(tmp_path.glob("again/*"))
    with pytest.raises(InputError, match="in use"):
        restore(file, fleet.path, fleet.vault.mirror, take_over=True)


def test_a_mirror_restores_alone_and_loses_the_keys_that_went_while_it_was_away(tmp_path):
    world = World(tmp_path / "fleet", vault_mirror=(mirror := tmp_path / "mirror"))
    fleet, (robot,) = world.fleet, world.add_robots(1)
    kept, erased = send_clip(world, robot, 0), send_clip(world, robot, 1)
    back_up(fleet, file := tmp_path / "backup")
    mirror.rename(away := tmp_path / "away")
    with fleet.transaction() as ledger:
        encrypted_objects.drop(fleet, ledger.connection, [erased])
    for claim in lambda: fleet.vault.has_key(erased), fleet.vault.mend:
        with pytest.raises(StorageError, match="mirror is missing"):
            claim()
    away.rename(mirror)
    assert fleet.vault.has_key(erased)
    fleet.vault.mend()
    shutil.rmtree(fleet.path)
    restore(file, fleet.path, mirror, take_over=True, clock=world.clock)
    again = Fleet(fleet.path, world.clock)
    assert encrypted_objects.read(again, kept) and not again.vault.has_key(erased)
    assert len(rows(again, [clips.name])[0]) == 1


def test_a_restore_undoes_no_handover_isolation_or_enrolment(embedded, tmp_path):
    world, (sold, isolated) = embedded, embedded.add_robots(2)
    back_up(world.fleet, file := tmp_path / "backup")
    world.next_day()
    membership.move(world.fleet, sold.name, subjects=["buyer"])
    membership.isolate(world.fleet, isolated.name)
    world.add_robots(1)
    with world.fleet.reading() as connection:
        before = [
            replace(robot, version=None, protocol=None) for robot in roster.enrolled(connection)
        ]
    restored(world, file)
    with world.fleet.reading() as connection:
        assert [
            replace(robot, version=None, protocol=None) for robot in roster.enrolled(connection)
        ] == before
    world.next_day()
    assert not sold.directory.state.consent


def test_a_rehearsal_keeps_no_copy_and_leaves_the_mirror_as_it_was(tmp_path, monkeypatch):
    world = World(tmp_path / "fleet", vault_mirror=(mirror := tmp_path / "mirror"))
    fleet, (robot,) = world.fleet, world.add_robots(1)
    back_up(fleet, file := tmp_path / "backup")
    later = send_clip(world, robot, 0)

    def contents():
        return {file: file.read_bytes() for file in mirror.rglob("*") if file.is_file()}

    before = contents()
    (scratch := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    rehearsed = restore(file, tmp_path / "drill", mirror, clock=world.clock)
    assert "1 later entries" in rehearsed.gaps[0] and not rehearsed.kept
    assert contents() == before
    assert not (tmp_path / "drill").exists() and not any(scratch.iterdir())
    with pytest.raises(InputError, match="keeps nothing"):
        restore(file, tmp_path / "drill", mirror, store="s3://bucket")
    fleet.vault.mend()
    assert encrypted_objects.read(fleet, later)


def keys_in(copy):
    return {path.read_bytes() for path in copy.glob("keys/*/*")}


def name_mirror(fleet, folder):
    file = fleet.path / "fleet.toml"
    file.write_text(f'vault_mirror = "{folder}"\n# my note\n{file.read_text()}')
    return Fleet(fleet.path, fleet.clock)


def test_a_backup_needs_a_mirror_outside_the_fleet_and_one_option_sets_it_up(embedded, tmp_path):
    running, (robot,), file = embedded.fleet, embedded.add_robots(1), tmp_path / "backup"
    clip = send_clip(embedded, robot, 0)
    with pytest.raises(InputError, match=r"no mirror.*--vault-mirror"):
        backup(running, file)
    (fleet := name_mirror(running, "inner")).vault.mend()
    (tmp_path / "link").symlink_to(fleet.path)
    for inside in None, tmp_path / "link" / "other":
        with pytest.raises(InputError, match="inside the fleet directory"):
            backup(fleet, file, vault_mirror=inside)
    verdicts = {finding.name: finding.verdict for finding in doctor.examine(fleet.path)}
    assert verdicts["vault"] == "failed" and not file.exists()

    backup(fleet, file, vault_mirror=(mirror := tmp_path / "mirror"))
    assert Fleet(fleet.path).settings.vault_mirror == mirror
    assert "# my note" in (fleet.path / "fleet.toml").read_text()
    assert keys_in(mirror) == keys_in(fleet.vault.path) and not keys_in(fleet.path / "inner")
    key = fleet.vault.key(clip)
    with running.transaction() as ledger:  # it was opened before there was a mirror
        encrypted_objects.drop(running, ledger.connection, [clip])
    assert key not in keys_in(mirror)


def test_erasure_reaches_a_former_mirror_until_it_is_emptied(embedded, tmp_path):
    clip = send_clip(embedded, embedded.add_robots(1)[0], 0)
    former, key = back_up(embedded.fleet, tmp_path / "backup"), embedded.fleet.vault.key(clip)
    file = embedded.fleet.path / "fleet.toml"
    file.write_text(file.read_text().replace(str(former), str(tmp_path / "next")))
    with (fleet := Fleet(embedded.fleet.path)).transaction() as ledger:
        encrypted_objects.drop(fleet, ledger.connection, [clip])
    assert keys_in(former) and key not in keys_in(former)
    fleet.vault.mend()
    assert not any(former.iterdir()) and keys_in(tmp_path / "next") == keys_in(fleet.vault.path)


def test_a_mirror_under_a_tilde_moves_to_the_home_folder(embedded, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    send_clip(embedded, embedded.add_robots(1)[0], 0)
    shutil.copytree(embedded.fleet.vault.path, old := embedded.fleet.path / "~" / "covey-vault")
    backup(fleet := name_mirror(embedded.fleet, "~/covey-vault"), tmp_path / "backup")
    assert keys_in(tmp_path / "home" / "covey-vault") == keys_in(fleet.vault.path)
    assert not any(old.iterdir())


def test_a_take_over_waits_for_the_old_server_and_then_the_old_fleet_stops(embedded, tmp_path):
    old, (robot,) = embedded.fleet, embedded.add_robots(1)
    mirror = back_up(old, file := tmp_path / "backup")
    with processes.sole_owner(old.path / LOCK, ""), pytest.raises(InputError, match="served"):
        restore(file, tmp_path / "new", mirror, take_over=True)
    embedded.withdraw(robot, Purpose.CLIPS)
    with pytest.raises(RefusedError, match="took over"), old.transaction() as ledger:
        ledger.append("under.way")
        restore(file, tmp_path / "new", mirror, take_over=True, clock=old.clock)
    before = sorted(mirror.rglob("*")), ledger_mirror.count(mirror)
    for use in lambda: embedded.withdraw(robot, Purpose.TRAIN), old.vault.mend:
        with pytest.raises(RefusedError, match=str(tmp_path / "new")):
            use()
    gateway = embedded.gateway(robot)
    for call in lambda: gateway.check_in(CheckIn()), gateway.require_job_consent:  # which only read
        with pytest.raises(RefusedError, match="took over"):
            call()
    assert (sorted(mirror.rglob("*")), ledger_mirror.count(mirror)) == before
    new = Fleet(tmp_path / "new", old.clock)
    assert Purpose.CLIPS not in subjects.standing(new, owner(robot)).purposes


def test_a_mirror_follows_a_fleet_that_moves_and_serves_no_copy_or_stranger(embedded, tmp_path):
    mirror = back_up(embedded.fleet, tmp_path / "backup")
    moved = Fleet(embedded.fleet.path.rename(tmp_path / "moved"))
    moved.vault.mend()
    with pytest.raises(RefusedError, match="copy"):
        Fleet(shutil.copytree(moved.path, tmp_path / "copy"))
    stranger = World(tmp_path / "other", vault_mirror=mirror).fleet
    with pytest.raises(StorageError, match="mirrors another fleet"):
        backup(stranger, tmp_path / "theirs")
    assert list(ledger_mirror.read(mirror, 0)) == list(ledger_mirror.read(moved.vault.path, 0))


def test_erasure_shreds_the_stray_keys_that_any_release_left(embedded, tmp_path):
    fleet, (robot,) = embedded.fleet, embedded.add_robots(1)
    back_up(fleet, tmp_path / "backup")
    for copy in fleet.vault.copies:
        (stray := copy / "keys" / "subjects" / ".partial-a1b2c3d4").write_bytes(b"k" * 32)
    (witness := tmp_path / "same-blocks").hardlink_to(stray)
    (fleet.path / "keys" / ".partial-a1b2c3d4").write_bytes(b"k" * 32)
    assert scanning.survey(fleet).files == 3
    erasures.request(fleet, owner(robot))
    embedded.sync()
    assert [request.status for request in erasures.run(fleet)] == ["completed"]
    assert not list(tmp_path.rglob(".partial-*")) and witness.read_bytes() == bytes(32)


@pytest.mark.both_stores
def test_a_backup_fails_if_the_store_lacks_a_clip_until_the_loss_is_recorded(world, tmp_path):
    fleet, (robot,) = world.fleet, world.add_robots(1)
    lost, _ = send_clip(world, robot, 0), send_clip(world, robot, 1)
    fleet.store.delete(lost)
    with pytest.raises(StorageError, match="lacks 1 of the 2"):
        back_up(fleet, file := tmp_path / "backup")
    with pytest.raises(StorageError, match="was not erased"):
        encrypted_objects.read(fleet, lost)
    assert not file.exists() and recovery.recover(fleet)
    back_up(fleet, file)
    assert len(rows(fleet, [clips.name])[0]) == 1


@pytest.mark.parametrize("moment", ["Reading", "Copying"])
def test_others_write_during_a_backup_and_what_they_erase_stays_erased(embedded, tmp_path, moment):
    world, (leaver, _) = embedded, embedded.add_robots(2)
    send_clip(world, leaver, 0)
    erased = []

    def erase(label, _done, _total):
        if label.startswith(moment) and not erased:
            erasures.request(world.fleet, owner(leaver))
            world.sync([leaver])
            erased.extend(request.status for request in erasures.run(world.fleet))

    backup(world.fleet, file := tmp_path / "backup", erase, vault_mirror=tmp_path / "mirror")
    assert erased == ["completed"]
    assert not world.fleet.vault.has_key(f"subjects/{owner(leaver)}")
    restored(world, file)
    bodies, held = rows(world.fleet, ["ledger_entries", clips.name])
    assert len({row.subject for row in bodies} - {None}) == 1 and not held
    world.fleet.verify_ledger()


@pytest.mark.parametrize("has_notes", [True, False], ids=["today", "first release"])
def test_a_restore_keeps_later_recipients_and_notices_or_says_so(embedded, tmp_path, has_notes):
    world, (robot,) = embedded, embedded.add_robots(1)
    clip = ClipId(*send_clip(world, robot, 0).split("/")[1:])
    with world.fleet.transaction() as ledger:
        recipients.record(ledger, "Early", [clip])
    mirror = back_up(world.fleet, file := tmp_path / "backup")
    with world.fleet.transaction() as ledger:
        recipients.record(ledger, "Vendor", [clip])
        notices.add(ledger, "v2", "We learn from falls.")
    releases.create(world.fleet, toy_policy(1.0), None, override="a test")
    for kind in () if has_notes else ("exports", notices.ADDED.folder):
        shutil.rmtree(mirror / "notes" / kind)
    for name in "again", "once-more":
        gaps = " ".join(restored(world, file, name))
        assert ("notices:" in gaps, "recipients:" in gaps) == (not has_notes, not has_notes)
    with world.fleet.reading() as connection:
        assert list(notices.listed(connection)) == ["v2"] * has_notes
    assert "release 2" in profile.of(world.fleet, owner(robot)).models.unknown[-1]
    certificate = certificates.issue(world.fleet, erasures.request(world.fleet, owner(robot)).id)
    told = {recipient.name: recipient.clips for recipient in certificate.recipients}
    assert told == {"Early": 1} | ({"Vendor": 1} if has_notes else {})
    page = signed.as_html(world.fleet, certificate)
    assert (b"other recipients is unknown" in page) != has_notes


def test_a_withdrawal_gets_in_between_the_turns_of_a_first_backup(embedded, tmp_path, monkeypatch):
    world, (robot,) = embedded, embedded.add_robots(1)
    keys_then = []

    def withdraw():
        world.withdraw(robot, Purpose.CLIPS)
        keys_then.append(len(keys_in(tmp_path / "mirror")))

    def progress(label, _done, _total):
        if label == "Making keys" and not keys_then:
            world.fleet.database.after_commit(withdraw)

    monkeypatch.setattr(turns, "_TURN_S", 0)
    backup(world.fleet, file := tmp_path / "backup", progress, vault_mirror=tmp_path / "mirror")
    assert keys_then[0] < len(keys_in(tmp_path / "mirror"))
    assert restored(world, file) == ()
    assert Purpose.CLIPS not in subjects.standing(world.fleet, owner(robot)).purposes


@pytest.mark.both_stores
def test_a_restore_that_broke_off_says_what_to_run_and_spares_the_users_files(
    embedded, stores, tmp_path, monkeypatch
):
    world, new, places = embedded, tmp_path / "again", stores()
    clip = send_clip(world, world.add_robots(1)[0], 0)
    back_up(world.fleet, file := tmp_path / "backup")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(recovery, "begin", lambda _: 1 / 0)  # once the tables are loaded
        restored(world, file, **places)
    with pytest.raises(InputError, match="run the same `covey restore` again"):
        Fleet(new, recovering=True)
    (theirs := new / "notes.txt").write_text("mine")
    assert restored(world, file, **places) == ()
    assert encrypted_objects.read(world.fleet, clip) and theirs.exists()
