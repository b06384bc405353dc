"""Run a policy's file through a suite, in batches that give the same bits wherever they run."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from covey.core.runtime import PolicyRuntime
from covey.core.values import Array, Value
from covey.simulation.backends.choice import Backend
from covey.simulation.backends.parallel import ParallelMap
from covey.simulation.episodes.closed_loop import Outcomes, run_episodes
from covey.simulation.evidence.suites import Suite
from covey.simulation.evidence.verdicts import Group, SuccessComparison
from covey.simulation.robot import RobotKind

BATCH = 256
_TIMED, _RANK = 200, 196  # the 196th of 200 bounds the 95th percentile, with 95% confidence


class Runs(Value):
    """One policy in one scenario, with a value for each episode."""

    succeeded: tuple[bool, ...]
    fell: tuple[bool, ...]
    steps: tuple[int, ...]
    intervened: tuple[bool, ...]  # the task failed, or an operator would have taken over
    not_finite: tuple[bool, ...]
    power_w: tuple[float, ...]
    jerk: tuple[float, ...]
    torque_nm: tuple[float, ...]
    saturation: tuple[float, ...]


class ScenarioResult(Value):
    """The current policy and the candidate, on the same episodes."""

    name: str
    group: Group
    conditions: tuple[dict[str, float], ...]
    before: Runs
    after: Runs

    def compared(self, field: str = "succeeded") -> SuccessComparison:
        before, after = (np.array(getattr(runs, field)) for runs in (self.before, self.after))
        return SuccessComparison(
            name=self.name,
            group=self.group,
            episodes=len(before),
            before=int(before.sum()),
            won=int((after & ~before).sum()),
            lost=int((before & ~after).sum()),
        )


@dataclass(frozen=True)
class Measurement:
    runs: Runs
    extremes: Array  # [some, observation]: the least and greatest seen in episodes that succeeded


@dataclass(frozen=True)
class SuiteRunner:
    robot: RobotKind
    backend: Backend

    def play(self, policy: PolicyRuntime, suite: Suite, *, film: bool = False) -> Outcomes:
        """One batch, in this process."""
        rng = np.random.default_rng(suite.stream)
        return run_episodes(
            self.robot, policy, suite.conditions, rng, film=film, backend=self.backend
        )

    def measure(
        self, work: Sequence[tuple[bytes, Suite]], map_: ParallelMap
    ) -> Iterator[Measurement]:
        """A result for each ONNX file and suite."""
        batches = [[(onnx, part) for part in _batches(suite)] for onnx, suite in work]
        done = map_(self._measure, [part for parts in batches for part in parts])
        for parts in batches:
            measured = list(islice(done, len(parts)))
            fields = {
                name: [value for batch in measured for value in getattr(batch.runs, name)]
                for name in Runs.model_fields
            }
            extremes = np.concatenate([batch.extremes for batch in measured])
            yield Measurement(Runs.model_validate(fields), extremes)

    def _measure(self, batch: tuple[bytes, Suite]) -> Measurement:
        policy, suite = PolicyRuntime(batch[0]), batch[1]
        rng = np.random.default_rng(suite.stream)
        outcomes = run_episodes(
            self.robot, policy, suite.conditions, rng, measure=True, backend=self.backend
        )
        fields = {name: values.round(6) for name, values in vars(outcomes.effort).items()} | {
            "succeeded": outcomes.succeeded,
            "fell": outcomes.fell,
            "steps": outcomes.steps,
            "intervened": outcomes.struggled | ~outcomes.succeeded,
            "not_finite": outcomes.not_finite,
        }
        runs = Runs.model_validate({name: values.tolist() for name, values in fields.items()})
        assert outcomes.extremes is not None
        return Measurement(runs, np.concatenate(outcomes.extremes[:, outcomes.succeeded]))


def inference_ms(policy: PolicyRuntime) -> float:
    """An upper bound on the 95th percentile of one step's time, on one core of this machine.

    It counts the thread's own time, so that a busy machine does not fail a policy. Of a
    policy with chunks it times only steps that run the network, since they must fit a step too.
    """
    contract, actor, times_s = policy.header.contract, policy.actor(), []
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((_TIMED, 1, contract.observation_size))
    pictures = {
        camera.name: rng.integers(256, size=(1, camera.height, camera.width, 3), dtype=np.uint8)
        for camera in policy.cameras
    }
    for observation in contract.observation_offset + noise / contract.observation_scale:
        actor.reset()
        started = time.thread_time()
        actor.act(observation, pictures)
        times_s.append(time.thread_time() - started)
    return 1000 * sorted(times_s)[_RANK - 1]


def _batches(suite: Suite) -> list[Suite]:
    """A trailing zero changes no seed, so a suite of one batch draws as it does in `play`."""
    return [
        replace(suite, conditions=suite.conditions[i : i + BATCH], stream=(*suite.stream, i))
        for i in range(0, len(suite.conditions), BATCH)
    ]
