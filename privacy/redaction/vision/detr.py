"""Turn the published weights of DETR (Carion et al., 2020) into an ONNX file.

The reference classes need torchvision. Only `covey models fetch` runs this.
"""

import math
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

WIDTH, HEADS, LAYERS = 256, 8, 6
BLOCKS = 3, 4, 6, 3  # ResNet-50
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
BACKBONE = "model.backbone.conv_encoder.model."


class Detr(nn.Module):
    """RGB [1, 3, h, w] from 0 to 1, to class shares [100, 92] and boxes [100, 4].

    A box is its centre and its size, as shares of the picture.
    """

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.weights = weights

    def forward(self, picture: Tensor) -> tuple[Tensor, Tensor]:
        mean, deviation = (torch.tensor(values).view(3, 1, 1) for values in (MEAN, DEVIATION))
        grid = self.backbone((picture - mean) / deviation)
        place = positions(grid[0, 0])
        encoded = grid.flatten(2)[0].T
        for layer in range(LAYERS):
            name = f"model.encoder.layers.{layer}."
            encoded = self.attend(name + "self_attn", encoded, place, encoded, place)
            encoded = self.feed_forward(name, encoded)
        query = self.weights["model.query_position_embeddings.weight"]
        decoded = torch.zeros_like(query)
        for layer in range(LAYERS):
            name = f"model.decoder.layers.{layer}."
            decoded = self.attend(name + "self_attn", decoded, query, decoded, query)
            decoded = self.attend(name + "encoder_attn", decoded, query, encoded, place)
            decoded = self.feed_forward(name, decoded)
        box = decoded = self.normalise("model.decoder.layernorm", decoded)
        for layer in range(2):
            box = self.linear(f"bbox_predictor.layers.{layer}", box).relu()
        box = self.linear("bbox_predictor.layers.2", box).sigmoid()
        return self.linear("class_labels_classifier", decoded).softmax(-1), box

    def backbone(self, x: Tensor) -> Tensor:
        x = functional.max_pool2d(self.convolve("conv1", "bn1", x, 2).relu(), 3, 2, 1)
        for stage, blocks in enumerate(BLOCKS, 1):
            for block in range(blocks):
                name, stride = f"layer{stage}.{block}.", 2 if stage > 1 and block == 0 else 1
                y = self.convolve(name + "conv1", name + "bn1", x).relu()
                y = self.convolve(name + "conv2", name + "bn2", y, stride).relu()
                y = self.convolve(name + "conv3", name + "bn3", y)
                if block == 0:
                    x = self.convolve(name + "downsample.0", name + "downsample.1", x, stride)
                x = (x + y).relu()
        return functional.conv2d(x, *self.pair("model.input_projection"))

    def convolve(self, name: str, norm: str, x: Tensor, stride: int = 1) -> Tensor:
        """With the batch norm that follows it folded in."""
        kernel = self.weights[f"{BACKBONE}{name}.weight"]
        gain, bias = self.pair(BACKBONE + norm)
        gain = gain / (self.weights[f"{BACKBONE}{norm}.running_var"] + 1e-5).sqrt()
        bias = bias - gain * self.weights[f"{BACKBONE}{norm}.running_mean"]
        padding = int(kernel.shape[-1]) // 2
        return functional.conv2d(x, kernel * gain.view(-1, 1, 1, 1), bias, stride, padding)

    def attend(self, name: str, x: Tensor, x_place: Tensor, y: Tensor, y_place: Tensor) -> Tensor:
        query, key, value = (
            self.linear(f"{name}.{part}_proj", projected)
            .view(-1, HEADS, WIDTH // HEADS)
            .transpose(0, 1)
            for part, projected in (("q", x + x_place), ("k", y + y_place), ("v", y))
        )
        shares = (query @ key.transpose(1, 2) / math.sqrt(WIDTH // HEADS)).softmax(-1)
        mixed = (shares @ value).transpose(0, 1).reshape(-1, WIDTH)
        return self.normalise(f"{name}_layer_norm", x + self.linear(f"{name}.out_proj", mixed))

    def feed_forward(self, name: str, x: Tensor) -> Tensor:
        change = self.linear(name + "fc2", self.linear(name + "fc1", x).relu())
        return self.normalise(name + "final_layer_norm", x + change)

    def linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, *self.pair(name))

    def normalise(self, name: str, x: Tensor) -> Tensor:
        return functional.layer_norm(x, (WIDTH,), *self.pair(name))

    def pair(self, name: str) -> tuple[Tensor, Tensor]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]


def positions(grid: Tensor) -> Tensor:
    """The sine code [h * w, WIDTH] of each place in a grid [h, w]: its row, then its column."""
    ones, quarter = torch.ones_like(grid), WIDTH // 4
    rates = 2 * math.pi / 10_000 ** (torch.arange(quarter) / quarter)
    rows, columns = (ones.cumsum(axis) / ones.sum(axis, keepdim=True) for axis in (0, 1))
    angles = torch.stack((rows, columns), 2).unsqueeze(3) * rates
    return torch.stack((angles.sin(), angles.cos()), 4).reshape(-1, WIDTH)


def export(weights: Path, out: Path) -> None:
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Detr(load_file(weights)).eval(),
            (torch.zeros(1, 3, 64, 96),),
            out,
            input_names=["picture"],
            output_names=["classes", "boxes"],
            dynamic_axes={"picture": {2: "height", 3: "width"}},
            opset_version=17,
            dynamo=False,  # the newer exporter needs onnxscript
        )
