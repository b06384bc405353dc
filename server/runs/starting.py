"""The policy that a training run starts from, and whether the run can train it."""

from covey.core.errors import InputError
from covey.core.learning.fitting import fitted_task, require_trainable
from covey.core.model.onnx_file import from_onnx
from covey.core.model.trainable import model_for
from covey.core.policy.spec import FactorySpec, GraphSpec, MlpSpec, ModelSpec, Policy, Trainable
from covey.core.runtime import PolicyRuntime
from covey.server import policies as policy_store
from covey.server import releases, runs
from covey.server.fleet import Fleet
from covey.server.runs import defaults
from covey.server.signing import catalogue
from covey.server.training.offers import require_sendable
from covey.server.training.run_file import RunFile


def policy_file(fleet: Fleet, start: int | None, release: int) -> bytes:
    """The candidate of the run numbered `start`, or else the release's policy."""
    if start:
        return runs.candidate(fleet, runs.find(fleet, start))
    return releases.policy(fleet, release)


def file_with_hash(fleet: Fleet, policy_sha256: str) -> bytes:
    """The policy of a release, or else of a run."""
    with fleet.reading() as connection:
        release = catalogue.of_policy(connection, policy_sha256)
    if release:
        return releases.policy(fleet, release.version)
    return policy_store.read(fleet, policy_sha256)


def describe_weights(run: RunFile, spec: ModelSpec) -> str:
    """What the run trains, in words."""
    if isinstance(spec, FactorySpec):
        return f"{spec.parameters:,} weights of the module {spec.factory.name}"
    if not isinstance(spec, GraphSpec):
        return f"{spec.parameters:,} weights of a perceptron"
    patterns = run.trainable.weights
    tensors = "every layer" if patterns == Trainable().weights else ", ".join(patterns)
    adapters = f", as adapters of rank {spec.rank}" if spec.rank else ""
    return f"{spec.parameters:,} weights, in {tensors}{adapters}"


def prepared(fleet: Fleet, run: RunFile, file: bytes) -> tuple[RunFile, Policy]:
    """The run with its defaults and its task fitted to this ONNX file, and the policy to train.

    Raises `InputError` if the graph cannot train, `trainable` names no weight of it, or the task
    or the strategy does not fit it.
    """
    policy = from_onnx(file, run.trainable)
    spec = policy.architecture
    if isinstance(spec, GraphSpec):
        require_sendable([file])
    has_dense_layer = _has_dense_layer(spec)
    run = defaults.for_fleet(fleet, run, allows_subspace=has_dense_layer)
    if run.strategy.name == "subspace" and not has_dense_layer:
        raise InputError(
            "the strategy subspace trains a dense layer of a perceptron or an ONNX graph, and this "
            "run trains none; choose another strategy"
        )
    task = fitted_task(run.task, PolicyRuntime(file))
    require_trainable(task, policy.contract, spec, policy.weights)
    return run.with_task(task), policy


def _has_dense_layer(spec: ModelSpec) -> bool:
    module = model_for(spec).module if isinstance(spec, GraphSpec) else None
    return bool(module.dense_layers) if module else isinstance(spec, MlpSpec)
