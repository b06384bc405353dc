"""A policy's graph, bound to buffers that hold the tensors of several robots."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnxruntime

from covey.core.errors import InputError
from covey.core.policy.contract import PolicyContract
from covey.core.policy.signature import (
    EPISODE_STEP,
    WHOLE_OBSERVATION,
    GraphInput,
    Signature,
    readable,
)
from covey.core.values import Array

TENSOR_TYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
    "tensor(uint8)": np.uint8,
    "tensor(int32)": np.int32,
    "tensor(int64)": np.int64,
}


class GraphRunError(InputError):
    """The graph failed on inputs of the right shapes. That is the policy's fault."""


@dataclass(frozen=True)
class Network:
    """A graph that has run once as its signature says. Threads may share it."""

    session: onnxruntime.InferenceSession
    contract: PolicyContract
    signature: Signature
    tensors: Mapping[str, Array]  # one robot's inputs and outputs in that run, by name

    @classmethod
    def tried(
        cls, session: onnxruntime.InferenceSession, contract: PolicyContract, signature: Signature
    ) -> Self:
        """Raises `InputError` if the graph, the signature and the contract do not fit together."""
        signature.require_fit(contract)
        types = {tensor.name: TENSOR_TYPES.get(tensor.type) for tensor in session.get_inputs()}
        shapes = {tensor.name: tensor.shape for tensor in signature.inputs}
        shapes |= {state.input: state.shape for state in signature.state}
        if unusable := [name for name in shapes if not types.get(name)]:
            raise InputError(f"the policy has no input of numbers named {unusable[0]}")
        feed = {name: np.zeros(shape, types[name]) for name, shape in shapes.items()}
        names = [signature.action, *(state.output for state in signature.state)]
        try:
            outputs = dict(zip(names, session.run(names, feed), strict=True))
        except Exception as error:  # onnxruntime's errors share no base class
            raise GraphRunError(f"the policy does not run: {error}") from None
        for name, output in outputs.items():
            if not isinstance(output, np.ndarray) or output.dtype not in TENSOR_TYPES.values():
                raise InputError(f"the policy's output {name} is not a tensor of numbers")
        for state in signature.state:
            if outputs[state.output].size != feed[state.input].size:
                raise InputError(f"the policy's {state.output} does not fit its {state.input}")
        return cls(session, contract, signature, feed | outputs)


class BoundNetwork:
    """Runs a network for some robots, and carries the recurrent state of each. For one thread.

    Every NumPy call costs a tenth of a small network, so onnxruntime reads and writes in place.
    """

    def __init__(self, network: Network, robots: int) -> None:
        self._session, signature, contract = network.session, network.signature, network.contract
        buffers = {
            name: np.zeros((robots, tensor.size), tensor.dtype)
            for name, tensor in network.tensors.items()
        }
        self.output = buffers[signature.action]  # [robots, values]
        self._state = [(buffers[state.input], buffers[state.output]) for state in signature.state]
        self._buffers, self._batched = buffers, signature.batched and robots > 1
        groups = [slice(None)] if self._batched else [slice(i, i + 1) for i in range(robots)]
        self._bindings = [self._bound(network, group) for group in groups]
        self._scaling = _Scaling(contract) if signature.scaled else None
        self._copies: list[tuple[Array, Array]] = []  # into an input, from the observation or steps
        self._cameras: list[tuple[Array, str, GraphInput]] = []
        self._observation = np.zeros((robots, contract.observation_size), np.float32)
        for tensor in signature.inputs:
            if tensor.reads == (WHOLE_OBSERVATION,) and buffers[tensor.name].dtype == np.float32:
                self._observation = buffers[tensor.name]  # which spares a copy
        self.steps = np.zeros((robots, 1), int)  # since each episode began; the caller counts them
        for tensor in signature.inputs:
            if buffers[tensor.name] is not self._observation:
                self._connect(tensor, contract)

    def reset(self, robots: Array | slice) -> None:
        self.steps[robots] = 0
        for state, _ in self._state:
            state[robots] = 0

    def run(
        self, observation: Array, pictures: Mapping[str, Array], robots: Array | None = None
    ) -> None:
        """Fill `output` for these robots, or for all. The arguments have a row for every robot."""
        self._observation[...] = observation
        if self._scaling:
            self._scaling.apply(self._observation)
        for cells, source in self._copies:
            cells[...] = source
        for cells, camera, tensor in self._cameras:
            cells[...] = _pixels(pictures[camera], tensor)
        bindings = self._bindings
        if robots is not None and not self._batched:
            bindings = [bindings[robot] for robot in robots]
        try:
            for binding in bindings:
                self._session.run_with_iobinding(binding)
        except Exception as error:  # onnxruntime's errors share no base class
            raise GraphRunError(f"the policy does not run: {error}") from None
        rows = ... if robots is None else robots
        for state, following in self._state:
            state[rows] = following[rows]

    def _bound(self, network: Network, robots: slice) -> onnxruntime.IOBinding:
        binding = self._session.io_binding()
        inputs = {tensor.name for tensor in self._session.get_inputs()}
        for name, tensor in network.tensors.items():
            cells = self._buffers[name][robots]
            shape = (len(cells), *tensor.shape[1:]) if self._batched else tensor.shape
            bind = binding.bind_input if name in inputs else binding.bind_output
            bind(name, "cpu", 0, cells.dtype.type, shape, cells.ctypes.data)
        return binding

    def _connect(self, tensor: GraphInput, contract: PolicyContract) -> None:
        sizes, start = readable(contract), 0
        for name in tensor.reads:
            cells = self._buffers[tensor.name][:, start : start + sizes[name]]
            start += sizes[name]
            if any(name == camera.name for camera in contract.cameras):
                self._cameras.append((cells, name, tensor))
            elif any(name == term.name for term in contract.observation):
                self._copies.append((cells, self._observation[:, contract.columns(name)]))
            elif name == EPISODE_STEP:
                self._copies.append((cells, self.steps))
            else:
                self._copies.append((cells, self._observation))


class _Scaling:
    """What a controller does to an observation before its network sees it."""

    def __init__(self, contract: PolicyContract) -> None:
        self._offset = contract.observation_offset.astype(np.float32)[None]
        self._scale = contract.observation_scale.astype(np.float32)[None]
        self._low, self._high = contract.observation_clip.astype(np.float32)[:, None]
        self._clips = any(term.clip for term in contract.observation)

    def apply(self, values: Array) -> None:
        values -= self._offset
        if self._clips:
            np.maximum(values, self._low, out=values)
            np.minimum(values, self._high, out=values)
        values *= self._scale


def _pixels(pictures: Array, tensor: GraphInput) -> Array:
    ordered = pictures.transpose(0, 3, 1, 2) if tensor.layout == "chw" else pictures
    return np.asarray(ordered.reshape(len(pictures), -1) / np.float32(255 / tensor.white))
