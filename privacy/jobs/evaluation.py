"""Compare policies on the robots' stored episodes, in open loop.

Each policy runs as it would on the robot: with its state, its chunks and its pictures.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from typing import ClassVar, Self

import numpy as np
import torch
from pydantic import Field

from covey.core.data.episode_builder import holding
from covey.core.episode import ACTION, OBSERVATION, Episode
from covey.core.errors import InputError
from covey.core.learning.fitting import trial_episode
from covey.core.policy.contract import PolicyContract
from covey.core.protocol.consent import Purpose
from covey.core.release_file.operators import random_operators
from covey.core.runtime import PolicyRuntime
from covey.core.system import plugins
from covey.core.system.plugins import Choice
from covey.core.task import Examples, Task
from covey.core.values import Array, Digest, Value, sha256
from covey.privacy.dp.messages import MAX_OFFERED_FILES
from covey.privacy.jobs.base import Job, Query, Sum, add_sums
from covey.privacy.jobs.comparison import (
    HEADROOM,
    Encoding,
    ErrorComparison,
    PairedDifference,
    PolicyError,
    SumEstimates,
)
from covey.privacy.jobs.estimates import Estimate, half_width
from covey.privacy.jobs.magnitudes import vote
from covey.privacy.jobs.scales import EXPONENTS, Scales, from_public, from_votes

HOLDING = "holding position"
MAX_POLICIES = MAX_OFFERED_FILES
_MOST_STEPS = 10_000  # of one episode, evenly spaced
_JITTER = 0.5  # of each input's spread: the field is wider than a few public episodes
_BROKEN = 1e30  # the error of a policy whose actions are not numbers


class EvaluatedPolicy(Value):
    """A policy to evaluate. Its file is not in the job's JSON, since most robots hold it."""

    name: str = Field(max_length=200)
    sha256: Digest
    file: bytes = Field(default=b"", exclude=True, repr=False)

    @classmethod
    def of(cls, name: str, file: bytes) -> Self:
        return cls(name=name, sha256=sha256(file), file=file)

    @property
    def needs_episode(self) -> bool:
        """Whether its action depends on more than the step's own observation."""
        runtime = self._runtime
        return runtime.has_memory or bool(runtime.cameras) or runtime.chunk > 1

    def require_repeatable(self) -> None:
        """Raise `InputError` if it acts at random, since robots decline such a graph."""
        if names := random_operators(self.file, self._runtime.signature):
            raise InputError(
                f"{self.name} acts at random ({', '.join(names)}), so robots will not run it; "
                "export its mean or likeliest action, in evaluation mode"
            )

    def act(self, episode: Episode, examples: Examples) -> Array:
        """Its actions [examples, actuators] at the examples of this episode."""
        if not self.needs_episode:
            return self._runtime.play({OBSERVATION: examples.inputs})
        if examples.steps is None:
            raise InputError("the task does not say which step each example is from")
        observations = episode.channels[OBSERVATION][: examples.steps.max() + 1].copy()
        observations[examples.steps] = examples.inputs
        actions = self._runtime.play({**episode.channels, OBSERVATION: observations})
        return np.asarray(actions[examples.steps])

    def can_act_in(self, episode: Episode) -> bool:
        return all(camera.name in episode.channels for camera in self._runtime.cameras)

    @cached_property
    def _runtime(self) -> PolicyRuntime:
        return PolicyRuntime(self.file)


class Evaluation(Job):
    """Measure each policy's error on the task's examples, beside that of holding position.

    Without `scales` from public episodes, the first sum finds the errors' typical sizes. The sums
    after it repeat one measurement, whose cap rises as long as episodes are shown to reach it.
    """

    purpose: ClassVar[Purpose] = Purpose.TRAIN

    policies: tuple[EvaluatedPolicy, ...] = Field(min_length=1, max_length=MAX_POLICIES)
    contract: PolicyContract
    task: Choice
    scales: Scales | None = None
    measurements: int = Field(default=3, ge=1, le=100)
    by_joint: bool = False

    @property
    def sums(self) -> int:
        return self.measurements + (0 if self.scales else 1) + (1 if self.by_joint else 0)

    @cached_property
    def names(self) -> list[tuple[str, str | None]]:
        """What is compared: each policy with its hash, and last holding position if it applies."""
        names: list[tuple[str, str | None]] = [
            (policy.name, policy.sha256) for policy in self.policies
        ]
        blank = np.zeros((1, self.contract.observation_size))
        is_continuous = not (self._task.discrete or self.contract.choices)
        if is_continuous and holding(self.contract, blank) is not None:
            names.append((HOLDING, None))
        return names

    @cached_property
    def encoding(self) -> Encoding:
        return Encoding(len(self.names))

    def policy_files(self) -> dict[str, bytes]:
        return {policy.sha256: policy.file for policy in self.policies}

    def with_policy_files(self, file: Callable[[str], bytes]) -> Self:
        policies = [
            EvaluatedPolicy.of(policy.name, file(policy.sha256)) for policy in self.policies
        ]
        return self.model_copy(update={"policies": tuple(policies)})

    def require_fit(self) -> None:
        """Raise `InputError` if the task's examples cannot judge these policies."""
        for policy in self.policies:
            policy.require_repeatable()
        needs_steps = not self._teaches_one_action or any(
            policy.needs_episode for policy in self.policies
        )
        episode = trial_episode(self._task, self.contract) if needs_steps else None
        if episode and self._task.examples(episode).steps is None:
            raise InputError(
                f"to judge a policy with memory, chunks, choices or cameras, the task "
                f"{self.task.name} must say which step each example is from: return "
                "Examples(inputs, targets, steps)"
            )

    def next_query(self, sums: Sequence[Sum]) -> Query | None:
        if self.scales is None and not sums:
            return {"ask": "magnitudes"}
        if not (latest := _latest_measurements(sums)):
            first = self.scales or from_votes(sums[0].total, sums[0].noise, len(self.names))
            return {"ask": "errors", "scales": first.model_dump(mode="json")} if first else None
        if sums[-1].query["ask"] == "joints":
            return None
        pooled = add_sums(latest)
        scales = Scales.model_validate(pooled.query["scales"])
        capped = self.encoding.shown_capped(pooled.total, pooled.noise)
        reserved = 1 if self.by_joint else 0
        if len(sums) + reserved < self.sums and (capped or pooled.noise):
            if capped:
                scales = scales.times(3 if capped < 0.6 else 10)
            return {"ask": "errors", "scales": scales.model_dump(mode="json")}
        return pooled.query | {"ask": "joints"} if self.by_joint else None

    def size(self, query: Query) -> int:
        if query["ask"] == "magnitudes":
            return len(self.encoding.design) * len(EXPONENTS)
        if query["ask"] == "joints":
            return len(self.names) * len(self.contract.actuators)
        return self.encoding.size

    def contribution(self, episode: Episode, query: Query) -> Array | None:
        if query["ask"] == "joints":
            if (compared := self._outputs(episode)) is None:
                return None
            outputs, targets = compared
            errors = np.square(outputs - targets[:, : outputs.shape[2]]).mean(axis=1)
            return np.asarray(errors / self._joint_caps(query)[:, None]).ravel()
        if (errors := self.errors(episode)) is None:
            return None
        if query["ask"] == "errors":
            return self.encoding.row(errors, Scales.model_validate(query["scales"]))
        quantities: Array = self.encoding.design @ errors
        votes = [vote(quantity, EXPONENTS) for quantity in quantities]
        return np.asarray(np.concatenate(votes) / math.sqrt(len(quantities)))

    def result(self, sums: Sequence[Sum]) -> ErrorComparison:
        measured = self._read(_latest_measurements(sums))
        all_sums = self._read([answer for answer in sums if answer.query["ask"] == "errors"])
        if measured and all_sums:  # no cap touches the count or the wins
            measured = replace(measured, episodes=all_sums.episodes, wins=all_sums.wins)
        joints = sums[-1] if sums[-1].query["ask"] == "joints" else None
        return self._named(measured, joints)

    def errors(self, episode: Episode) -> Array | None:
        """Each policy's error on one episode, or None if the task finds no example in it.

        It is twice the task's loss over the number of outputs: by default, the mean squared error.
        Under a task that teaches chunks or choices, it is that error of the executed action.
        """
        if (compared := self._outputs(episode)) is None:
            return None
        outputs, targets = map(torch.tensor, compared)
        loss = self._task.loss if self._teaches_one_action else partial(Task.loss, self._task)
        losses = np.array([float(loss(actions, targets).mean()) for actions in outputs])
        errors = 2 * losses / outputs.shape[2]
        return np.asarray(np.nan_to_num(errors, nan=_BROKEN).clip(-_BROKEN, _BROKEN))

    def in_the_clear(self, episodes: Sequence[Episode]) -> ErrorComparison:
        """Compare the policies on episodes that need no privacy, with no noise and no cap."""
        rows = [errors for episode in episodes if (errors := self.errors(episode)) is not None]
        if not rows:
            return self._named(None, None)
        sizes = np.abs(np.array(rows) @ self.encoding.design.T).max(axis=0)
        sizes = np.maximum(sizes, 1e-9 * sizes.max() + 1e-30)
        scales = Scales(centres=(0.0,) * len(self.names), sizes=sizes.tolist())
        total = np.sum([self.encoding.row(errors, scales) for errors in rows], axis=0)
        return self._named(self.encoding.read(total, 0.0, scales), None)

    def scaled_by(self, episodes: Sequence[Episode]) -> Self:
        """The same evaluation with its caps from public episodes, if they have any examples."""
        episodes = episodes[:: len(episodes) // 200 + 1]
        measured = [(episode, self.errors(episode)) for episode in episodes]
        usable = [episode for episode, errors in measured if errors is not None]
        if not usable:
            return self
        errors = [errors for _, errors in measured if errors is not None]
        examples = [self._task.examples(episode).spread(200) for episode in usable]
        jitter = _JITTER * np.concatenate([part.inputs for part in examples]).std(axis=0)
        rng, parts = np.random.default_rng(0), []
        for episode, part in zip(usable, examples, strict=True):
            moved = part.inputs + jitter * rng.standard_normal(part.inputs.shape)
            parts.append(self._actions(episode, replace(part, inputs=moved)))
        actions = np.concatenate(parts, axis=1)
        apart = [
            np.square(actions[one] - actions[other]).mean() for one, other in self.encoding.pairs
        ]
        apart = np.nan_to_num(apart, nan=_BROKEN).clip(0, _BROKEN).tolist()
        scales = from_public(np.array(errors), apart, holds=len(self.names) > len(self.policies))
        return self.model_copy(update={"scales": scales})

    @cached_property
    def _task(self) -> Task:
        task: Task = plugins.configure("tasks", self.task)
        return task.model_copy(update={"inputs": (OBSERVATION,)})  # a policy takes its own pictures

    @cached_property
    def _teaches_one_action(self) -> bool:
        actuators = len(self.contract.actuators)
        return not self._task.discrete and self._task.outputs(actuators) == actuators

    def _outputs(self, episode: Episode) -> tuple[Array, Array] | None:
        """The actions [policies, examples, outputs], and the targets [examples, ...]."""
        try:
            examples = self._task.examples(episode).spread(_MOST_STEPS)
        except KeyError:  # the episode lacks a channel that the task needs
            return None
        if not all(policy.can_act_in(episode) for policy in self.policies):
            return None
        inputs, targets = examples.inputs, examples.targets
        if not self._teaches_one_action:
            targets = episode.channels[ACTION][examples.steps]
        if not (len(inputs) and np.isfinite(inputs).all() and np.isfinite(targets).all()):
            return None
        return self._actions(episode, examples), targets.astype(float)

    def _read(self, measurements: Sequence[Sum]) -> SumEstimates | None:
        if not measurements:
            return None
        pooled = add_sums(measurements)
        scales = Scales.model_validate(pooled.query["scales"])
        return self.encoding.read(pooled.total, pooled.noise, scales, len(measurements))

    def _actions(self, episode: Episode, examples: Examples) -> Array:
        actions, inputs = (
            [policy.act(episode, examples) for policy in self.policies],
            examples.inputs,
        )
        if len(self.names) > len(actions) and (held := holding(self.contract, inputs)) is not None:
            actions.append(held)
        return np.array(actions, dtype=float)

    def _joint_caps(self, query: Query) -> Array:
        """A few joints usually hold most of the error, so the cap leaves twice the room."""
        scales, count = Scales.model_validate(query["scales"]), len(self.names)
        room = 2 * HEADROOM * math.sqrt(count * len(self.contract.actuators))
        return np.asarray(room * np.hypot(scales.centres, scales.sizes[:count]))

    def _by_joint(self, joints: Sum, episodes: Estimate) -> list[dict[str, Estimate]]:
        """No squares were summed, so a joint's spread is taken to be twice its mean."""
        caps, count = self._joint_caps(joints.query), episodes.value
        count_noise = (episodes.high - episodes.value) / 2 / count
        by_policy = []
        for cap, totals in zip(caps, joints.total.reshape(len(caps), -1), strict=True):
            errors = {}
            for actuator, mean in zip(self.contract.actuators, cap * totals / count, strict=True):
                noise = (cap * joints.noise / count) ** 2 + (mean * count_noise) ** 2
                half = half_width(noise, (2 * mean) ** 2 / count, count)
                errors[actuator.name] = Estimate.around(float(mean), half, 0)
            by_policy.append(errors)
        return by_policy

    def _named(self, measured: SumEstimates | None, joints: Sum | None) -> ErrorComparison:
        if measured is None:
            return ErrorComparison(
                policies=tuple(
                    PolicyError(name=name, sha256=sha, error=None) for name, sha in self.names
                ),
                problem="too few episodes took part to tell anything from the noise",
            )
        count, too_many_capped = len(self.names), measured.too_many_capped
        means = [None if too_many_capped else mean for mean in measured.means]
        by_joint: Sequence[dict[str, Estimate] | None] = [None] * count
        if joints and not too_many_capped:
            by_joint = self._by_joint(joints, measured.episodes)
        policies = [
            PolicyError(name=name, sha256=digest, error=means[index], joints=by_joint[index])
            for index, (name, digest) in enumerate(self.names)
        ]
        pairs = [
            PairedDifference(
                first=policies[first].name,
                second=policies[second].name,
                difference=difference,
                wins=wins,
            )
            for (first, second), difference, wins in zip(
                self.encoding.pairs, means[count:], measured.wins, strict=True
            )
        ]
        problem = (
            f"{measured.capped.value:.0%} of the episodes were above the highest cap, "
            "which would distort the means"
        )
        return ErrorComparison(
            policies=tuple(policies),
            pairs=tuple(pairs),
            episodes=measured.episodes,
            capped=measured.capped,
            problem=problem if too_many_capped else None,
        )


def _latest_measurements(sums: Sequence[Sum]) -> list[Sum]:
    """Those at the highest cap. The others were cut down too often to be of use."""
    measurements = [answer for answer in reversed(sums) if answer.query["ask"] == "errors"]
    return list(takewhile(lambda answer: answer.query == measurements[0].query, measurements))
