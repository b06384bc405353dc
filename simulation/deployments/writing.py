"""Write a description as a person would: an actuator or a term on each line."""

import json
import re
import textwrap
from collections.abc import Mapping, Sequence

from covey.simulation.deployments.deployment import Table

_WIDTH = 118
_TABLES = "commands", "clocks", "height_scans", "contract"


def to_toml(fields: Table, comments: Sequence[str]) -> str:
    """tomli-w writes no comments, and would give each value of each actuator a line."""
    wrapped = (textwrap.wrap(text, _WIDTH, subsequent_indent="  ") for text in comments)
    lines = [f"# {line}" for comment in wrapped for line in comment]
    lines += _entries({key: value for key, value in fields.items() if key not in _TABLES})
    for name in _TABLES:
        if fields.get(name):
            lines += ["", f"[{name}]", *_entries(fields[name])]
    return "\n".join(lines) + "\n"


def _entries(table: Table) -> list[str]:
    lines = []
    for key, value in table.items():
        if value is None or value == []:
            continue
        line = f"{_key(key)} = {_inline(value)}"
        if isinstance(value, list) and isinstance(value[0], dict) and len(line) > _WIDTH:
            lines += [f"{_key(key)} = [", *(f"    {_inline(row)}," for row in value), "]"]
        else:
            lines.append(line)
    return lines


def _inline(value: object) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_key(key)} = {_inline(value[key])}" for key in value) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_inline, value)) + "]"
    if isinstance(value, float):
        return f"{value + 0.0:.12g}"  # the sum turns -0 into 0
    return json.dumps(value, ensure_ascii=False)


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else json.dumps(key, ensure_ascii=False)
