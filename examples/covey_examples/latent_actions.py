"""A policy and a task that owns its whole loss: a conditional variational autoencoder, as in ACT.

In training, an encoder sees the demonstrated actions, and gives a latent style that explains how
they vary. On the robot the style is zero.

    covey policy build latent-actions --option inputs=6 --option outputs=6 ...

[task]
name = "latent-cloning"
"""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from covey.core.task import Cloning, ExampleTensors


class LatentActions(nn.Module):
    def __init__(self, *, inputs: int, outputs: int, latent: int = 2, hidden: int = 32) -> None:
        super().__init__()
        self.latent = latent
        self.encoder = nn.Linear(inputs + outputs, 2 * latent)
        self.decoder = nn.Sequential(
            nn.Linear(inputs + latent, hidden), nn.SiLU(), nn.Linear(hidden, outputs)
        )

    def forward(self, observation: Tensor) -> Tensor:
        """What is exported, and runs on the robot."""
        actions: Tensor = self.decoder(nn.functional.pad(observation, (0, self.latent)))
        return actions

    def reconstruct(self, observation: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The actions from a sampled style, and that style's divergence from the prior."""
        mean, log_variance = self.encoder(torch.cat([observation, actions], 1)).chunk(2, dim=1)
        style = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(dim=1) / 2
        return self.decoder(torch.cat([observation, style], 1)), divergence


class LatentCloning(Cloning):
    divergence_weight: NonNegativeFloat = 1.0

    def episode_loss(self, module: nn.Module, examples: ExampleTensors) -> Tensor:
        assert isinstance(module, LatentActions), "this task trains only latent-actions"
        actions, divergence = module.reconstruct(examples.inputs, examples.targets)
        if examples.mask is not None:  # a chunk may reach past the episode's end
            actions = actions.where(examples.mask, examples.targets)
        return (self.loss(actions, examples.targets) + self.divergence_weight * divergence).mean()
