"""Any policy as something to train: a flat vector of weights, and a frozen rest."""

import hashlib
import io
import warnings
from functools import lru_cache
from itertools import takewhile

import numpy as np
import onnx
import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from covey.core.errors import InputError
from covey.core.model.graph.module import GraphModule
from covey.core.model.mlp import Mlp
from covey.core.model.onnx_file import OPSET, with_header
from covey.core.policy.contract import PolicyContract
from covey.core.policy.spec import MAX_PARAMETERS, FactorySpec, GraphSpec, MlpSpec, ModelSpec
from covey.core.runtime import INPUT, OUTPUT, PolicyHeader
from covey.core.system import plugins
from covey.core.system.plugins import Choice
from covey.core.values import Array

_SPEC: TypeAdapter[ModelSpec] = TypeAdapter(ModelSpec)
_ENCODING_BATCH = 32


class Model:
    """The module always runs in evaluation mode, so that no buffer learns past the noise.

    The frozen layers at the front of a graph or an `nn.Sequential` run once for each example, and
    not in each round. They are `front`, and `rest` takes what they give.
    """

    def __init__(self, module: nn.Module, loss_scale: float = 1.0) -> None:
        self.module = module.eval()
        self.loss_scale = loss_scale
        self.trained = _trained(module)
        flat = nn.utils.parameters_to_vector(self.trained).detach()
        nn.utils.vector_to_parameters(flat, self.trained)  # they are now views of it
        self._flat: Array = flat.numpy()
        self.front, self.rest = _halves(module)

    def weights(self) -> Array:
        return self._flat.copy()

    def load(self, weights: Array) -> None:
        self._flat[:] = weights

    def encode(self, inputs: Array) -> Tensor:
        with torch.no_grad():
            batches = torch.split(torch.tensor(inputs, dtype=torch.float32), _ENCODING_BATCH)
            return torch.cat([self.front(batch) for batch in batches])

    def __call__(self, encoded: Tensor) -> Tensor:
        outputs: Tensor = self.rest(encoded.clone())  # a module may change its input in place
        return outputs

    def gradient(self, loss: Tensor) -> Array:
        parts = torch.autograd.grad(loss, self.trained, materialize_grads=True)
        return torch.cat([part.reshape(-1) for part in parts]).numpy()

    def frozen_sha256(self) -> str:
        digest, trained = hashlib.sha256(), {id(parameter) for parameter in self.trained}
        for name, tensor in (*self.module.named_parameters(), *self.module.named_buffers()):
            digest.update(f"{name} {tuple(tensor.shape)}".encode())
            if id(tensor) not in trained:
                digest.update(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()


def from_factory(choice: Choice) -> tuple[FactorySpec, Array]:
    """Describe an installed module, and give its first weights."""
    model = _build(choice)
    weights = model.weights()
    if len(weights) > MAX_PARAMETERS:
        raise InputError(
            f"{choice.name} trains {len(weights):,} parameters; the limit is {MAX_PARAMETERS:,}. "
            "Freeze more of it"
        )
    spec = FactorySpec(factory=choice, parameters=len(weights), frozen_sha256=model.frozen_sha256())
    return spec, weights


def export(spec: FactorySpec, weights: Array, contract: PolicyContract, sample: Array) -> bytes:
    """The whole module, frozen parts included, as one ONNX file. `sample` is a batch of inputs."""
    model, sink = model_for(spec), io.BytesIO()
    model.load(weights)
    with warnings.catch_warnings(action="ignore"):
        try:
            # The tracing exporter: the newer one writes this machine's source paths into the file.
            torch.onnx.export(
                model.module,
                (torch.tensor(sample, dtype=torch.float32),),
                sink,  # type: ignore[arg-type]
                input_names=[INPUT],
                output_names=[OUTPUT],
                dynamic_axes={INPUT: {0: "batch"}, OUTPUT: {0: "batch"}},
                opset_version=OPSET,
                dynamo=False,
            )
        except Exception as error:  # it runs the user's module
            raise InputError(f"{spec.factory.name} cannot be run and exported: {error}") from None
    header = PolicyHeader(contract=contract, architecture=spec)
    return with_header(onnx.load_model_from_string(sink.getvalue()), header)


def model_for(spec: ModelSpec) -> Model:
    """A model that the whole process shares: load weights into it before each use."""
    return _model_for(spec.to_json(), spec.require_file() if isinstance(spec, GraphSpec) else b"")


def network_of(spec: ModelSpec, weights: Array) -> nn.Module:
    """A new module with these weights, which nothing else shares.

    It maps flat inputs [batch, inputs] to flat outputs [batch, outputs], before the action limit.
    """
    model = _new_model(spec)
    model.load(weights)
    return model.module


@lru_cache(maxsize=2)
def _model_for(text: bytes, file: bytes) -> Model:
    spec = _SPEC.validate_json(text)
    return _new_model(spec.with_file(file) if isinstance(spec, GraphSpec) else spec)


def _new_model(spec: ModelSpec) -> Model:
    if isinstance(spec, GraphSpec):
        return Model(GraphModule(spec))
    if isinstance(spec, MlpSpec):
        # The loss is in units of the output scale, so that step sizes suit any robot's units.
        return Model(Mlp(spec, np.zeros(spec.parameters)), spec.output_scale**-2)
    model = _build(spec.factory)
    if model.frozen_sha256() != spec.frozen_sha256:
        raise InputError(
            f"{spec.factory.name} built other frozen weights than the server's; "
            "make it load them from a file"
        )
    return model


def _build(choice: Choice) -> Model:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module = plugins.call("policies", choice.name, choice.options)
    if not isinstance(module, nn.Module) or not _trained(module):
        raise InputError(f"{choice.name} must return a torch module with a parameter that trains")
    if any(
        parameter.dtype != torch.float32 or not parameter.is_cpu for parameter in _trained(module)
    ):
        raise InputError(f"{choice.name}: the parameters that train must be float32, on the CPU")
    return Model(module)


def _halves(module: nn.Module) -> tuple[nn.Sequential, nn.Module]:
    if isinstance(module, GraphModule):
        return module.halves()
    if type(module) is not nn.Sequential:
        return nn.Sequential(), module
    frozen = list(takewhile(lambda layer: not _trained(layer), module))
    return nn.Sequential(*frozen), nn.Sequential(*list(module)[len(frozen) :])


def _trained(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]
