"""Export a LeRobot ACT checkpoint to ONNX. It runs in lerobot's environment, and imports no Covey.

    python act_worker.py CHECKPOINT FOLDER

It writes graph.onnx, with the normalisation inside, and trial.npz: a few observations, and the
actions that lerobot's `select_action` gave when it saw them in turn.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lerobot.configs.policies import PreTrainedConfig
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.policies.factory import make_pre_post_processors
from lerobot.processor import NormalizerProcessorStep, RenameObservationsProcessorStep
from lerobot.utils.constants import ACTION, OBS_IMAGES

_OBSERVATIONS = 7
_ENSEMBLED_STEPS = 8  # each of them runs the network


class Pipeline(torch.nn.Module):
    """From raw observations to a chunk of raw actions. Its weights keep the checkpoint's names."""

    def __init__(self, policy: Any, before: Any, after: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self._cameras = policy.model, list(policy.config.image_features)
        self._before, self._after, self._names = before, after, names

    def forward(self, *inputs: torch.Tensor) -> Any:
        batch = self._before(dict(zip(self._names, inputs, strict=True)))
        if self._cameras:
            batch[OBS_IMAGES] = [batch[name] for name in self._cameras]
        return self._after(self.model(batch)[0])


def load(checkpoint: Path) -> tuple[Any, Any, Any]:
    """The policy and its two processors, on the CPU."""
    config = PreTrainedConfig.from_pretrained(checkpoint)
    config.device = "cpu"
    config.pretrained_backbone_weights = None  # the checkpoint replaces them, so download none
    on_cpu = {"device_processor": {"device": "cpu"}}
    before, after = make_pre_post_processors(
        config, str(checkpoint), preprocessor_overrides=on_cpu, postprocessor_overrides=on_cpu
    )
    return ACTPolicy.from_pretrained(checkpoint, config=config, strict=True), before, after


def observations(config: Any, before: Any) -> dict[str, Any]:
    """Random ones near the training data, by the names that the robot gives them."""
    robot_names, statistics = {}, {}
    for step in before.steps:
        if isinstance(step, RenameObservationsProcessorStep):
            robot_names = {new: old for old, new in step.rename_map.items()}
        elif isinstance(step, NormalizerProcessorStep):
            statistics = step.state_dict()
    rng, drawn = np.random.default_rng(0), dict[str, Any]()
    for name, feature in config.input_features.items():
        shape = _OBSERVATIONS, *feature.shape
        if name in config.image_features:
            drawn[name] = rng.integers(0, 256, shape, dtype=np.uint8)
        elif feature in (config.robot_state_feature, config.env_state_feature):
            mean = np.asarray(statistics.get(f"{name}.mean", 0.0))
            spread = np.asarray(statistics.get(f"{name}.std", 1.0))
            drawn[name] = (mean + spread * rng.standard_normal(shape)).astype(np.float32)
    return {robot_names.get(name, name): values for name, values in drawn.items()}


def tensors(seen: dict[str, Any], rows: slice) -> dict[str, torch.Tensor]:
    batch = {name: torch.tensor(values[rows]) for name, values in seen.items()}
    return {
        name: values / 255 if values.dtype == torch.uint8 else values
        for name, values in batch.items()
    }


def main(checkpoint: Path, folder: Path) -> None:
    policy, before, after = load(checkpoint)
    config, actions = policy.config, []
    seen = observations(config, before)
    is_ensembled = config.temporal_ensemble_coeff is not None
    for step in range(_ENSEMBLED_STEPS if is_ensembled else 2 * config.n_action_steps + 1):
        row = step % _OBSERVATIONS
        action = policy.select_action(before(tensors(seen, slice(row, row + 1))))
        actions.append(after(action)[0].numpy())
    trial: dict[str, Any] = seen | {ACTION: np.stack(actions)}
    np.savez(folder / "trial.npz", **trial)
    with torch.no_grad():
        torch.onnx.export(
            Pipeline(policy, before, after, list(seen)).eval(),
            tuple(tensors(seen, slice(2)).values()),
            folder / "graph.onnx",
            input_names=list(seen),
            output_names=[ACTION],
            dynamic_axes={name: {0: "batch"} for name in (*seen, ACTION)},
            opset_version=17,
            do_constant_folding=False,  # it would rename the weights
            dynamo=False,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
