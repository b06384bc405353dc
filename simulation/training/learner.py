"""A policy that is being trained in simulation: one interface, with or without memory."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from covey.core.errors import InputError
from covey.core.model.graph.module import GraphModule, State
from covey.core.model.onnx_file import to_onnx
from covey.core.model.trainable import network_of
from covey.core.policy.spec import Policy
from covey.core.runtime import PolicyRuntime
from covey.core.values import Array


class Learner:
    """Its actions are those before the contract's limit. Without memory, a state is empty.

    Raises `InputError` for a policy that PPO cannot train.
    """

    def __init__(self, policy: Policy) -> None:
        require_refinable(PolicyRuntime(to_onnx(policy)))
        self.module = module = network_of(policy.architecture, policy.weights)
        self.trained = [tensor for tensor in module.parameters() if tensor.requires_grad]
        self._recurrent = module if isinstance(module, GraphModule) and module.has_memory else None

    def weights(self) -> Array:
        return nn.utils.parameters_to_vector(self.trained).detach().numpy()

    def initial_state(self, slots: int) -> State:
        return self._recurrent.initial_state(slots) if self._recurrent else ()

    def step(self, observation: Tensor, state: State) -> tuple[Tensor, State]:
        """The actions [slots, actuators] and the next state, which is in memory of its own."""
        if not self._recurrent:
            return self.module(observation), ()
        actions, state = self._recurrent.sequence(observation[None], state)
        return actions[0], tuple(part.clone() for part in state)

    def unroll(self, observations: Tensor, states: State, starts: Tensor) -> Tensor:
        """The actions [steps, slots, actuators] of a recurrent policy through a stored rollout.

        `states` were those before each step, and `starts` [steps, slots] marks where an episode
        began. Each piece of an episode runs as one sequence, from the state that it began with.
        """
        assert self._recurrent
        starts, steps = starts.clone(), torch.arange(len(starts))[:, None]
        starts[0] = True
        slots, firsts = starts.T.nonzero().T  # of each piece, slot by slot
        pieces = starts.T.flatten().cumsum(0).reshape(starts.T.shape).T - 1
        padded = observations[(firsts + steps).clamp(max=len(starts) - 1), slots]
        actions, _ = self._recurrent.sequence(padded, tuple(part[firsts, slots] for part in states))
        return actions[steps - firsts[pieces], pieces]

    def states_at(self, episodes: Sequence[Array], rows: Sequence[Array]) -> State:
        """The states before these rows of each episode's observations, one after another."""
        owners = torch.from_numpy(np.repeat(np.arange(len(rows)), [len(part) for part in rows]))
        steps = torch.from_numpy(np.concatenate([np.zeros(0, dtype=int), *rows]))
        wanted, state = self.initial_state(len(steps)), self.initial_state(len(episodes))
        if not (self._recurrent and len(steps)):
            return wanted
        sequences = [torch.tensor(episode, dtype=torch.float32) for episode in episodes]
        with torch.no_grad():
            for step, observation in enumerate(nn.utils.rnn.pad_sequence(sequences)[: steps.max()]):
                _, state = self.step(observation, state)
                due = steps == step + 1
                for kept, part in zip(wanted, state, strict=True):
                    kept[due] = part[owners[due]]
        return wanted


def require_refinable(policy: PolicyRuntime) -> None:
    """Raise `InputError` unless the policy turns an observation into one continuous action."""
    if policy.cameras:
        cause = f"reads the camera {policy.cameras[0].name}, and the simulator renders no pictures"
    elif policy.header.contract.choices:
        cause = "chooses between discrete actions, and PPO here explores continuous ones"
    elif policy.chunk > 1:
        cause = f"gives chunks of {policy.chunk} actions, and PPO here needs one a step"
    else:
        return
    raise InputError(
        f"this policy cannot be refined in simulation: it {cause}; "
        "train it on the robots' episodes with `covey train start`"
    )
