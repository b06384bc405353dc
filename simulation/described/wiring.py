"""Which channels a description reads and logs, and whether they are there to be read."""

from collections.abc import Iterator, Mapping

from covey.core.episode import ACTION, OBSERVATION
from covey.core.errors import InputError
from covey.core.policy.contract import Channel, PolicyContract, Source
from covey.core.signals import JOINT_TARGET, JOINT_TORQUE, ODOMETRY, ORIENTATION
from covey.core.values import Array
from covey.simulation.described.description import Description
from covey.simulation.described.layout import CLEARANCE, UPRIGHT, StateLayout


def usual_clip(description: Description, layout: StateLayout) -> tuple[Channel, ...]:
    """The physics state. The observation too, unless it shows more than the robot's own motion."""
    own = {*layout.columns, *description.commands, *description.clocks}
    own |= {ACTION, JOINT_TARGET, JOINT_TORQUE, UPRIGHT, CLEARANCE}
    names = list(layout.columns)
    if all(term.origin.channel in own for term in description.contract.observation):
        names.append(OBSERVATION)
    return tuple(Channel(name=name, odometry=name == ODOMETRY) for name in names)


def check(
    contract: PolicyContract, description: Description, channels: Mapping[str, Array]
) -> None:
    """Raises one error with every fault."""
    widths = {name: values.shape[1] for name, values in channels.items()}
    named = [
        *(term.origin.channel for term in contract.observation),
        *(limit.channel for limit in contract.fall_limits),
        *(channel.name for channel in contract.clip_channels if channel.name != OBSERVATION),
        *description.noise,
    ]
    for rule in *description.success, *description.watch:
        named += rule.reads
    if unknown := [name for name in dict.fromkeys(named) if name not in widths]:
        raise InputError(
            f"the simulator gives no channel {', '.join(unknown)}; it gives {', '.join(widths)}. "
            "Add a command, clock, height scan or MJCF sensor of that name, or name another source"
        )
    if any(channel.name in (ACTION, JOINT_TARGET) for channel in contract.clip_channels):
        raise InputError(f"a clip always has the action; take it and {JOINT_TARGET} off the list")
    if faults := list(_faults(contract, description, widths)):
        raise InputError("; ".join(faults))


def _faults(
    contract: PolicyContract, description: Description, widths: Mapping[str, int]
) -> Iterator[str]:
    def width(what: str, source: Source) -> int | str:
        have, actuators = widths[source.channel], len(contract.actuators)
        if source.columns is not None and max(source.columns, default=have) >= have:
            return (
                f"{what} takes columns {list(source.columns)} of {source.channel}, which has {have}"
            )
        if source.transform == "body_frame" and ORIENTATION not in widths:
            return f"{what} is in the body's frame, and the base is fixed"
        count = len(source.columns or range(have))
        takes, gives = {None: (count, count), "gravity": (4, 3), "body_frame": (3, 3)}.get(
            source.transform, (actuators, actuators)
        )
        if count != takes:
            return f"{what}: {source.transform} takes {takes} values, and it is given {count}"
        return gives

    for term in contract.observation:
        what, source = f"the term {term.name}", term.origin
        if isinstance(count := width(what, source), str):
            yield count
        elif count != term.size:
            yield f"{what} has {term.size} values, and its source gives {count}"
        if source.channel in (ACTION, JOINT_TARGET) and not source.steps_ago:
            yield f"{what} would see the action that it is to choose; set steps_ago = 1"
    for rule in *description.success, *description.watch:
        what = f"the rule on {rule.channel}"
        own, near = width(what, rule), rule.near and width(what, rule.near)
        if isinstance(own, str) or isinstance(near, str):
            yield own if isinstance(own, str) else str(near)
        elif rule.take and max(rule.take) >= own:
            yield f"{what} takes {list(rule.take)} of {own} values"
        elif near and near != (taken := len(rule.take or range(own))):
            yield f"{what} has {taken} values, and near has {near}"
