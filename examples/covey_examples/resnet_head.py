"""A policy: a frozen ResNet-18 encodes a picture, and a small head gives a chunk of actions.

Fetch the encoder's weights once on each machine; nothing is downloaded during a run:

    hf download timm/resnet18.a1_in1k model.safetensors
"""

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import load_file
from torch import Tensor, nn

from covey.core.errors import InputError

WEIGHTS = "timm/resnet18.a1_in1k", "model.safetensors"


def resnet_head(*, outputs: int, image_size: int = 96, hidden: int = 64) -> nn.Module:
    """The arguments are the factory's options. Only parameters that require gradients train."""
    if not isinstance(path := try_to_load_from_cache(*WEIGHTS), str):
        raise InputError(f"the encoder is missing; run `hf download {' '.join(WEIGHTS)}`")
    encoder = _Encoder()
    encoder.load_state_dict(
        {name: tensor for name, tensor in load_file(path).items() if name[:3] != "fc."}
    )
    # Covey runs the frozen front of a Sequential once for each example, not in every round.
    return nn.Sequential(
        nn.Unflatten(1, (3, image_size, image_size)),
        encoder.requires_grad_(False),
        nn.LayerNorm(512, elementwise_affine=False),
        nn.Linear(512, hidden),
        nn.SiLU(),
        nn.Linear(hidden, outputs),
    )


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _normed_convolution(inputs, width, 3, stride=width // inputs)
        self.conv2, self.bn2 = _normed_convolution(width, width, 3, stride=1)
        shortcut = _normed_convolution(inputs, width, 1, stride=2) if width > inputs else ()
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.downsample(x) + self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())))


class _Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = _normed_convolution(3, 64, 7, stride=2)
        self.relu, self.pool = nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        for number, width in enumerate((64, 128, 256, 512), start=1):
            blocks = _Block(max(width // 2, 64), width), _Block(width, width)
            self.add_module(f"layer{number}", nn.Sequential(*blocks))

    def forward(self, pictures: Tensor) -> Tensor:
        mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        x = (pictures - mean) / spread  # ImageNet's, which are public
        for layer in self.children():
            x = layer(x)
        return torch.mean(x, dim=(2, 3))


def _normed_convolution(inputs: int, outputs: int, size: int, stride: int) -> tuple[nn.Module, ...]:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
