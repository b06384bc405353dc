"""Run a policy or a script in the slots of one world."""

import numpy as np

from covey.core.errors import InputError
from covey.core.runtime import PolicyRuntime
from covey.core.values import Array
from covey.simulation.robot import Controller, MakesActors


class Driver:
    """A controller in some slots, each of which has a state of its own. For one thread.

    Raises `InputError` for a policy that reads a camera.
    """

    def __init__(self, controller: Controller, slots: int) -> None:
        if isinstance(controller, PolicyRuntime):
            require_no_cameras(controller)
        self._slots = slots
        if isinstance(controller, MakesActors):
            self._actor = controller.actor(slots)
            self._script = None
        else:
            self._script = controller

    def act(self, observation: Array) -> Array:
        """The next actions [slots, actuators]."""
        return self._script(observation) if self._script else self._actor.act(observation)

    def watch(self, observation: Array, wanted: Array) -> Array | None:
        """Follow every slot for one step. Gives the actions for the mask `wanted`, if any."""
        if self._script:
            return self._script(observation[wanted]) if wanted.any() else None
        action = self._actor.act(observation)
        return action[wanted] if wanted.any() else None

    def warm_up(self, observations: Array) -> None:
        """Show every slot these earlier observations [steps, observation], and do nothing."""
        if not self._script:
            for observation in observations:
                self._actor.act(np.tile(observation, (self._slots, 1)))

    def hand_back(self, slots: Array) -> None:
        """A takeover has ended in these slots, so plan afresh, as a robot's `Controller` does."""
        if not self._script and len(slots):
            self._actor.drop_chunks(slots)

    def reset(self, slots: Array) -> None:
        """Begin an episode in these slots."""
        if not self._script:
            self._actor.reset(slots)


def require_no_cameras(policy: PolicyRuntime) -> None:
    if policy.cameras:
        raise InputError(
            f"the policy reads the camera {policy.cameras[0].name}, and the simulator renders no "
            "pictures; `covey validate --fleet` judges such a policy by the fleet's own evidence"
        )
