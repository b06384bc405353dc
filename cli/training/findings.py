"""Print what a run's job found."""

from typing import TYPE_CHECKING

from covey.cli.shared.output import answer, table

if TYPE_CHECKING:
    from covey.server.api.operations.training import RunReport


def show(run: "RunReport") -> None:
    from covey.server.jobs.reading import sections

    for section in sections(run.kind, run.settings, run.findings) if run.findings else ():
        print()
        answer(False, None, f"{section.title}. {section.note}".strip())
        table([name.upper() for name in section.header], section.rows)
