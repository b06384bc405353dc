"""Match a dataset's columns to a policy contract, or say why they do not fit.

A contract names its actuators, but not the values of its observation. So a state is matched by
name where it holds the actuators' joints, or where each column has a term of its name. Any other
state can be checked only for its size.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import PositiveFloat

from covey.core.errors import InputError
from covey.core.policy.contract import Actuator, PolicyContract, Source, Term
from covey.core.signals import JOINT_POSITION
from covey.core.text.names import short_list
from covey.core.values import Array, Value, optional

UNKNOWN_HARDWARE = "unknown"
RATE_TOLERANCE = 0.002  # 29.97 frames a second pass for 30


class Columns(Value):
    """What a dataset says of its robot and columns. Unnamed columns are "0", "1" and so on."""

    hardware: str
    control_hz: PositiveFloat
    state_names: tuple[str, ...]
    action_names: tuple[str, ...]
    cameras: tuple[str, ...] = optional(())  # in a package of it, by their numbers

    @property
    def contract(self) -> PolicyContract:
        """For a policy that maps this state to this action."""
        joints, source = self.action_names, None
        order = _order(joints, self.state_names)
        if order and order != sorted(order):  # or `match` would take them in the actuators' order
            source = Source(channel=JOINT_POSITION, columns=tuple(order))
        return PolicyContract(
            hardware=self.hardware,
            control_hz=self.control_hz,
            observation=(Term(name="state", offset=(0.0,) * len(self.state_names), source=source),),
            actuators=tuple(Actuator(name=name) for name in joints),
        )


@dataclass(frozen=True)
class Match:
    """Turns a dataset's rows into the contract's observations and actions."""

    contract: PolicyContract
    state_order: list[int]
    action_order: list[int]
    builds_terms: bool  # the state is joint positions, from which each term is computed
    holds_targets: bool  # the action is joint targets, before the actuators' offsets and scales
    warnings: list[str]

    def observations(self, states: Array) -> Array:
        """For the rows of one episode. A term's history begins as copies of the first row."""
        states = states[:, self.state_order]
        if self.builds_terms:
            rows = np.arange(len(states))
            states = np.hstack(
                [
                    self.contract.read(frame, states[np.maximum(rows - frame.steps_ago, 0)])
                    for term in self.contract.observation
                    for frame in term.frames
                ]
            )
        return np.ascontiguousarray(states, dtype=np.float32)

    def actions(self, actions: Array) -> Array:
        actions = actions[:, self.action_order]
        if self.holds_targets:
            actions = self.contract.actions(actions)
        return np.ascontiguousarray(actions, dtype=np.float32)


def match(columns: Columns, contract: PolicyContract) -> Match:
    """Find how a dataset's columns give the contract's. InputError if they cannot be shown to."""
    _check_robot(columns, contract)
    joints = [actuator.name for actuator in contract.actuators]
    warnings = []
    if _are_unnamed(joints) and len(joints) == len(columns.action_names):
        joints = list(columns.action_names)
        warnings.append("the policy's joints have no names, so their order was not checked")
    action_order = _order(columns.action_names, joints)
    if action_order is None:
        raise InputError(_other_actions(columns.action_names, joints))
    if action_order != sorted(action_order):
        warnings.append("the action's columns are in another order, and were matched by name")

    state_order, builds_terms = _state_order(columns, contract, joints)
    if state_order is None:
        _check_unmatched_state(columns, contract, joints)
        state_order = list(range(len(columns.state_names)))
        warnings.append(
            "the contract does not name the state's columns, so only their number was checked"
        )
    elif state_order != sorted(state_order):
        warnings.append("the state's columns are in another order, and were matched by name")
    holds_targets = _holds_targets(contract, builds_terms)
    return Match(contract, state_order, action_order, builds_terms, holds_targets, warnings)


def camera_named(name: str, cameras: Sequence[str]) -> str:
    """Which of a dataset's cameras has this name. `top` also names `observation.images.top`."""
    if name in cameras:
        return name
    ending = f".{name}".replace("_", ".")
    if len(alike := [key for key in cameras if f".{key}".replace("_", ".").endswith(ending)]) == 1:
        return alike[0]
    raise InputError(
        f"the policy sees through the camera {name}, and the dataset has "
        f"{short_list(cameras) if cameras else 'no camera'}; use a dataset with that camera"
    )


def _check_robot(columns: Columns, contract: PolicyContract) -> None:
    types = {columns.hardware, contract.hardware}
    if len(types) > 1 and UNKNOWN_HARDWARE not in types:
        raise InputError(
            f"its robot_type is {columns.hardware!r}, but the policy is for {contract.hardware!r}; "
            "use a dataset of that robot, or correct robot_type in meta/info.json"
        )
    if not math.isclose(columns.control_hz, contract.control_hz, rel_tol=RATE_TOLERANCE):
        raise InputError(
            f"it has {columns.control_hz:g} frames a second, but the policy runs at "
            f"{contract.control_hz:g}; record or resample the dataset at that rate"
        )


def _order(names: Sequence[str], wanted: Sequence[str]) -> list[int] | None:
    """Where each wanted name lies, if the two hold the same names."""
    if list(names) == list(wanted):
        return list(range(len(names)))
    if sorted(names) != sorted(wanted) or len(set(names)) < len(names):
        return None
    return [names.index(name) for name in wanted]


def _other_actions(names: Sequence[str], joints: Sequence[str]) -> str:
    if len(names) != len(joints):
        return (
            f"its action has {len(names)} values, but the policy gives {len(joints)}; "
            "use a dataset of that robot"
        )
    if _are_unnamed(names):
        return (
            "its action's columns have no names, so their order cannot be checked; list them "
            f"under features.action.names in meta/info.json (the policy's are {short_list(joints)})"
        )
    unknown = [name for name in names if name not in joints] or names
    missing = [name for name in joints if name not in names] or joints
    return (
        f"its action has the joints {short_list(unknown)}, where the policy has "
        f"{short_list(missing)}; if they are the same joints, correct their names in meta/info.json"
    )


def _state_order(
    columns: Columns, contract: PolicyContract, joints: Sequence[str]
) -> tuple[list[int] | None, bool]:
    """The state's columns by name, if they can be, and whether terms are computed from them."""
    terms = contract.observation
    if len(terms) == contract.observation_size and (
        order := _order(columns.state_names, [term.name for term in terms])
    ):
        return order, False
    order = _order(columns.state_names, joints)
    if order is None:
        return None, False
    for term in terms:
        source = term.origin
        from_joints = source.channel == JOINT_POSITION and not source.steps_ago
        if term.source and not from_joints:
            raise InputError(
                f"its state holds only the joints' positions, but the policy also sees "
                f"{term.name}; record such demonstrations with Covey's recorder, or in a bag"
            )
    if all(term.origin.channel == JOINT_POSITION for term in terms):
        for term in terms:
            taken = term.origin.columns or range(len(joints))
            if len(taken) != term.size or max(taken) >= len(joints):
                raise InputError(
                    f"its state has {len(joints)} joints, which do not give the policy's "
                    f"{term.name}; use a dataset of that robot"
                )
        return order, True
    if any(term.source for term in terms):
        raise InputError(
            "its state holds only the joints' positions, but the policy sees more; "
            "record such demonstrations with Covey's recorder, or in a bag"
        )
    _check_state_size(columns, contract)
    return order, False


def _check_state_size(columns: Columns, contract: PolicyContract) -> None:
    if len(columns.state_names) != contract.observation_size:
        terms = short_list([term.name for term in contract.observation])
        raise InputError(
            f"its state has {len(columns.state_names)} values, but the policy sees "
            f"{contract.observation_size} ({terms}); observation.state must hold just those"
        )


def _check_unmatched_state(
    columns: Columns, contract: PolicyContract, joints: Sequence[str]
) -> None:
    """Such a state is taken as the whole observation, unless something speaks against that."""
    _check_state_size(columns, contract)
    names = columns.state_names
    named_joints = [name for name in names if name in joints]
    remedy = "name them as the action's under features.observation.state.names in meta/info.json"
    if all(term.origin.channel == JOINT_POSITION for term in contract.observation):
        raise InputError(
            f"the policy sees its joints' positions, but the state's columns are "
            f"{short_list(names)}; if they are those joints, {remedy}"
        )
    in_order = named_joints == [name for name in joints if name in named_joints]
    if list(columns.action_names) != list(joints) or not in_order:
        raise InputError(
            "its joints are in another order than the policy's, and the state's columns "
            f"({short_list(names)}) cannot be matched by name; put the columns in the policy's "
            f"order, or, if they are the joints, {remedy}"
        )


def _holds_targets(contract: PolicyContract, builds_terms: bool) -> bool:
    """A dataset of joint positions has joint targets. For any other, only the contract can tell."""
    if all((actuator.offset, actuator.scale) == (0, 1) for actuator in contract.actuators):
        return False
    source = contract.action_source
    if source and source.transform in (None, "action"):
        return source.transform == "action"
    if builds_terms and not source:
        return True
    raise InputError(
        "the policy's actuators have offsets or scales, and nothing says whether the dataset's "
        'actions are joint targets; set action_source = { channel = "action" } in the contract, '
        'with transform = "action" if they are, or record with Covey\'s recorder'
    )


def _are_unnamed(names: Sequence[str]) -> bool:
    return list(names) == [str(position) for position in range(len(names))]
