"""Infer an export's signature from its graph and a contract. Where there is a doubt, stop."""

import re
from dataclasses import dataclass
from math import prod

import numpy as np
from onnx import shape_inference

from covey.core.data.columns import UNKNOWN_HARDWARE
from covey.core.errors import InputError, give
from covey.core.exports import inputs, outputs
from covey.core.exports.graph import REARRANGING, ExportedGraph, Shapes
from covey.core.exports.options import SignatureOptions
from covey.core.policy.contract import RESERVED_NAMES, PolicyContract
from covey.core.policy.signature import (
    EPISODE_STEP,
    WHOLE_OBSERVATION,
    GraphInput,
    RecurrentState,
    Signature,
)
from covey.core.system.files import check
from covey.core.values import Array

_TRIAL_ROBOTS = 3


@dataclass(frozen=True)
class _Roles:
    inputs: Shapes  # those that hold no state
    state: list[RecurrentState]
    action: str
    trial_action: Array


def infer_signature(
    graph: ExportedGraph, contract: PolicyContract, options: SignatureOptions
) -> Signature:
    """Raises `InputError` if the graph does not fit, or could be run in more than one way."""
    roles = _roles(graph, options, contract)
    tensors = inputs.infer_inputs(graph, roles.inputs, options, contract)
    outputs.require_action_fits(roles.action, roles.trial_action, options, contract)
    # A placeholder that Covey 0.1.0 made has the first policy's normaliser as its offsets.
    holds_normaliser = is_placeholder(contract) and bool(contract.observation_offset.any())
    fields = {
        "inputs": tensors,
        "state": roles.state,
        "action": roles.action,
        "scaled": not holds_normaliser if options.scaled is None else options.scaled,
        "batched": not roles.state and _batch_equals_rows(graph, tensors, roles.action),
        "execute": options.execute,
        "ensemble": options.ensemble,
    }
    return check(Signature, fields, "its signature")


def placeholder_contract(
    graph: ExportedGraph, options: SignatureOptions, control_hz: float
) -> tuple[PolicyContract, SignatureOptions]:
    """A contract that says only what the graph shows, and the options in that contract's names."""
    roles = _roles(graph, options, None)
    terms, cameras, reads = {}, [], {}
    for name, shape in roles.inputs.items():
        stated = options.of_input(name)
        layouts = inputs.layouts(shape) if len(shape) > 3 or graph.types[name] is np.uint8 else []
        if stated.reads == (EPISODE_STEP,) or (inputs.is_step(name) and prod(shape) == 1):
            reads[name] = EPISODE_STEP
        elif layouts:
            height, width = inputs.picture_size(shape, stated.layout or layouts[0])
            reads[name] = re.sub(r"[^A-Za-z0-9_.-]", "_", name).lstrip("_.-")[:64]
            if reads[name] in RESERVED_NAMES:
                reads[name] = "camera"
            cameras.append({"name": reads[name], "height": height, "width": width})
        else:
            reads[name], terms[name] = name, prod(shape)
    if len(terms) < 2:
        reads |= dict.fromkeys(terms, WHOLE_OBSERVATION)
        terms = {WHOLE_OBSERVATION: sum(terms.values()) or 1}  # a contract needs a term
    action, choices = roles.trial_action, []
    if action.size == 1 and action.dtype.kind in "iu":
        count = _number_of_choices(graph, roles.action)
        choices = [{"name": str(index), "action": [index]} for index in range(count)]
    actuators = action.size // outputs.actions_in(roles.action, action, options)
    fields = {
        "hardware": UNKNOWN_HARDWARE,
        "control_hz": control_hz,
        "observation": [{"name": name, "offset": [0.0] * size} for name, size in terms.items()],
        "actuators": [{"name": str(index)} for index in range(actuators)],
        "cameras": cameras,
        "choices": choices,
    }
    renamed = {
        name: options.of_input(name).model_copy(update={"reads": (read,)})
        for name, read in reads.items()
    }
    settled = {
        "inputs": options.inputs | renamed,
        "action": roles.action,
        "state": {state.input: state.output for state in roles.state},
    }
    return check(PolicyContract, fields, "its contract"), options.model_copy(update=settled)


def is_placeholder(contract: PolicyContract) -> bool:
    """Whether an import made up this contract, knowing only the network."""
    terms = [term.name for term in contract.observation]
    return contract.hardware == UNKNOWN_HARDWARE and terms == [WHOLE_OBSERVATION]


def _roles(
    graph: ExportedGraph, options: SignatureOptions, contract: PolicyContract | None
) -> _Roles:
    _require_named("input", [*options.inputs, *options.state], list(graph.inputs))
    shapes = inputs.one_robot_shapes(graph, options, contract)
    if any(len(shape) > 8 for shape in shapes.values()):
        raise InputError("an input may have 8 axes; export it with fewer")
    trial = graph.run(graph.sample(shapes, seed=0))
    stated_outputs = [*options.state.values(), *filter(None, [options.action])]
    _require_named("output", stated_outputs, list(trial))
    pairs = outputs.pair_state(graph, shapes, trial, options, contract)
    others = {name: output for name, output in trial.items() if name not in pairs.values()}
    action = outputs.choose_action(graph, shapes, others, options, contract)
    return _Roles(
        inputs={name: shape for name, shape in shapes.items() if name not in pairs},
        state=[
            RecurrentState(input=name, output=pairs[name], shape=shape)
            for name, shape in shapes.items()
            if name in pairs
        ],
        action=action,
        trial_action=trial[action],
    )


def _require_named(kind: str, stated: list[str], names: list[str]) -> None:
    if unknown := [name for name in stated if name not in names]:
        raise InputError(
            f"it has no {kind} {unknown[0]}, only {', '.join(names)}; correct the signature file"
        )


def _batch_equals_rows(graph: ExportedGraph, tensors: tuple[GraphInput, ...], action: str) -> bool:
    for tensor in tensors:
        if graph.inputs[tensor.name][:1] != (None,) or tensor.shape[0] != 1:
            return False
    shapes = {tensor.name: tensor.shape for tensor in tensors}
    feeds = [graph.sample(shapes, seed) for seed in range(_TRIAL_ROBOTS)]
    rows = np.stack([graph.run(feed)[action] for feed in feeds])
    batch = {name: np.concatenate([feed[name] for feed in feeds]) for name in shapes}
    try:
        together = graph.run(batch)[action]
    except InputError:  # a tracing exporter can fix the batch inside a graph that declares it open
        return False
    if rows.shape[1:2] != (1,) or together.shape != rows[:, 0].shape:
        return False
    return bool(np.allclose(together, rows[:, 0], rtol=0, atol=1e-3 * np.abs(rows).max()))


def _number_of_choices(graph: ExportedGraph, action: str) -> int:
    """The number of scores among which the graph takes the greatest."""
    inferred = shape_inference.infer_shapes(graph.model).graph
    shapes = {tensor.name: tensor.type.tensor_type.shape.dim for tensor in inferred.value_info}
    for node in inferred.node:
        if node.op_type == "ArgMax" and action in graph.reached_from(node.output, REARRANGING):
            axes = shapes.get(node.input[0])
            if axes and 1 < axes[-1].dim_value <= 10_000:
                return int(axes[-1].dim_value)
    raise InputError(
        f"its output {action} is the number of a choice",
        give("give a contract that lists the choices with {}", "contract"),
    )
