"""Check that the interpreter computes what onnxruntime, which robots run, computes."""

import numpy as np
import onnx
import torch

from covey.core.inference.network import BoundNetwork, Network
from covey.core.inference.session import open_session
from covey.core.model.graph.choice import TrainableGraph
from covey.core.model.graph.module import GraphModule
from covey.core.model.graph.structure import ParsedPolicy
from covey.core.policy.spec import GraphSpec, TrainedTensor
from covey.core.values import Array, sha256

_STEPS, _STEPS_WITH_PICTURES = 64, 3


def max_error(data: bytes, seed: int = 0) -> float:
    """The largest difference between the two, on a random episode, before any limit on actions.

    State is carried through the episode. Raises `InputError` if the policy cannot train.
    """
    graph = TrainableGraph(data)
    last = list(graph.weights.values())[-1]  # one is enough, and is within any limit on parameters
    tensors = (TrainedTensor(name=last.name, shape=last.shape),)
    spec = GraphSpec.model_construct(policy_sha256=sha256(data), tensors=tensors, file=data)
    return _difference(GraphModule(spec), ParsedPolicy.parse(data), np.random.default_rng(seed))


def _difference(module: GraphModule, file: ParsedPolicy, rng: np.random.Generator) -> float:
    contract = file.contract
    cameras = [camera for camera in contract.cameras if camera.name in file.signature.reads]
    steps = _STEPS_WITH_PICTURES if cameras else _STEPS
    scaled = rng.normal(size=(steps, contract.observation_size))
    observations = contract.observation_offset + scaled / contract.observation_scale
    channels = [rng.integers(0, 256, (steps, camera.size)) / 255 for camera in cameras]
    inputs = torch.tensor(np.hstack([observations, *channels]), dtype=torch.float32)
    with torch.no_grad():
        outputs, _ = module.sequence(inputs[:, None], module.initial_state(1))
    films = {
        camera.name: camera.pictures(rows) for camera, rows in zip(cameras, channels, strict=True)
    }
    expected = _by_onnxruntime(file, observations.astype(np.float32), films, module.stride)
    return float(np.abs(outputs[:, 0].numpy() - expected).max())


def _by_onnxruntime(
    file: ParsedPolicy, observations: Array, films: dict[str, Array], stride: int
) -> Array:
    """The values [steps, outputs] of the tensor that training sees."""
    name, outputs = file.graph().outputs[0], file.model.graph.output
    if all(output.name != name for output in outputs):
        outputs.append(onnx.ValueInfoProto(name=name))
    session = open_session(file.model.SerializeToString())
    signature = file.signature.model_copy(update={"action": name})
    network, rows = BoundNetwork(Network.tried(session, file.contract, signature), robots=1), []
    for step, observation in enumerate(observations):
        pictures = {camera: film[step : step + 1] for camera, film in films.items()}
        network.run(observation[None], pictures)
        network.steps[...] += stride
        rows.append(network.output[0].astype(np.float32))
    return np.stack(rows)
