"""Give a policy that was trained elsewhere the contract of the fleet that is to run it."""

from dataclasses import replace

import numpy as np
from sqlalchemy import select

from covey.core import onnx_import
from covey.core.data.columns import UNKNOWN_HARDWARE
from covey.core.errors import InputError, RefusedError
from covey.core.model.onnx_file import from_onnx, to_onnx, with_action_range
from covey.core.policy.contract import PolicyContract
from covey.core.policy.spec import Policy
from covey.core.runtime import PolicyRuntime
from covey.core.values import sha256
from covey.server.fleet import Fleet
from covey.server.public import datasets, ranges
from covey.server.signing import catalogue
from covey.server.storage.tables.runs import runs


def for_fleet(fleet: Fleet, onnx: bytes, name: object) -> bytes:
    """Turn a user's ONNX file into the file that the fleet validates, signs and runs.

    It may be a raw export of a perceptron, the output of `covey policy import`, or a file that
    already has the fleet's contract. A raw export and its import give the same bytes, and they are
    the bytes that `adopt` makes. If the fleet has public episodes, it is given their action range,
    so call this outside any transaction. Errors begin with `name`.
    """
    onnx, episodes = for_contract(fleet.contract, onnx, name), datasets.usable(fleet).train
    if not episodes or _is_known(fleet, sha256(onnx)):
        return onnx
    clamped = with_action_range(onnx, ranges.action_range(fleet.contract, episodes))
    if clamped != onnx:  # a file that has a range keeps it
        ranges.record_guidance(fleet, clamped, episodes)
    return clamped


def for_contract(contract: PolicyContract, onnx: bytes, name: object) -> bytes:
    """As `for_fleet`, where there is a robot's contract and no fleet."""
    try:
        imported = onnx_import.import_if_raw(onnx)
        own = PolicyRuntime(imported).header.contract
        if own == contract:
            return imported
        _require_unclaimed(own, contract)
        return to_onnx(under(from_onnx(imported), contract))
    except (InputError, RefusedError) as error:
        raise type(error)(f"{name}: {error}") from None


def under(policy: Policy, contract: PolicyContract) -> Policy:
    """An imported policy, with the terms' offsets and scales put before its own normaliser."""
    old, architecture = policy.contract, policy.architecture
    if old == contract:
        return policy
    _require_unclaimed(old, contract)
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
    if onnx_import.is_placeholder(contract):  # its offsets are another policy's normaliser
        return replace(policy, contract=contract)
    scale = contract.observation_scale
    normaliser = {
        "input_offset": tuple(
            (contract.observation_offset + architecture.input_offset / scale).tolist()
        ),
        "input_scale": tuple((scale * architecture.input_scale).tolist()),
    }
    return replace(
        policy, contract=contract, architecture=architecture.model_copy(update=normaliser)
    )


def _is_known(fleet: Fleet, policy_sha256: str) -> bool:
    """Under a new hash, a release or a run's candidate would lose its lineage or its revocation."""
    with fleet.reading() as connection:
        run = connection.scalar(select(runs.c.id).filter_by(policy_sha256=policy_sha256).limit(1))
        return run is not None or catalogue.of_policy(connection, policy_sha256) is not None


def _require_unclaimed(own: PolicyContract, wanted: PolicyContract) -> None:
    """Refuse to replace a contract that describes a robot."""
    # Two datasets that name no robot both give "unknown", and may still differ in their joints.
    if onnx_import.is_placeholder(own) or own.hardware == UNKNOWN_HARDWARE != wanted.hardware:
        return
    fields = PolicyContract.model_fields
    differences = ", ".join(key for key in fields if getattr(own, key) != getattr(wanted, key))
    raise InputError(
        f"its contract is not that of {wanted.hardware} (they differ in {differences}); "
        "use a policy for this robot, or import the original file again"
    )
