"""Every documented name has a docstring, with an example that fits its real signature."""

import ast
import inspect
import re
import textwrap
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest

from tests.release.surface import DOCUMENTED

ADDED_SINCE_THE_RELEASE = {
    "client.demonstrations": "import_demonstrations",
    "core.protocol.gateway": "Period",
    "privacy.jobs.base": "Job Sum",
    "server.membership": "uninvite revoke retire",
    "server.public.datasets": "prepare add listed remove",
    "server.public.refitting": "refit",
}
NAMES = [
    (module, name)
    for table in (DOCUMENTED, ADDED_SINCE_THE_RELEASE)
    for module, names in table.items()
    for name in names.split()
]
SURFACE = (Path(__file__).parent / "release" / "surface.txt").read_text()
METHODS = re.findall(r"^call ([a-z_.]+\.[A-Z]\w+\.[a-z]\w*):", SURFACE, re.MULTILINE)


def last_name(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


@pytest.mark.parametrize(("module_name", "name"), NAMES)
def test_a_documented_name_has_a_docstring_with_an_example(module_name, name):
    module = import_module(f"covey.{module_name}")
    value = getattr(module, name)
    if getattr(value, "__name__", None) != name:  # a constant or a type alias
        assert re.search(rf'^{name}\b.*(  # |\n""")', inspect.getsource(module), re.MULTILINE)
        return
    lines = inspect.cleandoc(value.__doc__).splitlines()
    example = ast.parse(textwrap.dedent("\n".join(line for line in lines if line[:4] == "    ")))
    nodes = list(ast.walk(example))
    calls = [node for node in nodes if isinstance(node, ast.Call) and last_name(node.func) == name]
    if inspect.isfunction(value):
        assert calls
    else:
        assert name in map(last_name, nodes)
    for call in calls:
        inspect.signature(value).bind(*call.args, **{word.arg: word for word in call.keywords})


def test_each_documented_method_has_a_docstring():
    assert METHODS
    assert [path for path in METHODS if not inspect.getdoc(resolve_name(f"covey.{path}"))] == []
