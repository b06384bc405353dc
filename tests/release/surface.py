"""List what a program that follows the manual can rely on, one line for each thing.

    KIND NAME: ITEM ITEM=DETAIL ITEM! ...

An item is an argument, a field, an option or a key. Its detail is a position, a number or a value,
and `!` marks one that the caller must give. To record a release, unpack it with `git archive` and:

    PYTHONPATH=RELEASE/.typing python tests/release/surface.py RELEASE > tests/release/surface.txt
"""

import inspect
import re
import sys
import tempfile
import tomllib
from enum import Enum
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import Literal, get_args, get_origin, get_type_hints

import typer
from google.protobuf.descriptor_pb2 import FieldDescriptorProto
from pydantic import BaseModel

from covey.server.founding import init

DOCUMENTED = {
    "core.errors": "InputError RefusedError",
    "core.values": "Array",
    "core.episode": "Episode ACTION OPERATOR",
    "core.signals": "ORIENTATION ANGULAR_VELOCITY ACCELERATION JOINT_POSITION JOINT_VELOCITY "
    "JOINT_TORQUE JOINT_TARGET CONTACT_FORCE WRENCH ODOMETRY LINEAR_VELOCITY VELOCITY_COMMAND "
    "PLACE",
    "core.events": "Detector where",
    "core.task": "Task Examples",
    "core.runtime": "PolicyRuntime",
    "core.onnx_import": "import_policy",
    "core.release_file": "verify",
    "core.importing.importer": "inspect import_log",
    "core.package.reader": "Package",
    "core.package.writer": "PackageWriter",
    "client.recorder": "Recorder",
    "client.control": "Controller NoActionError",
    "client.enrolment": "enroll",
    "client.service": "run",
    "client.status": "status",
    "client.door": "sent",
    "client.events": "find",
    "client.doctor": "examine",
    "server.fleet": "Fleet",
    "server.founding": "init",
    "server.adoption": "adopt",
    "server.service.supervisor": "serve",
    "server.doctor": "examine",
    "server.backup": "backup restore",
    "server.membership": "invite move isolate",
    "server.overview": "listed",
    "server.forecast": "read_run forecast start",
    "server.runs": "listed find follow stop resume",
    "server.retraining": "plan start",
    "server.refinement": "refine",
    "server.dossiers": "validate",
    "server.candidates": "release",
    "server.releases": "export revoke delegate",
    "server.rollout": "start approve pause resume roll_back",
    "server.staging.status": "status",
    "server.staging.reports": "shadow_of",
    "server.subjects": "grant withdraw standing",
    "server.consent_import": "import_sheet",
    "server.erasures": "request run",
    "server.rights.certificates": "issue",
    "simulation.actuators": "identify_log",
    "simulation.inquest": "read_clip hold",
    "simulation.validation": "validate",
    "simulation.robot": "RobotKind",
    "simulation.terrain": "with_height_map",
    "simulation.described.robot": "DescribedRobot",
    "simulation.described.world": "DescribedWorld",
    "simulation.scenarios": "Conditions",
    "privacy.redaction.video": "redact_file",
    "privacy.redaction.files": "redact",
    "privacy.redaction.text": "Scrubber",
    "privacy.redaction.speech": "Transcriber read_audio",
    "lab.demo.story": "demo",
    "lab.sweep": "sweep",
    "lab.audit": "audit",
    "lab.simulate.settings": "read_run",
    "lab.simulate.simulation": "simulate",
    "lab.rollouts": "simulate",
    "strategies.base": "Strategy Round",
    "compliance.exports": "verify_export",
}
# Members that the manual does not show, though it uses the same word for something else.
SAME_WORD = {
    "Examples": "spread",
    "Task": "outputs",
    "PackageWriter": "release",
    "Robot": "contract create door episodes flush install outbox review slots",
    "Fleet": "create key ledger scratch store vault",
    "RunFile": "cohorts plan",
    "Strategy": "local",
    "RobotKind": "curriculum drift fitted home model parameters policies sites world",
    "World": "joints observe place resume signals step steps",
}
# These are private: when one moves, follow it here.
TOML_FILES = {
    "fleet.toml": "covey.server.settings:FleetSettings",
    "robot.toml": "covey.client.settings:RobotSettings",
    "run.toml": "covey.server.training.run_file:RunFile",
    "simulation.toml": "covey.lab.simulate.settings:Simulation",
    "sweep.toml": "covey.lab.sweep:SweepFile",
    "map.toml": "covey.core.importing.mapping:Map",
    "contract.toml": "covey.core.policy.contract:PolicyContract",
    "description.toml": "covey.simulation.described.robot:Description",
    "scenario.toml": "covey.simulation.evidence.suites:ScenarioFile",
}
COMMAND_LINE = "covey.cli.main:app"
CONSOLE = "covey.server.console.app:console"
GATEWAY = "covey.core.protocol.rpc.gateway_pb2:DESCRIPTOR"
FOLDERS = "cli lab server client simulation strategies compliance privacy core"


def surface(root, shown=None):
    """`shown` holds the names of the members to list. Without it, all public ones are listed."""
    return [
        *_python(shown),
        *_commands(typer.main.get_command(resolve_name(COMMAND_LINE)), "covey"),
        *(line for file, at in TOML_FILES.items() for line in _keys(resolve_name(at), file)),
        *_plugins(root),
        *_variables(root),
        *_routes(),
        *_messages(),
    ]


def broken(released, current):
    """Say how `current` fails a program that was written for `released`. Additions are fine."""
    now, faults = dict(map(_parse, current)), []
    for thing, items in map(_parse, released):
        if thing not in now:
            faults.append(f"{thing} is gone")
            continue
        for name, (detail, _) in items.items():
            if name not in now[thing]:
                faults.append(f"{thing}: {name} is gone")
            elif detail and now[thing][name][0] != detail:
                faults.append(f"{thing}: {name} was {detail}, and is {now[thing][name][0]!r}")
        for name, (_, required) in now[thing].items():
            if required and not (name in items and items[name][1]):
                faults.append(f"{thing}: {name} is now required")
    return faults


def _parse(line):
    thing, _, rest = line.partition(":")
    items = {}
    for item in rest.split():
        name, _, detail = item.removesuffix("!").partition("=")
        items[name] = detail, item.endswith("!")
    return thing, items


def _line(thing, items):
    return " ".join([f"{thing}:", *items])


def _item(name, detail="", required=False):
    return name + (f"={detail}" if detail != "" else "") + ("!" if required else "")


def _python(shown):
    for module_name, names in DOCUMENTED.items():
        try:
            module = import_module(f"covey.{module_name}")
        except ModuleNotFoundError:
            continue
        for name in names.split():
            if hasattr(module, name):
                yield from _described(f"{module_name}.{name}", getattr(module, name), shown)


def _described(path, value, shown):
    if isinstance(value, str):
        yield _line(f"constant {path}", [value])
    elif inspect.isfunction(value):
        yield _line(f"call {path}", _arguments(value))
        results = _classes_in(_hints(value).get("return"))
        if fields := sorted({name for kind in results for name in _members(kind, shown)}):
            yield _line(f"result {path}", fields)
    elif inspect.isclass(value) and issubclass(value, Exception):
        yield _line(f"error {path}", [base.__name__ for base in value.__mro__[1:-2]])
    elif inspect.isclass(value) and value.__module__.startswith("covey"):
        members = _members(value, shown)
        abstract = sorted(getattr(value, "__abstractmethods__", ()))
        items = [_item(name, required=name in abstract) for name in sorted({*members, *abstract})]
        yield _line(f"class {path}", items)
        yield _line(f"call {path}", _arguments(value))
        for name in members:
            if inspect.isfunction(method := getattr(value, name, None)):
                yield from _described(f"{path}.{name}", method, shown)
    else:
        yield _line(f"name {path}", [])


def _hints(function):
    try:
        return get_type_hints(function)
    except NameError:  # a type that is imported only for the checker
        return {}


def _arguments(function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters, 1):
        required = parameter.default is parameter.empty
        if parameter.kind is parameter.VAR_POSITIONAL:
            yield _item("*", position)
        elif parameter.kind is parameter.VAR_KEYWORD:
            yield "**"
        elif parameter.kind is parameter.KEYWORD_ONLY:
            yield _item(parameter.name, required=required)
        else:
            yield _item(parameter.name, position, required)


def _members(kind, shown):
    names = set()
    for base in kind.__mro__:
        if base.__module__.startswith("covey"):
            names |= {*vars(base), *inspect.get_annotations(base)}
            if "__init__" in vars(base):
                names |= _set_by(base.__init__)
    special = names & {"__call__", "__enter__"}
    public = {name for name in names if not name.startswith("_") and name != "model_config"}
    if shown is None:
        return sorted(special | public)
    unshown = " ".join(SAME_WORD.get(base.__name__, "") for base in kind.__mro__).split()
    return sorted(special | (public & shown) - set(unshown))


def _set_by(constructor):
    try:
        return set(re.findall(r"\bself\.(\w+)", inspect.getsource(constructor)))
    except (OSError, TypeError):  # Python wrote it
        return set()


def _classes_in(annotation):
    if inspect.isclass(annotation) and not get_origin(annotation):
        return [annotation] if annotation.__module__.startswith("covey") else []
    return [kind for part in get_args(annotation) for kind in _classes_in(part)]


def _commands(command, name):
    items, position = [], 0
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            position += 1
            items.append(_item(f"ARGUMENT{position}", required=parameter.required))
        else:
            flags = parameter.opts + parameter.secondary_opts
            items += [_item(flag, parameter.envvar or "", parameter.required) for flag in flags]
        choices = getattr(parameter.type, "choices", ())
        items += [f"{items[-1].partition('=')[0].rstrip('!')}/{choice}" for choice in choices]
    yield _line(f"command {name}", items)
    for child_name, child in getattr(command, "commands", {}).items():
        yield from _commands(child, f"{name} {child_name}")


def _keys(model, table, above=()):
    items, tables = [], []
    for name, field in model.model_fields.items():
        key = field.alias or name
        items.append(_item(key, required=field.is_required()))
        items += [f"{key}/{choice}" for choice in _choices(field.annotation)]
        for inner in _classes_in(field.annotation):
            if issubclass(inner, BaseModel) and inner not in (*above, model):
                tables.append((inner, f"{table} {key}" if " " not in table else f"{table}.{key}"))
    yield _line(f"toml {table}", items)
    for inner, inner_table in tables:
        # Where a key takes tables of several kinds, each is known by its first key.
        if sum(other == inner_table for _, other in tables) > 1:
            inner_table += f"({next(iter(inner.model_fields))})"
        yield from _keys(inner, inner_table, (*above, model))


def _choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    if inspect.isclass(annotation) and not get_origin(annotation):
        return [member.value for member in annotation] if issubclass(annotation, Enum) else []
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def _source(root):
    files = [file for folder in FOLDERS.split() for file in (root / folder).rglob("*.py")]
    return "\n".join(file.read_text() for file in files)


def _plugins(root):
    declared = tomllib.loads((root / "pyproject.toml").read_text())["project"]["entry-points"]
    for group in sorted(set(re.findall(r'plugins\.\w+\(\s*"(\w+)"', _source(root)))):
        built_in = declared.get(f"covey.{group}", {})
        yield _line(f"entry-points covey.{group}", built_in)
        for name, target in built_in.items():
            plugin = resolve_name(target)
            if inspect.isclass(plugin) and issubclass(plugin, BaseModel):
                yield from _keys(plugin, f"{group}/{name}")


def _variables(root):
    names = set(re.findall(r'"(COVEY_[A-Z_]+)"', _source(root)))
    yield _line("environment", sorted(names - {"COVEY_LINK_SECRET"}))  # between Covey's processes


def _routes():
    with tempfile.TemporaryDirectory() as folder:
        fleet = init(Path(folder) / "fleet")
        document = resolve_name(CONSOLE)(fleet).openapi()
        fleet.database.close()
    schemas = document["components"]["schemas"]
    for path, methods in sorted(document["paths"].items()):
        for method, operation in methods.items():
            items = [
                _item(f"?{parameter['name']}", required=parameter.get("required", False))
                for parameter in operation.get("parameters", ())
                if parameter["in"] == "query"
            ]
            for content in operation.get("requestBody", {}).get("content", {}).values():
                items += [_item(*field) for field in _fields(content["schema"], schemas)]
            route = f"{method.upper()} {re.sub(r'{[^}]*}', '{}', path)}"
            yield _line(f"request {route}", items)
            reply = operation["responses"]["200"]["content"]["application/json"]["schema"]
            if names := [name for name, _, _ in _fields(reply, schemas)]:
                yield _line(f"reply {route}", dict.fromkeys(names))


def _fields(schema, schemas):
    """The fields of an object, and of the items of a page, but no deeper."""
    if "$ref" in schema:
        schema = schemas[schema["$ref"].rpartition("/")[2]]
    for part in [*schema.get("anyOf", ()), *filter(None, [schema.get("items")])]:
        yield from _fields(part, schemas)
    for name, inner in schema.get("properties", {}).items():
        yield name, "", name in schema.get("required", ())
        if name == "items":
            yield from ((f"items.{field}", "", False) for field, _, _ in _fields(inner, schemas))


def _messages():
    file = resolve_name(GATEWAY)
    for service in file.services_by_name.values():
        calls = [
            _item(method.name, f"{method.input_type.name}>{method.output_type.name}")
            for method in service.methods
        ]
        yield _line(f"service {service.full_name}", calls)
    for message in file.message_types_by_name.values():
        items = []
        for field in message.fields:
            scalar = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
            kind = field.message_type.name if field.message_type else scalar
            suffix = "[]" if field.is_repeated else "?" if field.has_presence else ""
            items.append(_item(field.name, f"{field.number},{kind}{suffix}"))
        yield _line(f"message {message.name}", items)


def _shown_by_manual(root):
    """Every word that the manual sets as code, or that an example uses."""
    pages = [root / "README.md", *root.glob("docs/*.md"), *root.glob("examples/**/*.md")]
    code = [
        span
        for page in pages
        if page.name not in ("commands.md", "settings.md")
        for span in re.findall(r"```python.*?```|`[^`\n]+`", page.read_text(), re.DOTALL)
    ]
    for file in [*root.glob("examples/**/*.py"), root / "simulation/robots/arm/robot.py"]:
        code += re.findall(r"(?:\.|def )\w+", file.read_text())
    described_in_words = {"targets", "end_s", "priority", "passed"}
    return set(re.findall(r"\w+", " ".join(code))) | described_in_words


if __name__ == "__main__":
    release = Path(sys.argv[1])
    print(*surface(release, _shown_by_manual(release)), sep="\n")
