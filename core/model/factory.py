"""A torch module that an installed function builds, and its ONNX form.

Only the parameters that require gradients train and travel. Every machine builds the frozen rest
itself, and a hash shows that they all built the same.
"""

import hashlib
import io
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn

from covey.core.episode import OBSERVATION
from covey.core.errors import InputError
from covey.core.policy.contract import PolicyContract
from covey.core.policy.signature import GraphInput, Signature, readable
from covey.core.policy.spec import MAX_PARAMETERS, FactorySpec
from covey.core.runtime import INPUT, OUTPUT
from covey.core.system import plugins
from covey.core.system.plugins import Choice
from covey.core.values import Array

_UNFOLDED = "trained."  # before the name of a parameter that the exporter folded or transposed


def from_factory(
    choice: Choice,
    inputs: Sequence[str] = (OBSERVATION,),
    state: Mapping[str, Tensor] | None = None,
) -> tuple[FactorySpec, Array]:
    """Describe an installed module that takes these channels, and give its first weights.

    `state` replaces them, as in `load_state_dict`. It may leave out what is frozen.
    """
    module = _call(choice)
    digest, count = frozen_sha256(module), sum(map(torch.numel, _trained(module).values()))
    if count > MAX_PARAMETERS:
        raise InputError(
            f"{choice.name} trains {count:,} parameters; the limit is {MAX_PARAMETERS:,}. "
            "Freeze more of it"
        )
    if state is not None:
        _load_state(module, state, choice.name)
        if frozen_sha256(module) != digest:
            raise InputError(
                f"the weights change frozen parameters or buffers of {choice.name}, which robots "
                "build for themselves; make the factory load those from a file"
            )
    spec = FactorySpec(factory=choice, parameters=count, frozen_sha256=digest, inputs=inputs)
    return spec, nn.utils.parameters_to_vector(_trained(module).values()).detach().numpy()


def build_module(spec: FactorySpec) -> nn.Module:
    """A new module, with the factory's own first weights."""
    module = _call(spec.factory)
    count = sum(map(torch.numel, _trained(module).values()))
    if (frozen_sha256(module), count) != (spec.frozen_sha256, spec.parameters):
        raise InputError(
            f"{spec.factory.name} built other frozen weights than the policy was made with; "
            "install the same version of it, and make it load them from a file"
        )
    return module


def frozen_sha256(module: nn.Module) -> str:
    digest, trained = hashlib.sha256(), {id(tensor) for tensor in _trained(module).values()}
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        digest.update(f"{name} {tuple(tensor.shape)}".encode())
        if id(tensor) not in trained:
            digest.update(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def signature_of(spec: FactorySpec, contract: PolicyContract) -> Signature:
    """Its graph takes the raw channels side by side, as its module does."""
    sizes = readable(contract)
    known = [OBSERVATION, *(camera.name for camera in contract.cameras)]
    if unknown := [name for name in spec.inputs if name not in known]:
        raise InputError(
            f"{spec.factory.name} takes {unknown[0]}, and the contract has only {', '.join(known)}"
        )
    shape = 1, sum(sizes[name] for name in spec.inputs)
    inputs = (GraphInput(name=INPUT, shape=shape, reads=spec.inputs),)
    return Signature(inputs=inputs, action=OUTPUT, scaled=False, batched=True)


def traced(spec: FactorySpec, weights: Array, inputs: int, opset: int) -> onnx.ModelProto:
    """The whole module, frozen parts included, in a form from which `weights_in` can read."""
    module, sink = build_module(spec), io.BytesIO()
    trained = _trained(module)
    nn.utils.vector_to_parameters(torch.tensor(weights, dtype=torch.float32), trained.values())
    values = {name: tensor.detach().numpy().copy() for name, tensor in trained.items()}
    with warnings.catch_warnings(action="ignore"):
        try:
            # The tracing exporter: the newer one writes this machine's source paths into the file.
            torch.onnx.export(
                module,
                (torch.zeros(2, inputs),),
                sink,  # type: ignore[arg-type]
                input_names=[INPUT],
                output_names=[OUTPUT],
                dynamic_axes={INPUT: {0: "batch"}, OUTPUT: {0: "batch"}},
                opset_version=opset,
                dynamo=False,
            )
        except Exception as error:  # it runs the user's module
            raise InputError(
                f"{spec.factory.name} cannot be run on {inputs:,} inputs and exported: {error}"
            ) from None
    model = onnx.load_model_from_string(sink.getvalue())
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    for name, value in values.items():
        if name not in stored or not np.array_equal(numpy_helper.to_array(stored[name]), value):
            model.graph.initializer.append(numpy_helper.from_array(value, _UNFOLDED + name))
    return model


def weights_in(spec: FactorySpec, graph: onnx.GraphProto) -> Array:
    """The flat trained weights in an exported graph."""
    stored, parts = {tensor.name: tensor for tensor in graph.initializer}, []
    for name, parameter in _trained(build_module(spec)).items():
        tensor = stored.get(_UNFOLDED + name, stored.get(name))
        if tensor is None or tuple(tensor.dims) != parameter.shape:
            raise InputError(
                f"the file does not hold the parameter {name} of {spec.factory.name}, so it cannot "
                "be trained further; make a new one with `covey policy build`"
            )
        parts.append(numpy_helper.to_array(tensor).ravel())
    return np.concatenate(parts, dtype=np.float32)


def _call(choice: Choice) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module = plugins.call("policies", choice.name, choice.options)
    if not isinstance(module, nn.Module) or not (trained := _trained(module).values()):
        raise InputError(f"{choice.name} must return a torch module with a parameter that trains")
    if any(parameter.dtype != torch.float32 or not parameter.is_cpu for parameter in trained):
        raise InputError(f"{choice.name}: the parameters that train must be float32, on the CPU")
    return module.eval()


def _load_state(module: nn.Module, state: Mapping[str, Tensor], name: str) -> None:
    try:
        keys = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise InputError(f"the weights do not fit {name}: {' '.join(str(error).split())}") from None
    lacking = [key for key in keys.missing_keys if key in _trained(module)]
    if faults := [*(f"lack {key}" for key in lacking), *(f"have {key}" for key in keys[1])]:
        raise InputError(f"the weights do not fit {name}: they {', '.join(faults[:5])}")


def _trained(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
