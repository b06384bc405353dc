import base64
import json
import subprocess
import sys
from itertools import accumulate
from subprocess import PIPE

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.client.consent import ledger_monitor
from covey.compliance.exports import verify_export
from covey.compliance.ledger.log import Leaf, commitment
from covey.compliance.tables.consent import consents
from covey.compliance.tables.ledger import entries
from covey.core.errors import InputError, RefusedError
from covey.core.transparency.merkle import Tree
from covey.server.storage import ledger_mirror


@pytest.fixture
def export(world, tmp_path):
    world.add_robots(2)
    with world.fleet.transaction() as ledger:
        ledger.erase("owner-0")
    world.fleet.export_ledger(path := tmp_path / "ledger.jsonl")
    return path


@pytest.mark.both_stores
def test_an_export_verifies_alone_and_names_nobody(world, export):
    assert verify_export(export) == world.fleet.verify_ledger()
    assert verify_export(export).erased == 2
    assert "owner-" not in export.read_text()
    assert "robot-" not in export.read_text()


def test_an_export_saved_on_windows_verifies(export):
    before = verify_export(export)
    export.write_bytes(b"\xef\xbb\xbf" + export.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert verify_export(export) == before


def test_an_export_under_another_key_than_the_pinned_one_is_refused(export):
    assert verify_export(export, verify_export(export).key)
    with pytest.raises(RefusedError, match="not signed"):
        verify_export(export, "ab" * 32)


def forged(export, lines):
    (path := export.with_name("forged")).write_text("\n".join(lines))
    return path


@given(st.data())
def test_the_first_entry_that_was_dropped_moved_or_changed_is_named(export, data):
    header, *lines = export.read_text().splitlines()
    at = data.draw(st.integers(0, len(lines) - 1))
    entry = json.loads(lines[at])
    match fault := data.draw(st.sampled_from(["dropped", "reordered", "altered"])):
        case "dropped":
            del lines[at]
        case "reordered":
            at = min(at, len(lines) - 2)
            lines.insert(data.draw(st.integers(at + 1, len(lines) - 1)), lines.pop(at))
        case _:
            field = data.draw(st.sampled_from(sorted(set(entry) - {"signature", "withheld"})))
            lines[at] = json.dumps(entry | {field: data.draw(st.text())})
    with pytest.raises(RefusedError, match=f"entry {at} was {fault}"):
        verify_export(forged(export, [header, *lines]))


@pytest.mark.parametrize("at", [0, 1023, 1024, 2400])
def test_a_body_that_was_changed_with_its_commitment_is_named(embedded, tmp_path, at):
    with embedded.fleet.transaction() as ledger:
        leaf = {
            "kind": "note",
            "day": "2030-01-07",
            "personal": False,
            "commitment": commitment(bytes(32), "{}"),
        }
        leaves = (Leaf(position=n, **leaf) for n in range(ledger.append("note") + 1, 2500))
        ledger.extend(
            {"leaf": leaf.model_dump_json(), "salt": bytes(32), "body": "{}"} for leaf in leaves
        )
    embedded.fleet.export_ledger(export := tmp_path / "export")
    header, *lines = export.read_text().splitlines()
    entry = json.loads(lines[at])
    leaf = json.loads(entry["leaf"]) | {"commitment": commitment(bytes(32), "[]")}
    lines[at] = json.dumps(entry | {"leaf": json.dumps(leaf), "salt": "A" * 43 + "=", "body": "[]"})
    with pytest.raises(RefusedError, match=f"entry {at} was altered"):
        verify_export(forged(export, [header, *lines]))


@pytest.mark.both_stores
def test_an_export_tells_lawful_erasure_from_a_body_that_went_missing(world, export):
    with world.fleet.transaction() as ledger:
        at = next(ledger.about("owner-1"))[0]
        gone = entries.update().filter_by(position=at).values(subject=None, salt=None, body=None)
        ledger.connection.execute(gone)
    for check in world.fleet.export_ledger, verify_export:
        with pytest.raises(RefusedError, match=f"entry {at} has lost its body"):
            check(export.with_name("later"))


@pytest.mark.both_stores
def test_a_proof_outlives_the_erasure_of_its_entry(world, tmp_path):
    world.add_robots(2)
    with world.fleet.transaction() as ledger:
        at = next(ledger.about("owner-0"))[0]
        ledger.erase("owner-0")
        proof, other = ledger.inclusion(at), ledger.inclusion(at + 1)
    (path := tmp_path / "proof").write_bytes(proof.to_json())
    assert verify_export(path).root == world.fleet.verify_ledger().root
    path.write_bytes(proof.model_copy(update={"leaf": other.leaf}).to_json())
    with pytest.raises(RefusedError, match="not shown"):
        verify_export(path)


@pytest.mark.parametrize("text", ["", "a,b\n1,2", "{}"])
def test_a_file_that_is_no_export_is_bad_input(tmp_path, text):
    (path := tmp_path / "file").write_text(text)
    with pytest.raises(InputError, match="covey ledger export"):
        verify_export(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("salt = NULL, body = NULL", "no erasure accounts for it"),
        ("body = substr(body, 1, length(body) - 8)", "not the one committed"),
        ("salt = (SELECT salt FROM ledger_entries WHERE position = 0)", "not the one committed"),
        ("subject = 'owner-9'", "filed under"),
    ],
)
def test_a_change_to_the_database_is_found(world, change, message):
    world.add_robots(1)
    with world.fleet.transaction() as ledger:
        ledger.connection.exec_driver_sql(
            f"UPDATE ledger_entries SET {change} WHERE subject IS NOT NULL"
        )
    with pytest.raises(RefusedError, match=message):
        world.fleet.verify_ledger()


def test_bytes_that_sqlite_takes_for_a_body_are_found(embedded):
    with embedded.fleet.transaction() as ledger:
        ledger.connection.exec_driver_sql("UPDATE ledger_entries SET body = x'ff'")
    with pytest.raises(RefusedError, match="not text"):
        embedded.fleet.verify_ledger()


def rewrite(world, size):
    """What the holder of the server and its key can do."""
    with world.fleet.transaction() as ledger:
        ledger.connection.execute(consents.delete().where(consents.c.subject != "owner-0"))
        ledger.connection.execute(entries.delete().where(entries.c.position >= size))
    (world.fleet.vault.path / "leaves.jsonl").unlink()


@pytest.mark.both_stores
def test_a_robots_checkpoint_shows_a_ledger_that_was_cut_or_rewritten(world, tmp_path):
    (robot,) = world.add_robots(1)
    kept, size = robot.directory.path / ledger_monitor.KEPT, world.fleet.verify_ledger().entries
    world.add_robots(2)
    before = kept.read_text()
    world.sync()
    assert kept.read_text() == before
    world.next_day()
    assert kept.read_text() != before
    world.fleet.export_ledger(honest := tmp_path / "honest")
    assert verify_export(honest, checkpoint=kept) == world.fleet.verify_ledger(honest)

    rewrite(world, size)
    assert world.fleet.verify_ledger().entries == size
    with pytest.raises(RefusedError, match=f"entry {size} was dropped"):
        world.fleet.verify_ledger(kept)
    with world.fleet.transaction() as ledger:
        for _ in range(50):
            ledger.append("note")
    world.fleet.export_ledger(export := tmp_path / "export")
    with pytest.raises(RefusedError, match="rewritten"):
        verify_export(export, checkpoint=kept)
    for _ in range(2):
        with pytest.raises(RefusedError, match="does not begin with"):
            world.next_day([robot])
    assert (robot.directory.path / ledger_monitor.CONFLICT).exists()


@pytest.mark.both_stores
def test_writers_in_several_processes_never_fork_the_ledger(world):
    script = """
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from covey.server.fleet import Fleet
fleet = Fleet(Path(sys.argv[1]))
def append(number):
    with fleet.transaction() as ledger:
        return ledger.append("note", number=number), ledger.checkpoint()
print(flush=True), input()
for position, note in ThreadPoolExecutor(2).map(append, range(25)):
    print(position, note.split()[2])
"""
    command = [sys.executable, "-c", script, world.fleet.path]
    writers = [subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True) for _ in range(3)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        print(file=writer.stdin, flush=True)
    seen = [line.split() for writer in writers for line in writer.communicate()[0].splitlines()]
    assert world.fleet.verify_ledger().kinds["note"] == len(seen) == 75
    stored = list(ledger_mirror.read(world.fleet.vault.path, 0))
    trees = list(accumulate(map(str.encode, stored), Tree.appended, initial=Tree()))
    assert all(trees[int(at) + 1].root == base64.b64decode(root) for at, root in seen)
