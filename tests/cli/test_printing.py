from covey.cli.shared import output


def test_a_table_prints_each_value_whole_and_as_text(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "dumb")
    note = "a long note " * 40 + "ends"
    output.table(("NAME", "NOTE"), [("[red]:dog:\x1b", note), ("山田", None), ("", 3)])
    assert capsys.readouterr().out.splitlines() == [
        "NAME         NOTE",
        f"[red]:dog:   {note}",
        "山田         -",
        "             3",
    ]


def test_progress_goes_to_standard_error_and_only_once_there_is_some(capsys):
    with output.progress_bars():
        pass
    assert capsys.readouterr() == ("", "")
    with output.progress_bars() as progress:
        progress("Reading [/log]", 3, 4)
        printed = capsys.readouterr()  # a log hears of it while the work goes on
    assert not printed.out and "Reading [/log]" in printed.err and "3 of 4" in printed.err
