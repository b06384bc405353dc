"""The control loop's policy. It follows the slots, and imports neither torch nor Flower."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

from numpy.typing import ArrayLike

from covey.client.updates import slot_state
from covey.client.updates.probation import Outcome
from covey.client.updates.slot_state import Index
from covey.client.updates.slots import Slots
from covey.core.errors import InputError, RefusedError
from covey.core.inference.network import GraphRunError
from covey.core.policy.manifest import Manifest
from covey.core.runtime import RealtimePolicy
from covey.core.values import Array

_log = logging.getLogger(__name__)


class NoActionError(RefusedError):
    """The `Controller` has no safe action to give. Stop the robot, or hand it to a person.

    No policy can run, no episode has begun, the observation is not finite, or the policy failed.

        try:
            robot.apply(policy(observation))
        except NoActionError:
            robot.stop()
    """


class Controller:
    """Runs the installed policy in your control loop, and takes up new releases between episodes.

    Use it from one thread. The policy changes in `begin_episode`, and nowhere else. Raises
    `InputError` if the directory is no robot's, and `NoActionError` when there is no finite action.

        policy = Controller("/var/lib/covey")
        policy.begin_episode()
        action = policy(observation)
    """

    def __init__(self, robot_directory: Path | str) -> None:
        if not (path := Path(robot_directory)).joinpath("robot.toml").is_file():
            raise InputError(f"{path}: not a robot directory, for it has no robot.toml")
        self._slots = Slots(path / "policies")
        self._policy: RealtimePolicy | None = None
        self._shadow: RealtimePolicy | None = None
        self._in_episode = False

    def begin_episode(self) -> Manifest:
        """Load the active release, clear its recurrent state and chunk, and return its manifest.

        The manifest's contract has the joints' gains. Raises `NoActionError` if no policy runs.
        """
        self._in_episode = False
        running, self._policy = self._policy, None
        try:
            index = self._slots.index
        except (InputError, OSError) as error:
            _log.warning("the slots cannot be read: %s", error)
            index = Index()
        index = self._ruled(index, lambda now: self._slots.judged(now, between_episodes=True))
        if running and not index.active and not index.bars(running.manifest.version):
            index = index.but(active=running.manifest)  # the disk is damaged, and memory is not
        while (manifest := index.active) and not self._policy:
            if index.on_trial:  # before loading it, which may be what crashes
                self._report(manifest, "began")
            try:
                self._policy = self._loaded(manifest, running)
            except (RefusedError, InputError, OSError) as error:
                _log.warning("release %d cannot run: %s", manifest.version, error)
                index = self._passed_over(index, manifest, whole=isinstance(error, InputError))
        if self._policy is None:
            raise NoActionError("no policy can run; see `covey robot status`")
        shadow, self._shadow = self._shadow, None
        with suppress(RefusedError, InputError, OSError):
            self._shadow = self._loaded(index.shadow, shadow) if index.shadow else None
        for policy in filter(None, (self._policy, self._shadow)):
            policy.reset()
        self._in_episode = True
        return self._policy.manifest

    def __call__(
        self,
        observation: ArrayLike,
        pictures: Mapping[str, ArrayLike] | None = None,
        *,
        taken_over: bool = False,
    ) -> Array:
        """The action [actuators] for one raw observation [inputs]. It is never NaN or infinite.

        Call it at every step, also while an operator has `taken_over`. `pictures` holds uint8
        [height, width, 3] in RGB for each of the contract's cameras. Recurrent state lasts for the
        episode. A chunk is dropped when a takeover ends, and at an observation that is not finite.
        """
        policy = self._policy
        if policy is None or not self._in_episode:
            raise NoActionError("there is no episode; call begin_episode first")
        try:
            action = policy.act(observation, pictures, taken_over)
        except GraphRunError as error:
            self.end_episode("faulted")
            raise NoActionError(str(error)) from None
        if action is None:
            raise NoActionError("the observation is not finite")
        return action

    @property
    def outside(self) -> bool:
        """Whether the last observation left the range that the release was certified for."""
        return self._policy is not None and self._policy.outside

    def outside_terms(self) -> list[str]:
        """The names of the last observation's terms that left the certified range."""
        return self._policy.outside_terms() if self._policy else []

    @property
    def shadow(self) -> Manifest | None:
        """The manifest of the release that runs as a shadow in this episode, if there is one."""
        return self._shadow.manifest if self._shadow else None

    def shadow_action(
        self,
        observation: ArrayLike,
        pictures: Mapping[str, ArrayLike] | None = None,
        *,
        taken_over: bool = False,
    ) -> Array | None:
        """What the shadow would do. It has a state of its own, so call it at every step or at none.

        None if there is no shadow, if it fails, or if it reads a camera that `pictures` lacks.
        """
        if (shadow := self._shadow) is None:
            return None
        if any(pictures is None or name not in pictures for name in shadow.cameras):
            shadow.skip()
            return None
        try:
            return shadow.act(observation, pictures, taken_over)
        except GraphRunError:
            return None

    def end_episode(self, outcome: Literal["succeeded", "failed", "fell", "faulted"]) -> None:
        """Report the outcome, by which a new release is judged. Count a takeover as "failed"."""
        if outcome not in ("succeeded", "failed", "fell", "faulted"):
            raise InputError(f"{outcome!r}: an episode has succeeded, failed, fell or faulted")
        if self._policy and self._in_episode:
            self._in_episode = False
            self._report(self._policy.manifest, outcome)
            with suppress(InputError, OSError):
                self._slots.change(self._slots.judged)

    def _loaded(self, manifest: Manifest, running: RealtimePolicy | None) -> RealtimePolicy:
        if running and running.manifest == manifest:
            return running
        return RealtimePolicy(manifest, self._slots.onnx(manifest))

    def _passed_over(self, index: Index, manifest: Manifest, *, whole: bool) -> Index:
        """A damaged file is fetched again. A whole one that does not load has failed its trial."""
        if whole:
            self._report(manifest, "faulted")
        self._ruled(index, self._slots.judged if whole else self._slots.undamaged)
        return slot_state.without(index, {manifest.version})

    def _ruled(self, index: Index, rule: Callable[[Index], Index]) -> Index:
        """On a full disk the rule still holds, in memory."""
        with suppress(InputError, OSError):
            index = rule(index)
            index = self._slots.change(rule)
        return index

    def _report(self, manifest: Manifest, word: Outcome | Literal["began"]) -> None:
        try:
            self._slots.report(manifest.policy_sha256, word)
        except OSError as error:
            _log.warning("an outcome was not kept: %s", error)
