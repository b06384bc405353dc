"""Any policy as something to train: a flat vector of weights, and a frozen rest."""

from functools import lru_cache
from itertools import takewhile

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from covey.core.model import units
from covey.core.model.factory import build_module
from covey.core.model.graph.module import GraphModule
from covey.core.model.graph.structure import ParsedPolicy
from covey.core.model.mlp import Mlp
from covey.core.policy.spec import GraphSpec, MlpSpec, ModelSpec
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
        self.weight_scales: Array | None = None  # the unit of each, where they differ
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
    if not isinstance(spec, GraphSpec):
        return _new_model(spec)
    model = Model(module := GraphModule(spec.with_file(file)))
    model.weight_scales = units.weight_scales(module)
    model.loss_scale = units.loss_scale(
        module, ParsedPolicy.parse(file).contract, model.weight_scales
    )
    return model


def _new_model(spec: ModelSpec) -> Model:
    if isinstance(spec, GraphSpec):
        return Model(GraphModule(spec))
    if isinstance(spec, MlpSpec):
        # The loss is in units of the output scale, so that step sizes suit any robot's units.
        return Model(Mlp(spec, np.zeros(spec.parameters)), spec.output_scale**-2)
    return Model(build_module(spec))


def _halves(module: nn.Module) -> tuple[nn.Sequential, nn.Module]:
    if isinstance(module, GraphModule):
        return module.halves()
    if type(module) is not nn.Sequential:
        return nn.Sequential(), module
    frozen = list(takewhile(lambda layer: not _trained(layer), module))
    return nn.Sequential(*frozen), nn.Sequential(*list(module)[len(frozen) :])


def _trained(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]
