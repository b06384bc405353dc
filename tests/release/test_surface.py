"""A program that follows the manual of release cde70fb keeps working."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.release.surface import broken, surface

RELEASED = Path(__file__).with_name("surface.txt").read_text().splitlines()
# Deliberate breaks, as they are now. The changelog gives the step to take for each.
CHANGED = {
    "call client.door.sent": "path=1!",
    "call server.staging.reports.shadow_of": "fleet=1! policy_sha256=2! beside",
}


def test_nothing_that_the_release_documents_is_removed_renamed_or_newly_required():
    promised = [line for line in RELEASED if line.partition(":")[0] not in CHANGED]
    promised += [f"{thing}: {items}" for thing, items in CHANGED.items()]
    assert broken(promised, surface(Path(__file__).parents[2])) == []


def test_a_package_can_still_be_finished_with_python_m():
    assert find_spec("covey.core.package.__main__")


@pytest.mark.parametrize(
    ("current", "fault"),
    [
        ("call find: fleet=1! number=2! wait", None),
        ("call find: fleet=1! number=2 limit=3 wait=4 extra", None),
        ("call search: fleet=1! number=2! wait", "call find is gone"),
        ("call find: fleet=1! number=2!", "call find: wait is gone"),
        ("call find: fleet=1! number=3! wait", "call find: number was 2, and is '3'"),
        ("call find: fleet=1! number=2! wait!", "call find: wait is now required"),
        ("call find: fleet=1! number=2! wait site!", "call find: site is now required"),
    ],
)
def test_only_additions_pass(current, fault):
    faults = broken(["call find: fleet=1! number=2! wait"], [current])
    assert faults == ([fault] if fault else [])
