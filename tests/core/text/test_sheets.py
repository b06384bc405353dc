import pytest

from covey.core.text import sheets


def rows(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "sheet.csv").write_text(text, encoding)
    return [row for _, row in sheets.read(path, lambda row: "subject" in row, "a subject").rows]


@pytest.mark.parametrize(
    ("cell", "encoding"),
    [("✓", "utf-8"), ("Иван", "utf-8"), ("✓", "utf-8-sig"), ("ÉÈÀÇÙ ÄÖÜ", "cp1252")],
)
def test_a_short_sheet_with_rare_letters_keeps_them(tmp_path, cell, encoding):
    assert rows(tmp_path, f"subject,train\n{cell},yes\n", encoding) == [[cell, "yes"]]


@pytest.mark.parametrize(("separator", "inner"), [";,", ",;", ",|", "\t,"])
def test_another_separator_inside_the_cells_does_not_split_them(tmp_path, separator, inner):
    purposes = inner.join(["record", "train", "clips"])
    text = f"Register\nsubject{separator}purpose\n" + f"ann{separator}{purposes}\n" * 20
    assert rows(tmp_path, text) == [["ann", purposes]] * 20


@pytest.mark.parametrize(
    ("header", "line", "row"),
    [
        ("subject", "Ann Lee", ["Ann Lee"]),
        ("subject;note, if any", "Lee, Ann;yes, by post", ["Lee, Ann", "yes, by post"]),
    ],
)
def test_the_header_decides_the_separator(tmp_path, header, line, row):
    assert rows(tmp_path, f"{header}\n" + f"{line}\n" * 5) == [row] * 5
