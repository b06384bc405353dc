"""Give a policy that another tool exported a signature and a contract, as metadata.

The graph is never changed. An import that knows no contract makes one up, and keeps the user's
options in the file. `for_contract` then infers the signature again, so that an export and its
import become the same bytes.
"""

from dataclasses import replace
from math import isclose
from pathlib import Path

import numpy as np
import onnx

from covey.core.data.columns import RATE_TOLERANCE, UNKNOWN_HARDWARE
from covey.core.errors import InputError, prefixed
from covey.core.exports.files import load_joined, parse_model
from covey.core.exports.graph import ExportedGraph, single_step_layer
from covey.core.exports.mjlab import require_same_robot
from covey.core.exports.options import SignatureOptions
from covey.core.exports.signatures import infer_signature, is_placeholder, placeholder_contract
from covey.core.model.graph.choice import trainable_weights
from covey.core.model.onnx_file import from_onnx, to_onnx, with_header
from covey.core.policy.contract import PolicyContract
from covey.core.policy.signature import Signature
from covey.core.policy.spec import MlpSpec, Policy
from covey.core.runtime import METADATA_KEY, PolicyHeader, PolicyRuntime
from covey.core.system.files import check, claim_folder, parse, read_toml, write_atomically
from covey.core.values import Value, without_none

_USUAL_HZ = 50.0
_CHUNK_OPTIONS = {"execute", "ensemble"}
_OPTIONS_KEY = "covey_options"  # in an import whose contract is made up


class ImportedPolicy(Value):
    inputs: int  # values in the observation
    outputs: int  # actuators, or choices
    discrete: bool
    chunk: int
    cameras: tuple[str, ...]
    signature: Signature
    trainable: dict[str, tuple[int, ...]]  # the shape of each tensor that can train
    cannot_train: str | None  # the reason
    max_error: float | None  # of the interpreter that trains it, against onnxruntime
    policy: Path
    warnings: tuple[str, ...]


def import_policy(
    path: Path,
    out: Path,
    control_hz: float = _USUAL_HZ,
    *,
    contract: Path | None = None,
    signature: Path | None = None,
    execute: int | None = None,
    ensemble: float | None = None,
) -> ImportedPolicy:
    """Work out how to run an ONNX export, and write it as one file that says so.

    Writes policy.onnx into `out`, a new or empty folder. `control_hz` is the rate at which it runs,
    unless a `contract` file is given. The TOML file `signature` settles what the graph leaves in
    doubt. `execute` and `ensemble` say how to run its chunks. Raises `InputError` if it does not
    run, or could be run in more than one way.

        import_policy(Path("exported.onnx"), Path("imported"), control_hz=50).max_error
    """
    claim_folder(out, create=False)
    stated = read_toml(SignatureOptions, signature) if signature else SignatureOptions()
    fields = stated.model_dump(exclude_defaults=True)
    fields |= without_none(execute=execute, ensemble=ensemble)
    options = check(SignatureOptions, fields, "the options")
    wanted = read_toml(PolicyContract, contract) if contract else None
    with prefixed(path):
        data = _imported(load_joined(path), options, control_hz, wanted)
        runtime = PolicyRuntime(data)
    trainable, cannot_train, error = _training(data)
    write_atomically(out / "policy.onnx", data)
    own = runtime.header.contract
    return ImportedPolicy(
        inputs=own.observation_size,
        outputs=len(own.choices) or len(own.actuators),
        discrete=bool(own.choices),
        chunk=runtime.chunk,
        cameras=[camera.name for camera in runtime.cameras],
        trainable=trainable,
        cannot_train=cannot_train,
        max_error=error,
        signature=runtime.signature,
        policy=out.absolute() / "policy.onnx",
        warnings=export_warnings(data),
    )


def for_contract(contract: PolicyContract, data: bytes, name: object) -> bytes:
    """Give any ONNX policy exactly this contract, and a signature if it needs one.

    Raises `InputError`, beginning with `name`, if the policy does not fit or is another robot's.
    """
    with prefixed(name):
        model = parse_model(data)
        header, options = _header(model), _stored_options(model)
        if header is None or options is not None:
            return _with_inferred(model, contract, options or SignatureOptions())
        if header.contract == contract:
            return _tried(data)
        if header.contract.differences(contract):
            _require_unclaimed(header.contract, contract)
            if isinstance(header.architecture, MlpSpec):
                return to_onnx(_with_scales_folded(from_onnx(data), contract))
            _require_same_actions(header.contract, contract)
            if header.signature and not is_placeholder(header.contract):
                _require_same_rate_and_joints(header.contract, contract)
        return _tried(with_header(model, header.model_copy(update={"contract": contract})))


def export_warnings(data: bytes) -> tuple[str, ...]:
    """Signs that a policy from `for_contract` was exported wrongly, though it runs."""
    model = parse_model(data)
    header = _header(model)
    if header and header.signature and header.signature.state:
        return ()
    if not (layer := single_step_layer(model)):
        return ()
    return (
        f"its {layer} forgets everything at each step, since the graph has no state among its "
        'inputs and outputs; export it again as in "Exporting from torch" in docs/policies.md',
    )


def stated_contract(data: bytes, name: object) -> PolicyContract | None:
    """The contract in a policy's file, unless it has none or an import made that up."""
    with prefixed(name):
        model = parse_model(data)
        header = _header(model)
        if header is None or _stored_options(model) is not None or is_placeholder(header.contract):
            return None
        return header.contract


def own_contract(data: bytes, name: object) -> PolicyContract:
    """The contract in a policy's file, or else the one that an import would make up for it."""
    with prefixed(name):
        model = parse_model(data)
        if header := _header(model):
            return header.contract
        return placeholder_contract(ExportedGraph(model), SignatureOptions(), _USUAL_HZ)[0]


def _with_scales_folded(policy: Policy, contract: PolicyContract) -> Policy:
    """A perceptron that Covey 0.1.0 imported takes raw values, so its normaliser has to scale."""
    old, architecture = policy.contract, policy.architecture
    assert isinstance(architecture, MlpSpec)
    if contract.choices or any(term.clip for term in contract.observation):
        raise InputError(
            "it was rebuilt as a perceptron, which cannot clip a term or make a choice as the "
            "contract does; give the original export"
        )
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


def _imported(
    model: onnx.ModelProto,
    options: SignatureOptions,
    control_hz: float,
    contract: PolicyContract | None,
) -> bytes:
    header, stored = _header(model), _stored_options(model)
    if header and stored is None:
        data = _with_chunk_options(model, header, options)
        return for_contract(contract, data, "with that contract") if contract else data
    if stored:
        given = options.model_fields_set
        if given & _CHUNK_OPTIONS:  # each replaces the other
            given = given | _CHUNK_OPTIONS
        options = stored.model_copy(update={key: getattr(options, key) for key in given})
    if contract:
        return _with_inferred(model, contract, options)
    graph = ExportedGraph(model)
    made_up, renamed = placeholder_contract(graph, options, control_hz)
    signature = infer_signature(graph, made_up, renamed)
    _remove_metadata(model)
    model.metadata_props.add(key=_OPTIONS_KEY, value=options.model_dump_json(exclude_defaults=True))
    return _tried(with_header(model, PolicyHeader(format=2, contract=made_up, signature=signature)))


def _training(data: bytes) -> tuple[dict[str, tuple[int, ...]], str | None, float | None]:
    """The tensors that can train, the reason if none can, and the interpreter's largest error."""
    try:
        shapes = {weight.name: weight.shape for weight in trainable_weights(data)}
        from covey.core.model.graph.parity import max_error  # which loads torch

        error = max_error(data)
    except InputError as refusal:
        return {}, str(refusal), None
    if not np.isfinite(error):
        return {}, "its actions for random observations are not finite", None
    return shapes, None, error


def _with_chunk_options(
    model: onnx.ModelProto, header: PolicyHeader, options: SignatureOptions
) -> bytes:
    """A file that has a signature keeps it, but for how its chunks are executed."""
    if not options.model_fields_set:
        return _tried(model.SerializeToString())
    if header.signature is None or options.model_fields_set - _CHUNK_OPTIONS:
        raise InputError("it already says how it runs; give these options with the original export")
    fields = header.signature.model_dump() | options.model_dump(include=_CHUNK_OPTIONS)
    signature = check(Signature, fields, "its signature")
    return _tried(with_header(model, header.model_copy(update={"signature": signature})))


def _with_inferred(
    model: onnx.ModelProto, contract: PolicyContract, options: SignatureOptions
) -> bytes:
    require_same_robot(_metadata(model), contract, options.joints)
    _remove_metadata(model)
    signature = infer_signature(ExportedGraph(model), contract, options)
    return _tried(
        with_header(model, PolicyHeader(format=2, contract=contract, signature=signature))
    )


def _tried(data: bytes) -> bytes:
    """Refuse a file whose graph, signature and contract do not fit together."""
    runtime = PolicyRuntime(data)
    if runtime.chunk == 1 and runtime.signature.ensemble is not None:
        raise InputError("it gives one action at a time, so there are no chunks to ensemble")
    return data


def _metadata(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def _header(model: onnx.ModelProto) -> PolicyHeader | None:
    text = _metadata(model).get(METADATA_KEY)
    return None if text is None else parse(PolicyHeader, text, "its metadata")


def _stored_options(model: onnx.ModelProto) -> SignatureOptions | None:
    text = _metadata(model).get(_OPTIONS_KEY)
    return None if text is None else parse(SignatureOptions, text, "its metadata")


def _remove_metadata(model: onnx.ModelProto) -> None:
    """Take out what an import added."""
    for entry in list(model.metadata_props):
        if entry.key in (METADATA_KEY, _OPTIONS_KEY):
            model.metadata_props.remove(entry)


def _require_unclaimed(own: PolicyContract, wanted: PolicyContract) -> None:
    """Refuse to replace a contract that describes a robot."""
    # Two datasets that name no robot both give "unknown", and may still differ in their joints.
    if is_placeholder(own) or own.hardware == UNKNOWN_HARDWARE != wanted.hardware:
        return
    raise InputError(
        f"its contract is not that of {wanted.hardware} (they differ in "
        f"{', '.join(own.differences(wanted))}); use a policy for this robot, or give the original "
        "export"
    )


def _require_same_actions(own: PolicyContract, wanted: PolicyContract) -> None:
    """Or one action might pass for a chunk of shorter ones."""
    sizes = [len(contract.choices) or len(contract.actuators) for contract in (own, wanted)]
    if sizes[0] != sizes[1]:
        raise InputError(
            f"it gives {sizes[0]} values for an action, and the contract has {sizes[1]}; "
            "use a policy for this robot"
        )


def _require_same_rate_and_joints(own: PolicyContract, wanted: PolicyContract) -> None:
    """A contract that names no robot may still state these."""
    if not isclose(own.control_hz, wanted.control_hz, rel_tol=RATE_TOLERANCE):
        raise InputError(
            f"it runs at {own.control_hz:g} Hz, and the contract at {wanted.control_hz:g} Hz; "
            "use a policy for this robot"
        )
    ours, theirs = ([actuator.name for actuator in side.actuators] for side in (own, wanted))
    if ours != theirs and sorted(ours) == sorted(theirs):
        raise InputError(
            f"its joints are in the order {', '.join(ours)}, and the contract has another; "
            "train it with the contract's order"
        )
