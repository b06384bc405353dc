"""Decide which outputs of an export are recurrent state, and which one is the action."""

import re
from collections.abc import Callable, Mapping
from math import prod

import numpy as np

from covey.core.errors import InputError
from covey.core.exports.graph import REARRANGING, ExportedGraph, Shapes, words
from covey.core.exports.inputs import is_observation, is_step, layouts, named_part
from covey.core.exports.options import SignatureOptions, settle_with
from covey.core.policy.contract import PolicyContract, Term
from covey.core.policy.signature import readable
from covey.core.values import Array

Outputs = Mapping[str, Array]  # of one trial
_DIRECTIONS = frozenset(
    {"in", "input", "prev", "previous", "past", "last", "old", "initial", "init", "current"}
    | {"out", "output", "next", "new", "present", "updated", "final"}
)
_ACTIONS = {"action", "actions", "act"}
_MEANS = {"mu", "mus", "mean", "means", "loc", "logits"}
_STATISTICS = {"value", "values", "log", "logstd", "logp", "logprob", "std", "sigma", "shape"}
_RANDOM = "Random", "Multinomial", "Bernoulli"


def pair_state(
    graph: ExportedGraph,
    shapes: Shapes,
    outputs: Outputs,
    options: SignatureOptions,
    contract: PolicyContract | None,
) -> dict[str, str]:
    """The output that feeds each input of recurrent state."""
    pairs = dict(options.state)

    def add_pairs(belong_together: Callable[[str, str], bool]) -> None:
        inputs = [name for name in shapes if name not in pairs and not options.of_input(name).reads]
        free = [name for name in outputs if name not in (*pairs.values(), options.action)]
        matches = [
            (name, output)
            for name in inputs
            for output in free
            if outputs[output].size == prod(shapes[name])
            and not _is_action(output)
            and belong_together(name, output)
        ]
        unique = {
            name: output
            for name, output in matches
            if sum(name == other[0] or output == other[1] for other in matches) == 1
        }
        if len(pairs) + len(unique) < min(len(shapes), len(outputs)):
            pairs.update(unique)

    def by_name(name: str, output: str) -> bool:
        return bool(_stem(name)) and _stem(name) == _stem(output) and not is_observation(name)

    def by_shape(name: str, output: str) -> bool:
        if outputs[output].shape != shapes[name] or is_observation(name) or is_step(name):
            return False
        return not _STATISTICS & set(words(output)) and not _may_read(name, shapes, contract)

    add_pairs(by_name)
    add_pairs(lambda name, output: output in _carried_to(graph, name))
    add_pairs(by_shape)
    if contract:
        others = [shape for name, shape in shapes.items() if name not in pairs]
        fed = sum(prod(shape) for shape in others if not layouts(shape))
        if fed < contract.observation_size:
            _require_no_terms(pairs, shapes, options, contract)
    return pairs


def choose_action(
    graph: ExportedGraph,
    shapes: Shapes,
    outputs: Outputs,
    options: SignatureOptions,
    contract: PolicyContract | None,
) -> str:
    """`outputs` are those that hold no recurrent state."""
    if options.action is not None:
        return options.action
    if not outputs:
        raise InputError("none of its outputs is a tensor of numbers that could be the action")
    names = list(outputs)
    if len(names) == 1 or _is_from_stable_baselines(outputs):
        return names[0]
    random = [node for node in graph.model.graph.node if node.op_type.startswith(_RANDOM)]
    sampled = graph.reached_from(output for node in random for output in node.output)
    again = graph.run(graph.sample(shapes, seed=1))
    preferences: list[Callable[[str], bool]] = [
        lambda name: not _STATISTICS & set(words(name)),
        lambda name: _is_action(name) or bool(_MEANS & set(words(name))),
        lambda name: name not in sampled,
        lambda name: "deterministic" in words(name),
        lambda name: contract is not None and _fits(outputs[name], contract),
        lambda name: " ".join(words(name)) in _ACTIONS,
        _is_action,
        lambda name: _is_index(outputs[name]) or not np.array_equal(outputs[name], again[name]),
    ]
    for is_preferred in preferences:
        names = list(filter(is_preferred, names)) or names
    first, *others = (outputs[name] for name in names)
    is_actor_and_critic = first.size > 1 and all(other.size == 1 for other in others)
    if others and not (is_actor_and_critic and contract is None):
        raise InputError(
            f"any of its outputs {', '.join(names)} could be the action", settle_with("set action")
        )
    return names[0]


def actions_in(name: str, output: Array, options: SignatureOptions) -> int:
    """The length of its chunk. Only a shape of [1, steps, actuators] says that it is one."""
    if options.chunk:
        if output.size % options.chunk:
            raise InputError(f"its {output.size} values are no chunk of {options.chunk} actions")
        return options.chunk
    if output.ndim == 0 or output.size == output.shape[-1]:
        return 1
    if output.ndim == 3 and len(output) == 1:
        return int(output.shape[1])
    raise InputError(
        f"its output {name} has shape {list(output.shape)}, which may be a batch or a chunk",
        settle_with("export it for one robot, or set chunk"),
    )


def require_action_fits(
    name: str, output: Array, options: SignatureOptions, contract: PolicyContract
) -> None:
    if contract.choices:
        return  # the runtime's own check leaves no doubt
    if _is_index(output):
        raise InputError(
            f"its output {name} is the number of a choice, and the contract has no choices; "
            "use a policy for this robot, or list them in the contract"
        )
    actuators = len(contract.actuators)
    width = output.size // actions_in(name, output, options)
    if width == actuators:
        return
    cause = f"its output {name} gives {width} values, and the contract has {actuators} actuators"
    if width % actuators or width < output.size or not width:
        raise InputError(f"{cause}; use a policy for this robot, or correct the actuators")
    raise InputError(
        f"{cause}. If they are a mean and a deviation, export only the mean",
        settle_with(f"if they are a chunk, set chunk = {width // actuators}"),
    )


def _require_no_terms(
    pairs: Mapping[str, str], shapes: Shapes, options: SignatureOptions, contract: PolicyContract
) -> None:
    """Beside a term `state`, the output `next_state` may be a prediction and not a memory."""
    for name, output in pairs.items():
        term = named_part(name, contract)
        if (
            name not in options.state
            and isinstance(term, Term)
            and term.width == prod(shapes[name])
        ):
            raise InputError(
                f"its input {name} may read the term {term.name}, or be state from {output}",
                settle_with(f'set inputs."{name}".reads, or state."{name}",'),
            )


def _stem(name: str) -> tuple[str, ...]:
    stem = tuple(word for word in words(name) if word not in _DIRECTIONS)
    if all(word.isdigit() for word in stem):
        return ()
    if short := re.fullmatch(r"([hc])[0nxt]", "".join(stem)):  # h0 and hn, as in torch's manual
        return (short[1],)
    return stem


def _carried_to(graph: ExportedGraph, name: str) -> set[str]:
    """The tensors that hold the final state of the recurrent layers that start from this input."""
    start = graph.reached_from([name], REARRANGING)
    finals = [
        final
        for node in graph.readers(start)
        if node.op_type in ("LSTM", "GRU", "RNN")
        for initial, final in zip(node.input[5:7], node.output[1:], strict=False)
        if initial in start and final
    ]
    return graph.reached_from(finals, REARRANGING)


def _may_read(name: str, shapes: Shapes, contract: PolicyContract | None) -> bool:
    """Whether an input could as well be a part of the observation."""
    if contract is None:
        return len(shapes[name]) < 3 and not {"h", "hidden", "state", "states"} & set(words(name))
    other_sizes = [prod(shapes[other]) for other in shapes if other != name]
    if named_part(name, contract):
        return True
    if contract.observation_size in other_sizes:
        return False
    return prod(shapes[name]) in readable(contract).values()


def _is_action(name: str) -> bool:
    return bool(_ACTIONS & set(words(name))) and not _STATISTICS & set(words(name))


def _is_index(output: Array) -> bool:
    return output.size == 1 and output.dtype.kind in "iu"


def _is_from_stable_baselines(outputs: Outputs) -> bool:
    """An actor-critic exported whole gives the action, a value [1, 1] and a log probability [1]."""
    shapes = [output.shape for output in outputs.values()]
    return shapes[1:] == [(1, 1), (1,)] and not any(map(_is_action, list(outputs)[1:]))


def _fits(output: Array, contract: PolicyContract) -> bool:
    if contract.choices:
        return _is_index(output) or output.size == len(contract.choices)
    return bool(np.atleast_1d(output).shape[-1] == len(contract.actuators))
