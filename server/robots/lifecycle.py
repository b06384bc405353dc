"""The states of a robot's life, and the steps between them. No I/O.

- An invitation is used once. Until then it can be replaced or withdrawn, and it expires.
- Isolation can be lifted. A handover changes the robot's subjects, and leaves its state as it is.
- A revoked or retired robot is dismissed. Only new keys, from a new invitation, bring it back.
- A retired robot can still be revoked. A revoked one cannot be retired, since that would trust it.
- To isolate, readmit, revoke or retire a robot a second time changes nothing.
"""

from typing import Literal, TypeAlias

from covey.core.errors import InputError, give, see

Dismissal: TypeAlias = Literal["revoked", "retired"]
Lapse: TypeAlias = Literal["invitation withdrawn", "invitation expired"]
State: TypeAlias = Literal["unknown", "invited", "enrolled", "isolated"] | Lapse | Dismissal
Step: TypeAlias = Literal[
    "invite", "invite again", "uninvite", "enrol", "move", "isolate", "readmit", "revoke", "retire"
]

_LAPSED: dict[Step, State] = {"invite": "invited"}
_MEMBER: dict[Step, State] = {
    "isolate": "isolated",
    "readmit": "enrolled",
    "revoke": "revoked",
    "retire": "retired",
}
_NEXT: dict[State, dict[Step, State]] = {
    "unknown": {"invite": "invited", "enrol": "enrolled"},  # the lab's robots need no token
    "invited": {
        "invite": "invited",
        "uninvite": "invitation withdrawn",
        "revoke": "invitation withdrawn",
        "enrol": "enrolled",
    },
    "invitation withdrawn": _LAPSED,
    "invitation expired": _LAPSED,
    "enrolled": {**_MEMBER, "invite again": "enrolled", "enrol": "enrolled", "move": "enrolled"},
    "isolated": {**_MEMBER, "invite again": "isolated", "enrol": "isolated", "move": "isolated"},
    "revoked": {"invite again": "revoked", "enrol": "enrolled", "revoke": "revoked"},
    "retired": {
        "invite again": "retired",
        "enrol": "enrolled",
        "revoke": "revoked",
        "retire": "retired",
    },
}
_NEW_KEYS = give(
    "invite it with {} to give it new keys", "again", advice="its page can invite it again"
)
_OBJECTIONS: dict[State, str] = {
    "unknown": "no robot is named {robot!r}",
    "invited": "{robot} has not enrolled yet; invite it anew, or withdraw its invitation",
    "invitation withdrawn": "{robot} never enrolled, and its invitation was withdrawn",
    "invitation expired": "{robot} never enrolled, and its invitation has expired",
    "enrolled": "{robot} is already enrolled",
    "isolated": "{robot} is already enrolled",
    "revoked": "{robot} is revoked",
    "retired": "{robot} is retired",
}


def after(robot: str, state: State, step: Step) -> State:
    """Give the state that a step leads to, or raise `InputError` if the state forbids it."""
    if step not in _NEXT[state]:
        remedy = _NEW_KEYS if "invite again" in _NEXT[state] else None
        if state == "unknown":
            remedy = see("fleet list", "check the spelling")
        raise InputError(_OBJECTIONS[state].format(robot=robot), remedy)
    return _NEXT[state][step]
