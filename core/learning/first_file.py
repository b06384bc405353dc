"""Write the first ONNX file of an installed module, which a fleet can then adopt or release."""

from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file

from covey.core.episode import OBSERVATION
from covey.core.errors import InputError, prefixed
from covey.core.model.factory import from_factory
from covey.core.model.onnx_file import to_onnx
from covey.core.policy.contract import PolicyContract
from covey.core.policy.spec import Policy
from covey.core.runtime import PolicyRuntime
from covey.core.system.files import refuse_existing, write_atomically
from covey.core.system.plugins import Choice
from covey.core.values import Value


class BuiltPolicy(Value):
    policy: Path
    policy_sha256: str
    inputs: tuple[str, ...]
    chunk: int
    trained_parameters: int


def build_policy(
    factory: Choice,
    contract: PolicyContract,
    out: Path,
    *,
    inputs: Sequence[str] = (),
    weights: Path | None = None,
) -> BuiltPolicy:
    """Export the factory's module, with the state dict in the safetensors file `weights`.

    It takes `inputs`, by default the observation and then every camera of the contract. Raises
    `InputError` if the module, the weights and the contract do not fit together.
    """
    refuse_existing(out)
    inputs = inputs or (OBSERVATION, *(camera.name for camera in contract.cameras))
    try:
        state = load_file(weights) if weights else None
    except SafetensorError as error:
        raise InputError(
            f"{weights}: not a safetensors file ({error}). Covey loads no pickle; write the state "
            "dict with safetensors.torch.save_file"
        ) from None
    spec, flat = from_factory(factory, inputs, state)
    runtime = PolicyRuntime(file := to_onnx(Policy(contract, spec, flat)))
    with prefixed(factory.name):
        chunk = runtime.chunk
    write_atomically(out, file)
    return BuiltPolicy(
        policy=out,
        policy_sha256=runtime.sha256,
        inputs=spec.inputs,
        chunk=chunk,
        trained_parameters=spec.parameters,
    )
