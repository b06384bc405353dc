import shutil
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.core.errors import InputError
from covey.core.importing import spool
from covey.core.importing.importer import import_log, inspect, is_log, opened
from covey.core.importing.mapping import Map, read_map
from covey.core.package.reader import Package
from covey.core.signals import read

EXAMPLES = Path(__file__).parents[3] / "examples"
BY_NAME = {"channels": {"x": {"columns": ["a", "b"]}}}
BY_POSITION = {"time": {"column": 0}, "channels": {"x": {"columns": "1-2"}}}
VALUES = [[1.5, 2], [3, -4], [5, 6]]


def imported(path, fields=BY_NAME):
    with opened(path, Map.model_validate(fields)) as (package, warnings):
        signal = read(package, "x")
        return signal.time_s.tolist(), signal.values.tolist(), " ".join(warnings)


def table(folder, text, name="log.csv"):
    (folder / name).write_text(text, newline="")
    return folder / name


@pytest.mark.parametrize(
    "text",
    [
        "time,a,b\n0,1.5,2\n0.25,3,-4\n0.5,5,6\n",
        '\ufeff"Time", "A", "B"\r\n\r\n0, 1.5, 2 \r\n.25,3,-4e0\r\n0.5,5,6\r\n,,\r\n',
        "Rig 7, second try\n\ntime;a;b\n0;1,5;2\n0,25;3;-4\n0,5;5;6",
        'time,a,b\n0,"1,5",2\n"0,25",3,-4\n"0,5",5,6',
        "Robot,Go2,,,\nb,note,t,,a\n2,fine,0,,1.5\n-4,,0.25,,3\n6,done,0.5,,5",
        "t,a,b,note\n0,1.5,2,1 2 3 4 5 6\n0.25,3,-4,1 2 3 4 5 6\n0.5,5,6,1 2 3 4 5 6\0",
        "Rig 7, bay 2\nt a b\n0 1.5 2\n0.25 3 -4\n0.5 5 6",
        "# t a b\n0   1.5  2\n0.25 3 -4\n  0.5 5 6\n",
        "# made by rig, bay 2, at noon\ntime,a,b\n0,1.5,2\n# paused\n0.25,3,-4\n0.5,5,6",
        "time (ms)\ta\tb\t\n0\t1.5\t2\t\n250\t3\t-4\t\n500\t5\t6\t",
        "stamp_ns|a|b\n0|1.5|2\nstamp_ns|a|b\n250000000|3|\N{MINUS SIGN}4\n500000000|5|6",
    ],
)
def test_untidy_tables_give_the_same_rows_and_no_warning(tmp_path, text):
    assert imported(table(tmp_path, text)) == ([0, 0.25, 0.5], VALUES, "")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_table_is_read_in_any_encoding_that_a_spreadsheet_saves(tmp_path, encoding):
    (path := tmp_path / "log.csv").write_text("time (µs),a,b\n0,1.5,2\n250000,3,-4\n", encoding)
    assert imported(path) == ([0, 0.25], VALUES[:2], "")


@pytest.mark.parametrize("per_s", [1, 10**3, 10**6, 10**9])
def test_a_date_shows_its_unit_without_a_header(tmp_path, per_s):
    times = [1_760_000_000, 1_760_000_001, 1_760_000_002]
    text = "Title\n" + "".join(
        f"{t * per_s},{a},{b}\n" for t, (a, b) in zip(times, VALUES, strict=True)
    )
    assert imported(table(tmp_path, text), BY_POSITION) == (times, VALUES, "")


@pytest.mark.parametrize(("zone", "hour", "warns"), [("+02:00", 7, False), ("", 9, True)])
def test_written_dates_keep_their_zone_or_warn(tmp_path, zone, hour, warns):
    text = f"2026-01-31 09:30:00.25{zone},1,2\n2026-01-31T09:30:01{zone},3,4"
    times, _, warnings = imported(table(tmp_path, text), BY_POSITION)
    start_s = datetime(2026, 1, 31, hour, 30, tzinfo=UTC).timestamp()
    assert (times, "took them as UTC" in warnings) == ([start_s + 0.25, start_s + 1], warns)


@pytest.mark.parametrize(
    ("rows", "warning"),
    [
        ("0.5,5,6\n0,1.5,2\n0.25,3,-4", "time runs backwards 1 times, by up to 0.5 s"),
        ("0,1.5,2\n0.25,3,-4\n0.25,9,9\n0.5,5,6", "1 rows that repeat a time"),
        ("0,1.5,2\n#N/A,0,0\n0.25,3,-4\n0.5,5,6", "1 rows without a time"),
        ("0,1.5,2\n0.25,3,-4\n0.5,5,6\n0.75,7", "line 5, which is cut short"),
    ],
)
def test_what_is_mended_is_reported(tmp_path, rows, warning):
    times, values, warnings = imported(table(tmp_path, "time,a,b\n" + rows))
    assert (times, values) == ([0, 0.25, 0.5], VALUES)
    assert warning in warnings


@pytest.mark.parametrize(
    ("text", "fields", "message"),
    [
        ("", BY_NAME, "no rows of data"),
        ("time,a,b\n0,1,2\n10,1,2\n20,1,2", BY_NAME, "steps by 10, which could be in any unit"),
        ("2000000000000,1,2\n2000010000000,1,2", BY_POSITION, "any unit"),
        ("time_s,a,b\n1760000000000,1,2", BY_NAME, "line 2: the time .* is past the year 2100"),
        ("time\ta\tb\n0\t1,234\t2", BY_NAME, "could mark decimals or thousands"),
        ("time;a;b\n0;1,5;2\n0,5;1.234;2", BY_NAME, "line 3: .* use one decimal mark"),
        ("time,a,b\n0,1,2\n0.1,1_0,2", BY_NAME, "line 3: column a is '1_0'"),
        ("0,oops,2,3\n0.1,1,2,3", BY_POSITION, "line 1: column 1 is 'oops'"),
        ("time,a,b\n0,1,2\n0.1,1\n0.2,1,2", BY_NAME, "line 3: 2 cells in a table of 3"),
        ("time,a,b\n31/01/2026 09:30,1,2", BY_NAME, "write times as numbers"),
        ('time,a,b,note\n0,1,2,"open\n0.1,1,2,', BY_NAME, "line 2: a quote is never closed"),
        ('time,a,b\n0,1,2\n0.1,"1\n2",2', BY_NAME, "line 4: column a is"),
        ("time,a,c\n0,1,2", BY_NAME, "no column 'b', for it has time, a, c"),
        ("time,a,a,b\n0,1,2,3", BY_NAME, "2 columns are 'a'"),
        ("a,b\n1,2", BY_NAME, "no time columns among a, b"),
        ("0,1\n0.1,2", BY_POSITION, "its columns are 0 to 1"),
        (",time,a,b\n0,0,1,2\n1,0.1,1,2", BY_POSITION, "like a row index"),
        ("time,a,b\n" + "".join(f"0.{n % 3},{n},0\n" for n in range(9)), BY_NAME, "restarted"),
    ],
)
def test_a_fault_or_a_doubt_is_named_and_leaves_nothing(tmp_path, text, fields, message):
    with pytest.raises(InputError, match=f"log.csv.*{message}"):
        import_log(table(tmp_path, text), tmp_path / "out", Map.model_validate(fields))
    assert [file.name for file in tmp_path.iterdir()] == ["log.csv"]


def test_units_sentinels_and_ranges(tmp_path):
    path = table(tmp_path, "a,b\n180,-90\n2145999999,360")
    rule = {"columns": ["b", "a"], "unit": "deg", "scale": -1, "offset": 1, "range": [-7, 7]}
    fields = {"time": {"rate_hz": 4}, "channels": {"x": rule}}
    with pytest.raises(InputError, match=r'line 3: x is 2\.146e\+09, outside .* under "missing"'):
        imported(path, fields)
    times, values, warnings = imported(path, fields | {"missing": 2.146e9})
    np.testing.assert_allclose(values, 1 - np.pi * np.array([[-0.5, 1], [2, np.nan]]), 1e-6)
    assert (times, warnings) == ([0, 0.25], "x: 1 rows lack a value")


def test_a_folder_joins_parts_and_says_which_files_it_lacks(tmp_path):
    table(tmp_path, "a,b\n5,6", "imu_10.csv")
    table(tmp_path, "a,b\n1.5,2\n3,-4", "imu_9.csv")
    rules = {name: {"file": file, "columns": ["a", "b"]} for name, file in ("xi", "yp")}
    rules["x"]["file"] = "imu_*"
    fields = {"time": {"rate_hz": 4}, "channels": rules}
    assert imported(tmp_path, fields) == ([0, 0.25, 0.5], VALUES, "no file for y")


def test_without_a_map_numbered_columns_make_one_channel(tmp_path):
    path = table(tmp_path, "t,x_0,x_1,volts,mode\n0,1.5,2,24,walk\n0.25,3,-4,24,walk")
    assert inspect(path).channels == {"x": 2, "volts": 2}
    assert imported(path, {})[1:] == (VALUES[:2], "log.csv: no numbers in column mode")


def test_a_column_that_begins_late_is_imported(tmp_path):
    rows = "".join(f"{step / 10},1,,,\n" for step in range(300))
    path = table(tmp_path, f"t,early,late,note,unused\n{rows}30,1,2.5,done,")
    assert list(inspect(path).channels) == ["early", "late"]


def test_parquet_with_lists_and_timestamps_reads_as_csv_does(tmp_path):
    columns = {"when": pa.array([0, 250, 500, None], pa.timestamp("ms")), "q": [*VALUES, None]}
    pq.write_table(pa.table(columns), path := tmp_path / "log.parquet")
    assert imported(path, {"channels": {"x": {"columns": "q"}}})[:2] == ([0, 0.25, 0.5], VALUES)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="cut short"):
        inspect(path)


def test_a_package_is_copied_and_never_overwritten(tmp_path):
    import_log(path := table(tmp_path, "t,x\n0,1\n0.5,2"), first := tmp_path / "first")
    assert import_log(first, tmp_path / "second").format == "package"
    assert read(Package(tmp_path / "second"), "x").values.tolist() == [[1], [2]]
    with pytest.raises(InputError, match="already in use"):
        import_log(path, first)


def test_what_is_not_a_log_is_said_to_be_none(tmp_path):
    (run := tmp_path / "run_1").mkdir()
    assert not is_log(run)
    assert not is_log(table(run, "x", "metadata.yaml"))
    assert is_log(table(run, "", "a_0.db3.zstd"))
    for path, message in (tmp_path, "holds the logs run_1"), (run / "b.csv", "no such file"):
        with pytest.raises(InputError, match=message):
            inspect(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[channels.x]\ncolumns = 1\nunit = 'degs'", "channels.x.unit: 'degs' is not one of"),
        ("[channels.x]\ncolums = 1", "channels.x.colums"),
        ("[channels.x]\ncolumns = 1\ntopic = '/a'", "for tables, and a topic is for bags"),
        ("[channels.x]\ntopic = '/a'\nfields = 'q[1'", "is not a field"),
        ("[time]\ncolumn = 0\nrate_hz = 5", "not both"),
    ],
)
def test_a_faulty_map_names_its_field(tmp_path, text, message):
    with pytest.raises(InputError, match=f"map.toml.*{message}"):
        read_map(table(tmp_path, text, "map.toml"))


@given(st.lists(st.integers(0, 400), max_size=500), st.integers(1, 200))
def test_any_order_of_rows_comes_out_sorted_with_the_first_of_each_time(tmp_path, times, step):
    (file := tmp_path / "rows").unlink(missing_ok=True)
    times = np.array(times * 3, float)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spool, "BUFFER_BYTES", 128 * 12)
        rows = spool.Spool(file, "log", 1)
    for at in range(0, len(times), step):
        rows.add(times[at : at + step], np.arange(len(times))[at : at + step, None])
    found = [
        pair
        for drained in rows.drain()
        for pair in zip(drained.time_s, drained.values[:, 0], strict=True)
    ]
    assert found == list(zip(*np.unique(times, return_index=True), strict=True))


@given(st.sampled_from(["", "t,a\n", "0;1\n"]), st.text('at01.,;:"\n\t# e-'))
def test_any_text_is_read_or_refused(tmp_path, start, text):
    with suppress(InputError):
        assert inspect(table(tmp_path, start + text)).channels


@pytest.mark.real_data
def test_the_raw_go2_log_loses_its_sentinels_and_keeps_its_date(data):
    folder = data / "robot_logs/go2_orl/bags/test_4"
    with opened(folder, read_map(EXAMPLES / "go2/map.toml")) as (package, warnings):
        targets, torques = (read(package, f"joint_{unit}") for unit in ("target_rad", "torque_nm"))
    expected = np.loadtxt(folder / "state_history.csv", delimiter=",")
    np.testing.assert_allclose(torques.time_s, expected[:, 0] / 1e9, 0, 1e-6)
    np.testing.assert_allclose(torques.values, expected[:, 25:37], 1e-6)
    assert np.isnan(targets.values).any(axis=1).sum() == 2330
    assert any("the longest 0.608 s" in warning for warning in warnings)
    assert any("2330 rows hold a value past" in warning for warning in inspect(folder).warnings)


@pytest.mark.real_data
def test_husky_drives_are_read_one_at_a_time(data, tmp_path):
    folder, mapping = data / "robot_logs/borealtc_husky", read_map(EXAMPLES / "husky/map.toml")
    found = inspect(folder / "ICE", mapping)
    assert (list(found.channels.values()), found.warnings) == ([4383, 4383, 280, 280], ())
    for file in folder.glob("S*/*.csv"):
        shutil.copy(file, tmp_path)
    with pytest.raises(InputError, match="import each run by itself"):
        inspect(tmp_path, mapping)
