"""Show that a policy acts on this machine as it did where it was signed.

The test is one episode, in which the graph runs eight times. So it passes through recurrent state,
several chunks and their ensembling. The bundle holds the observations and the results, and both
sides make the pictures from a seed.
"""

import hashlib

import numpy as np

from covey.core.errors import InputError, RefusedError
from covey.core.policy.contract import Camera
from covey.core.policy.manifest import Manifest
from covey.core.runtime import PolicyRuntime
from covey.core.values import Array

_RUNS = 8
_TOLERANCE = 1e-3  # of the largest action: processors round differently
_LOW_PRECISION_TOLERANCE = 3e-2  # some compute in half precision, and others widen it first
_TIES = 2  # of the runs, where a graph gives only its choice and so hides how close that was


def vectors(manifest: Manifest, onnx: bytes) -> tuple[bytes, bytes]:
    """The observations and the results to sign.

    Raises `InputError` for a policy that does not run, or that acts at random.
    """
    from covey.core.release_file import operators  # it loads onnx

    runtime, seen = PolicyRuntime(onnx), _observations(manifest)
    signature = runtime.signature
    if runtime.header.format == 1 and len(manifest.contract.actuators) == 1 and runtime.chunk > 1:
        raise InputError(
            f"the policy gives {runtime.chunk} values for one actuator, and does not say whether "
            "they are a chunk or the scores of choices; give the contract its choices, or release "
            "your own export"
        )
    if names := operators.random_operators(onnx, signature):
        raise _random(", ".join(names))
    actions, results = _episode(runtime, seen)
    if not np.isfinite(actions).all():
        raise RefusedError("the policy gives actions that are not numbers")
    _, again = _episode(runtime, seen[:1])
    if not np.array_equal(again, results[: len(again)]):
        raise _random("two runs of it differ")
    return seen.tobytes(), results.astype("<f4").tobytes()


def fault(manifest: Manifest, onnx: bytes, inputs: bytes, outputs: bytes) -> str | None:
    """Why the policy fails on the signed vectors, if it does."""
    contract, signed = manifest.contract, np.frombuffer(outputs, "<f4")
    try:
        runtime = PolicyRuntime(onnx)
        if runtime.header.contract.differences(contract):
            return "its contract is not the one that was signed"
        _, results = _episode(runtime, np.frombuffer(inputs, "<f4").reshape(_RUNS, -1))
    except InputError as error:
        return str(error)
    if results.size != signed.size:
        return f"it gives {results.size} values, where {signed.size} were signed"
    if contract.choices and results.shape[1] == 1:
        changed = np.count_nonzero(results[:, 0] != signed)
        return f"it chose otherwise in {changed} of {_RUNS} steps" if changed > _TIES else None
    if (limit := contract.action_limit) and not contract.choices:
        signed = signed.clip(-limit, limit)  # the first release signed a factory's without it
    unequal = results.ravel() != signed  # a score may be minus infinity in both
    miss = np.abs(results.ravel()[unequal] - signed[unequal]).max(initial=0)
    if _is_rounding(miss / np.abs(signed[np.isfinite(signed)]).max(initial=1e-3), onnx):
        return None
    return f"{'a score' if contract.choices else 'an action'} is {miss:.3g} from the signed one"


def _is_rounding(share: float, onnx: bytes) -> bool:
    if share <= _TOLERANCE:
        return True
    from covey.core.release_file import operators  # it loads onnx

    return share <= _LOW_PRECISION_TOLERANCE and operators.has_low_precision(onnx)


def _episode(runtime: PolicyRuntime, seen: Array) -> tuple[Array, Array]:
    """Its actions [steps, actuators], and the results [steps, values] to compare.

    Those are the actions too, or a discrete policy's scores, since a near tie may fall either way.
    """
    actor, actions, outputs = runtime.actor(), [], []
    for run, observation in enumerate(seen):
        pictures = {camera.name: _picture(camera, run) for camera in runtime.cameras}
        actions += [actor.act(observation[None], pictures) for _ in range(actor.steps_between_runs)]
        outputs.append(actor.output.astype(np.float32))
    results = outputs if runtime.header.contract.choices else actions
    return np.concatenate(actions), np.concatenate(results)


def _observations(manifest: Manifest) -> Array:
    """Far from the certified range a policy may give only its actions' limits, whatever its
    weights. So half lie in the middle of that range, and the rest around the contract's offsets.
    """
    contract, rng = manifest.contract, np.random.default_rng(0)
    spread = rng.standard_normal((_RUNS, contract.observation_size))
    seen = contract.observation_offset + spread / contract.observation_scale
    if manifest.certified:
        low, high = np.array(manifest.certified.low), np.array(manifest.certified.high)
        shares = rng.uniform(0.25, 0.75, (_RUNS // 2, contract.observation_size))
        seen[: len(shares)] = low + shares * (high - low)
    return np.asarray(seen, "<f4")


def _picture(camera: Camera, run: int) -> Array:
    """From a hash, because NumPy's generators may change between its versions."""
    pixels = hashlib.shake_128(f"{camera.name} {run}".encode()).digest(camera.size)
    return np.frombuffer(pixels, np.uint8).reshape(1, camera.height, camera.width, 3)


def _random(cause: str) -> InputError:
    return InputError(
        f"the policy acts at random ({cause}), so no robot could confirm that it runs as it was "
        "signed; export its mean or likeliest action, in evaluation mode"
    )
