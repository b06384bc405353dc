"""Fill a graph's inputs from flat rows, as the runtime does from an observation and pictures."""

import torch
from torch import Tensor

from covey.core.errors import InputError
from covey.core.model.graph.operators.tensors import torch_type
from covey.core.model.graph.structure import ParsedPolicy
from covey.core.policy.signature import EPISODE_STEP, WHOLE_OBSERVATION, GraphInput, readable


class Feeder:
    """A row holds the raw observation, and then the channel of each camera that the graph reads."""

    def __init__(self, file: ParsedPolicy) -> None:
        contract, signature = file.contract, file.signature
        self._inputs, self._scaled = signature.inputs, signature.scaled
        self._cameras = {c.name: c for c in contract.cameras if c.name in signature.reads}
        self.width = contract.observation_size
        if file.header.signature:
            signature.require_fit(contract)
        else:
            self.width = signature.inputs[0].shape[-1]
        self._columns = {term.name: contract.columns(term.name) for term in contract.observation}
        self._columns.setdefault(WHOLE_OBSERVATION, slice(0, self.width))
        self._observation = slice(0, self.width)
        for name, camera in self._cameras.items():
            self._columns[name] = slice(self.width, self.width + camera.size)
            self.width += camera.size
        self._offset = torch.tensor(contract.observation_offset, dtype=torch.float32)
        self._scale = torch.tensor(contract.observation_scale, dtype=torch.float32)
        self._bounds = torch.tensor(contract.observation_clip, dtype=torch.float32)
        self._clips = any(term.clip for term in contract.observation)
        self._shifts = bool(self._offset.any() or (self._scale != 1).any())

        types = {
            tensor.name: tensor.type.tensor_type.elem_type for tensor in file.model.graph.input
        }
        shapes = {tensor.name: tensor.shape for tensor in signature.inputs}
        shapes |= {part.input: part.shape for part in signature.state}
        if missing := [name for name in shapes if name not in types]:
            raise InputError(f"the policy has no input named {missing[0]}")
        self.zeros = {
            name: torch.zeros(shape, dtype=torch_type(types[name]))
            for name, shape in shapes.items()
        }
        sizes = readable(contract)
        self.step_masks = {  # one where an input holds the episode's step
            tensor.name: torch.cat(
                [torch.full([sizes[name]], int(name == EPISODE_STEP)) for name in tensor.reads]
            ).reshape(tensor.shape)
            for tensor in signature.inputs
            if EPISODE_STEP in tensor.reads
        }

    def __call__(self, rows: Tensor) -> dict[str, Tensor]:
        """Each input as [rows, *shape], with zero for the episode's step."""
        if rows.ndim != 2 or rows.shape[1] != self.width:
            raise InputError(f"the policy takes rows of {self.width}, not {tuple(rows.shape)}")
        observation = rows[:, self._observation]
        if self._scaled and (self._shifts or self._clips):
            observation = observation - self._offset
            if self._clips:
                observation = observation.clamp(*self._bounds)
            observation = observation * self._scale
        inputs = {}
        for tensor in self._inputs:
            parts = [self._part(name, tensor, observation, rows) for name in tensor.reads]
            joined = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
            inputs[tensor.name] = joined.reshape(-1, *tensor.shape).type_as(self.zeros[tensor.name])
        return inputs

    def _part(self, name: str, tensor: GraphInput, observation: Tensor, rows: Tensor) -> Tensor:
        if name not in self._columns:
            return rows.new_zeros(len(rows), 1)
        if name not in self._cameras:
            return observation[:, self._columns[name]]
        pixels = rows[:, self._columns[name]]
        if tensor.layout == "hwc":
            pixels = torch.unflatten(pixels, 1, (3, -1)).transpose(1, 2).flatten(1)
        if tensor.white != 1:
            pixels = pixels * tensor.white
        return pixels if self.zeros[tensor.name].is_floating_point() else pixels.round()
