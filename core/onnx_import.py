"""Turn a perceptron that another tool exported to ONNX into a policy that can train.

Between two activations, any run of linear operators is one affine map. So the graph is read by
following each tensor as an affine function of the last activation.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from covey.core.data.columns import UNKNOWN_HARDWARE
from covey.core.errors import InputError, RefusedError, prefixed
from covey.core.inference.session import open_session
from covey.core.model.onnx_file import OPERATORS, from_onnx, require_one_file, to_onnx
from covey.core.policy.contract import Actuator, PolicyContract, Term
from covey.core.policy.spec import Activation, MlpSpec, Policy
from covey.core.runtime import METADATA_KEY, PolicyRuntime
from covey.core.system.files import check, claim_folder, write_atomically
from covey.core.values import Array, Value

TOLERANCE = 1e-4
MAX_BYTES = 2**28
_SAMPLES = 256
_USUAL_HZ = 50.0
_ONLY_TERM = "observation"
_ACTIVATIONS = {operator: name for name, operator in OPERATORS.items()}
_DEFAULT_ALPHAS = {"Elu": 1.0, "LeakyRelu": 0.01}
_RESHAPING = {"Identity", "Cast", "Dropout", "Flatten", "Reshape", "Squeeze", "Unsqueeze"}
_FOLDED = _RESHAPING | {"Constant", "Add", "Sub", "Mul", "Div", "Sqrt", "Reciprocal", "Transpose"}


class ImportedPolicy(Value):
    inputs: int
    outputs: int
    max_error: float  # against onnxruntime on the original file
    architecture: str
    policy: Path


@dataclass(frozen=True, eq=False)
class _Tensor:
    """`weight @ x + bias`, where x is the last activation's output, or else the graph's input."""

    weight: Array  # [width, x], or just [width] while it is diagonal
    bias: Array
    normaliser: tuple[Array, Array] | None = None  # scale and shift before the first layer
    layers: tuple[tuple[Array, Array], ...] = ()
    activations: tuple[Activation, ...] = ()
    limit: float | None = None

    def through(self, matrix: Array) -> "_Tensor":
        if self.normaliser is None:
            normaliser = self.weight, self.bias
            return replace(self, weight=matrix, bias=np.zeros(len(matrix)), normaliser=normaliser)
        weight = matrix * self.weight if self.weight.ndim == 1 else matrix @ self.weight
        return replace(self, weight=weight, bias=matrix @ self.bias)

    def scaled(self, scale: Array | float, shift: Array | float = 0.0) -> "_Tensor":
        scale, shift = (
            np.broadcast_to(np.squeeze(factor), self.bias.shape) for factor in (scale, shift)
        )
        return replace(self, weight=(self.weight.T * scale).T, bias=self.bias * scale + shift)

    def columns(self, chosen: Array | slice) -> "_Tensor":
        return self.through(np.eye(len(self.bias))[chosen])

    def activated(self, activation: Activation) -> "_Tensor":
        if self.weight.ndim == 1:
            raise ValueError("it does not follow a linear layer")
        return replace(
            self,
            weight=np.ones_like(self.bias),
            bias=np.zeros_like(self.bias),
            layers=(*self.layers, (self.weight, self.bias)),
            activations=(*self.activations, activation),
        )


@dataclass(frozen=True)
class _Sigmoid:
    of: _Tensor


def import_policy(path: Path, out: Path, control_hz: float = _USUAL_HZ) -> ImportedPolicy:
    """Convert a perceptron that another tool exported to ONNX into a policy that Covey can train.

    Writes policy.onnx into `out`, a new or empty folder, and returns its sizes and its largest
    difference from the original. `control_hz` is the rate at which it runs. Raises `InputError` for
    a graph that is no perceptron, and `RefusedError` if the difference exceeds `TOLERANCE`.

        import_policy(Path("exported.onnx"), Path("imported"), control_hz=50).max_error
    """
    claim_folder(out, create=False)
    with prefixed(path):
        policy, worst = _convert(_load(path), control_hz)
    write_atomically(out / "policy.onnx", to_onnx(policy))
    architecture = policy.architecture
    sizes = "-".join(map(str, (architecture.inputs, *architecture.hidden, architecture.outputs)))
    squash = ", then tanh" if architecture.squash else ""
    return ImportedPolicy(
        inputs=architecture.inputs,
        outputs=architecture.outputs,
        max_error=worst,
        architecture=f"{sizes}, {architecture.activation}{squash}",
        policy=out.absolute() / "policy.onnx",
    )


def import_if_raw(data: bytes) -> bytes:
    """Give the file that `import_policy` would write, or the same file if Covey wrote it."""
    try:
        model = onnx.load_model_from_string(data)
    except Exception as error:  # protobuf's and onnx's errors share no base class
        raise InputError(f"not a valid ONNX file ({error}); export it again") from None
    require_one_file(model.graph)
    if any(entry.key == METADATA_KEY for entry in model.metadata_props):
        return data
    return to_onnx(_convert(model, _USUAL_HZ)[0])


def is_placeholder(contract: PolicyContract) -> bool:
    """Whether an import made up this contract, knowing only the network."""
    terms = [term.name for term in contract.observation]
    return contract.hardware == UNKNOWN_HARDWARE and terms == [_ONLY_TERM]


def for_contract(contract: PolicyContract, data: bytes, name: object) -> bytes:
    """Give a user's ONNX file a robot's contract, importing it first. Errors begin with `name`."""
    with prefixed(name):
        imported = import_if_raw(data)
        own = PolicyRuntime(imported).header.contract
        if own == contract:
            return imported
        _require_unclaimed(own, contract)
        return to_onnx(under(from_onnx(imported), contract))


def under(policy: Policy, contract: PolicyContract) -> Policy:
    """An imported policy, with the terms' offsets and scales put before its own normaliser."""
    old, architecture = policy.contract, policy.architecture
    if old == contract:
        return policy
    _require_unclaimed(old, contract)
    sizes = contract.observation_size, len(contract.actuators)
    if (architecture.inputs, architecture.outputs) != sizes:
        raise InputError(
            f"it takes {architecture.inputs} values and gives {architecture.outputs}, and the "
            f"contract has {sizes[0]} and {sizes[1]}; use a policy for this robot, or correct the "
            "contract's terms or actuators"
        )
    if (old.action_limit or np.inf) < (contract.action_limit or np.inf):
        raise InputError(
            f"it clips its actions; set the contract's action_limit to {old.action_limit}, "
            "or export it without the clip"
        )
    if is_placeholder(contract):  # its offsets are another policy's normaliser
        return replace(policy, contract=contract)
    scale = contract.observation_scale
    offset = contract.observation_offset + architecture.input_offset / scale
    normaliser = {
        "input_offset": tuple(offset.tolist()),
        "input_scale": tuple((scale * architecture.input_scale).tolist()),
    }
    return replace(
        policy, contract=contract, architecture=architecture.model_copy(update=normaliser)
    )


def _require_unclaimed(own: PolicyContract, wanted: PolicyContract) -> None:
    """Refuse to replace a contract that describes a robot."""
    # Two datasets that name no robot both give "unknown", and may still differ in their joints.
    if is_placeholder(own) or own.hardware == UNKNOWN_HARDWARE != wanted.hardware:
        return
    fields = PolicyContract.model_fields
    differences = ", ".join(key for key in fields if getattr(own, key) != getattr(wanted, key))
    raise InputError(
        f"its contract is not that of {wanted.hardware} (they differ in {differences}); "
        "use a policy for this robot, or import the original file again"
    )


def _convert(model: onnx.ModelProto, control_hz: float) -> tuple[Policy, float]:
    """The policy, and its largest error against onnxruntime on the original."""
    session = open_session(model.SerializeToString())
    policy = _policy(_trace(model, session), control_hz)
    architecture = policy.architecture
    # Inputs of the sizes that the normaliser expects.
    spread = 1 / np.array([scale or 1.0 for scale in architecture.input_scale])
    noise = np.random.default_rng(0).standard_normal((_SAMPLES, architecture.inputs))
    samples = (architecture.input_offset + spread * noise).astype(np.float32)
    (entry,), worst = session.get_inputs(), 0.0
    batch = [dimension if isinstance(dimension, int) else 1 for dimension in entry.shape]
    for sample, imported in zip(samples, PolicyRuntime(to_onnx(policy))(samples), strict=True):
        expected = session.run(None, {entry.name: np.broadcast_to(sample, batch).copy()})[0]
        same_size = expected.shape[-1] == len(imported)
        worst = np.maximum(worst, np.abs(expected - imported).max() if same_size else np.inf)
    if not worst <= TOLERANCE:
        raise RefusedError(f"the import differs from it by {worst:.2g}; nothing was written")
    return policy, worst


def _load(path: Path) -> onnx.ModelProto:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"larger than {MAX_BYTES:,} bytes")
    try:
        return onnx.load(path, format="protobuf")
    except Exception as error:  # protobuf's and onnx's errors share no base class
        raise InputError(f"not a whole ONNX model ({error}); export it again") from None


def _trace(model: onnx.ModelProto, session: Any) -> _Tensor:
    graph, opsets = model.graph, {opset.domain: opset.version for opset in model.opset_import}
    known = _FOLDED | _ACTIVATIONS.keys() | {"Gemm", "MatMul", "Sigmoid", "Split", "Slice", "Clip"}
    if unknown := [node.op_type for node in graph.node if node.op_type not in known]:
        raise InputError(
            f"Covey cannot import {', '.join(dict.fromkeys(unknown))}; "
            "install the policy as a torch module through a factory instead"
        )
    entry, *others = session.get_inputs() or [None]
    width = entry.shape[-1] if entry and entry.shape else None
    if others or not isinstance(width, int) or entry.type != "tensor(float)":
        raise InputError("a policy needs one float32 input, of a fixed width")
    values: dict[str, Any] = {
        initializer.name: numpy_helper.to_array(initializer) for initializer in graph.initializer
    }
    values[entry.name] = _Tensor(np.ones(width), np.zeros(width))
    for node in graph.node:
        operands = {name: values[name] for name in node.input if name}
        try:
            if all(isinstance(value, np.ndarray) for value in operands.values()):
                results = ReferenceEvaluator(node, opsets=opsets).run(None, operands)
            else:
                results = _apply(node, [operands.get(name) for name in node.input])
        except (ValueError, TypeError, AttributeError, IndexError) as error:
            cause = error if isinstance(error, ValueError) else "it is used in another way"
            raise InputError(f"Covey cannot import this {node.op_type}: {cause}") from None
        values.update(zip(node.output, results, strict=False))
    if not isinstance(result := values[graph.output[0].name], _Tensor) or not result.normaliser:
        raise InputError("its first output is not that of a perceptron, or is a Sigmoid")
    return result


def _apply(node: onnx.NodeProto, inputs: list[Any]) -> list[Any]:
    operator, (x, *rest) = node.op_type, inputs
    options = {
        attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute
    }
    if operator in _RESHAPING:
        return [x]
    if any(isinstance(operand, _Tensor) and operand.limit for operand in inputs):
        raise ValueError("it follows a Clip, which only the output may have")
    if operator in _ACTIVATIONS:
        alpha = _DEFAULT_ALPHAS.get(operator)
        if alpha and not np.isclose(options.get("alpha", alpha), alpha):
            raise ValueError(f"its alpha is not {alpha}")
        return [x.activated(_ACTIVATIONS[operator])]
    match operator:
        case "Sigmoid":
            return [_Sigmoid(x)]
        case "Add" | "Sub" | "Mul" | "Div":
            return [_arithmetic(operator, x, rest[0])]
        case "Gemm" | "MatMul" if not options.get("transA"):
            matrix = (rest[0] if options.get("transB") else rest[0].T).astype(np.float64)
            bias = rest[1] if len(rest) > 1 and rest[1] is not None else 0.0
            return [
                x.through(matrix).scaled(options.get("alpha", 1), options.get("beta", 1) * bias)
            ]
        case "Split":
            width, parts = len(x.bias), len(node.output)
            ends = np.cumsum(
                rest[0] if rest else options.get("split", [-(-width // parts)] * parts)
            )
            return [x.columns(part) for part in np.split(np.arange(width), ends[:-1])]
        case "Slice" if rest:
            steps = rest[3][-1] if len(rest) > 3 else 1
            return [x.columns(slice(rest[0][-1], rest[1][-1], steps))]
        case "Clip":
            low, high = rest or (options["min"], options["max"])
            if low is None or high is None or low != -high:
                raise ValueError("its bounds are not symmetric")
            return [replace(x, limit=float(high))]
    raise ValueError("it is used in another way")


def _arithmetic(operator: str, left: Any, right: Any) -> _Tensor:
    for x, other in (left, right), (right, left):
        if operator == "Mul" and isinstance(other, _Sigmoid) and other.of is x:
            return _Tensor.activated(x, "silu")
        if isinstance(x, _Tensor) and isinstance(other, np.ndarray):
            constant, first = other.astype(np.float64), x is left
            if operator == "Sub":
                return x.scaled(1.0, -constant) if first else x.scaled(-1.0, constant)
            if operator == "Add":
                return x.scaled(1.0, constant)
            if operator == "Mul" or first:
                return x.scaled(constant if operator == "Mul" else 1 / constant)
    raise ValueError("it joins two branches, as a perceptron does not")


def _policy(result: _Tensor, control_hz: float) -> Policy:
    assert result.normaliser is not None
    layers, activations, output_scale = list(result.layers), result.activations, 1.0
    if squash := result.weight.ndim == 1:  # the graph ends in an activation
        (*hidden, last), output_scale = activations, result.weight[0]
        if last != "tanh" or result.bias.any() or (result.weight != output_scale).any():
            raise InputError("the last layer may be followed only by Tanh, and by one scale")
        activations = tuple(hidden)
    else:
        layers.append((result.weight, result.bias))
    if len(set(activations)) > 1:
        raise InputError(f"it mixes the activations {', '.join(sorted(set(activations)))}")
    scale, shift = result.normaliser
    offset = -shift / np.where(scale == 0, np.inf, scale)
    layers[0] = layers[0][0], layers[0][1] + layers[0][0] @ (shift + scale * offset)
    fields = {
        "input_offset": tuple(offset),
        "input_scale": tuple(scale),
        "hidden": [len(bias) for _, bias in layers[:-1]],
        "outputs": len(layers[-1][1]),
        "output_scale": output_scale,
        "activation": activations[0] if activations else "silu",
        "squash": squash,
    }
    architecture = check(MlpSpec, fields, "its network")
    contract = {
        "hardware": UNKNOWN_HARDWARE,
        "control_hz": control_hz,
        "observation": [Term(name=_ONLY_TERM, offset=architecture.input_offset)],
        "actuators": [Actuator(name=str(index)) for index in range(architecture.outputs)],
        "action_limit": result.limit,
    }
    weights = np.concatenate([part.ravel() for layer in layers for part in layer], dtype=np.float32)
    return Policy(check(PolicyContract, contract, "its contract"), architecture, weights)
