import re
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import pytest
import typer

from covey.cli.main import app
from docs.generate import pages

ROOT = Path(__file__).parents[1]
COMMANDS = typer.main.get_command(app)
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("[de][ex]*/**/README.md")])


def test_the_references_are_those_of_the_code():
    for name, text in pages().items():
        assert (ROOT / "docs" / name).read_text() == text, "run `make docs`"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere_and_commands_and_their_options_exist(page):
    text, faults = page.read_text(), []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            faults.append(f"{path}#{anchor}")
    for line in re.findall(r"(?:^|`|\$\()covey ([^`\n#|)]*)", text, re.MULTILINE):
        command, words = COMMANDS, line.split()
        while words and words[0] in getattr(command, "commands", ()):
            command = command.commands[words.pop(0)]
        known = {
            "--help",
            *(name for param in command.params for name in param.opts + param.secondary_opts),
        }
        options = {word.partition("=")[0].strip("[],.") for word in words if word.startswith("--")}
        if options - known or (
            hasattr(command, "commands") and words and words[0].isalpha() and words[0].islower()
        ):
            faults.append(f"covey {line}")
    assert faults == []


def test_the_public_names_exist():
    page = (ROOT / "docs" / "scripting.md").read_text()
    rows = page.partition("| For | Module | Names |\n|---|---|---|\n")[2].partition("\n\n")[0]
    assert rows
    for row in rows.replace("`", "").splitlines():
        modules, names = (cell.split(";") for cell in row.split("|")[2:4])
        for module, theirs in zip(modules, names, strict=True):
            assert attrgetter(*theirs.replace(",", " ").split())(
                import_module(f"covey.{module.strip()}")
            )
