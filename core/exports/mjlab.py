"""Compare what mjlab writes into an export's metadata with a contract."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from covey.core.errors import InputError
from covey.core.exports.options import settle_with
from covey.core.policy.contract import PolicyContract

_ROUNDING = 5.1e-4  # mjlab writes three decimals
_MOST_SHOWN = 4


def require_same_robot(
    metadata: Mapping[str, str], contract: PolicyContract, joints: Sequence[str] = ()
) -> None:
    """Raise `InputError` if it states other joints, gains, defaults or scales than the contract.

    `joints` are the contract's names for the metadata's joints, where those differ.
    """
    has_joint_names = not all(actuator.name.isdigit() for actuator in contract.actuators)
    if "joint_names" not in metadata or not has_joint_names:
        return
    joints = joints or [name.strip() for name in metadata["joint_names"].split(",")]
    if missing := [actuator.name for actuator in contract.actuators if actuator.name not in joints]:
        raise InputError(
            f"it has no joint {missing[0]}, only {', '.join(joints)}",
            settle_with("use a policy for this robot, or if only the names differ, set joints"),
        )
    differences = [*_of_joints(metadata, joints, contract), *_of_terms(metadata, contract)]
    if differences:
        shown = "; ".join(differences[:_MOST_SHOWN])
        if len(differences) > _MOST_SHOWN:
            shown += f"; and {len(differences) - _MOST_SHOWN} more"
        raise InputError(
            f"its metadata does not agree with the contract of {contract.hardware} ({shown}); "
            "train it with the contract's values, or adopt it into a new fleet"
        )


def _of_joints(
    metadata: Mapping[str, str], joints: Sequence[str], contract: PolicyContract
) -> Iterator[str]:
    """Names and defaults are of every joint. Gains and scales leave out the passive ones."""
    names = [actuator.name for actuator in contract.actuators]
    actuated = [joint for joint in joints if joint in names]
    if actuated != names:
        yield f"its joints are in the order {', '.join(actuated)}"
        return
    for key, field in (
        ("joint_stiffness", "stiffness"),
        ("joint_damping", "damping"),
        ("default_joint_pos", "offset"),
        ("action_scale", "scale"),
    ):
        if not (stated := _entries(metadata, key)):
            continue
        if len(stated) == len(joints):
            stated = [stated[joints.index(name)] for name in names]
        elif len(stated) == 1:
            stated *= len(names)
        if len(stated) != len(names):
            yield f"{key} has {len(stated)} values, for {len(names)} actuators"
            continue
        for actuator, values in zip(contract.actuators, stated, strict=True):
            if (wanted := getattr(actuator, field)) is not None:
                yield from _compared(f"{field} of {actuator.name}", values, [wanted])


def _of_terms(metadata: Mapping[str, str], contract: PolicyContract) -> Iterator[str]:
    """The metadata gives no sizes, so terms can be paired only by name, or else by position."""
    stated_names = metadata.get("observation_names", "").split(",")
    terms = {term.name: term for term in contract.observation}
    if sorted(stated_names) == sorted(terms) and stated_names != list(terms):
        yield f"its observation is in the order {', '.join(stated_names)}"
        return
    paired = [terms.get(name) for name in stated_names]
    if len(stated_names) == len(terms):
        paired = list(contract.observation)
    for key in "scale", "clip", "history_length":
        for term, values in zip(
            paired, _entries(metadata, f"observation_terms_{key}"), strict=False
        ):
            if term is None:
                continue
            if key == "scale":
                yield from _compared(f"scale of {term.name}", values, np.ravel(term.scale).tolist())
            elif key == "clip":
                yield from _compared(f"clip of {term.name}", values, term.clip or (-np.inf, np.inf))
            else:  # mjlab's 0 is one frame
                yield from _compared(f"history of {term.name}", [max(*values, 1)], [term.history])


def _entries(metadata: Mapping[str, str], key: str) -> list[list[float]]:
    """Commas part the entries, and semicolons the numbers within one."""
    try:
        entries = filter(None, metadata.get(key, "").split(","))
        return [[float(number) for number in entry.split(";")] for entry in entries]
    except ValueError:
        raise InputError(f"its metadata {key} is not a list of numbers; export it again") from None


def _compared(what: str, stated: Sequence[float], wanted: Sequence[float]) -> Iterator[str]:
    is_comparable = len(stated) == len(wanted) or 1 in (len(stated), len(wanted))
    if not (is_comparable and np.allclose(stated, wanted, rtol=1e-6, atol=_ROUNDING)):
        theirs, ours = (" ".join(f"{value:g}" for value in side) for side in (stated, wanted))
        yield f"the {what} is {theirs} in the file and {ours} in the contract"
