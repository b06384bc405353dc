"""Fit a task to a policy, and refuse a pair that cannot train, before any robot is asked.

A robot must hide an episode's failure, and would pay for a run in which it learns nothing. So the
task is tried here, on an episode that is made up.
"""

from collections import defaultdict
from datetime import UTC, datetime
from typing import Any

import numpy as np

from covey.core.episode import ACTION, OBSERVATION, OPERATOR, PROPOSED, Episode, EpisodeHeader
from covey.core.errors import InputError
from covey.core.learning.objective import Objective
from covey.core.policy.contract import PolicyContract
from covey.core.policy.spec import ModelSpec
from covey.core.runtime import PolicyRuntime
from covey.core.system import plugins
from covey.core.system.plugins import Choice
from covey.core.task import AdvantageWeighted, Imitation, Task
from covey.core.values import Array

_TRIAL_STEPS, _TRIAL_EXAMPLES = 8, 2


def fitted_task(choice: Choice, policy: PolicyRuntime) -> Choice:
    """The task with the inputs, the chunk and the choices that follow from the policy.

    Raises `InputError` if an option that was given disagrees, or the task cannot teach the policy.
    """
    task: Task = plugins.configure("tasks", choice)
    contract, name = policy.header.contract, choice.name
    needed: dict[str, Any] = {"inputs": input_channels(policy)}
    if isinstance(task, Imitation):
        needed |= {
            "chunk": policy.chunk,
            "classes": len(contract.choices) or None,
            "choices": tuple(option.action for option in contract.choices),
        }
    elif isinstance(task, AdvantageWeighted) and (policy.chunk > 1 or contract.choices):
        raise InputError(
            f"the task {name} needs a policy that gives one continuous action a step; for chunks "
            "and choices, use corrections or cloning"
        )
    changes = {option: value for option, value in needed.items() if getattr(task, option) != value}
    for option, value in changes.items():
        if (given := getattr(task, option)) != type(task).model_fields[option].default:
            raise InputError(
                f"the task {name} has {option} = {_shown(given)}, and the policy needs "
                f"{_shown(value)}; leave it out, and it follows from the policy"
            )
    choice = Choice.model_validate(choice.model_dump() | changes)
    task = plugins.configure("tasks", choice)
    outputs = len(contract.choices) or policy.chunk * len(contract.actuators)
    taught = task.outputs(len(contract.actuators))
    if (taught, task.discrete) != (outputs, bool(contract.choices)):
        kind = "scores of choices" if contract.choices else "values"
        raise InputError(
            f"the task {name} does not fit the policy, which gives {outputs} {kind}; use "
            "corrections or cloning, or override the task's `outputs` and `discrete`"
        )
    return choice


def input_channels(policy: PolicyRuntime) -> tuple[str, ...]:
    """The channels of an episode that the policy's module takes, side by side."""
    if policy.header.architecture:
        return tuple(policy.signature.reads)
    return (OBSERVATION, *(camera.name for camera in policy.cameras))


def require_trainable(
    choice: Choice, contract: PolicyContract, spec: ModelSpec, weights: Array
) -> None:
    """Raise `InputError` unless a fitted task gives this model a gradient."""
    task: Task = plugins.configure("tasks", choice)
    if not (episode := trial_episode(task, contract)):
        return
    objective = Objective(spec, task, _TRIAL_EXAMPLES, _TRIAL_EXAMPLES)
    objective.model.load(weights)
    try:
        if encoded := objective.encode(episode):
            objective.gradient(encoded)
    except Exception as error:  # it runs the user's task and module
        cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise InputError(f"the task {choice.name} cannot train this policy: {cause}") from None


def trial_episode(task: Task, contract: PolicyContract) -> Episode | None:
    """A short episode that ends in a takeover. None if the task needs more than can be made up."""

    def rows(row: Any) -> Array:
        return np.broadcast_to(np.asarray(row, np.float32), (_TRIAL_STEPS, len(row)))

    action = contract.choices[0].action if contract.choices else np.zeros(len(contract.actuators))
    channels = defaultdict[str, Array](lambda: rows([1.0]))
    channels |= {camera.name: rows(np.zeros(camera.size)) for camera in contract.cameras}
    channels |= {
        OBSERVATION: rows(contract.observation_offset),
        ACTION: rows(action),
        PROPOSED: rows(action),
        OPERATOR: (np.arange(_TRIAL_STEPS)[:, None] >= _TRIAL_STEPS // 2).astype(np.float32),
    }
    episode = Episode(EpisodeHeader(started=datetime.now(UTC), succeeded=True), channels)
    try:
        task.examples(episode)
    except Exception:  # it may read channels of its own, whose sizes only the robots know
        return None
    return episode


def _shown(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value or "none"
