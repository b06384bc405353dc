"""Record a small dataset with video, and train ACT on it, both with lerobot's own code.

It runs in lerobot's environment: python make_checkpoint.py FOLDER. An arm of two joints moves
towards a red square, which only the camera shows.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from lerobot.configs.default import DatasetConfig
from lerobot.configs.policies import PreTrainedConfig
from lerobot.configs.train import TrainPipelineConfig
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.policies.factory import make_pre_post_processors
from lerobot.scripts.lerobot_train import train

NAME, CAMERA, STATE = "test/reach", "observation.images.top", "observation.state"
EPISODES, FRAMES, HEIGHT, WIDTH = 20, 16, 32, 48
JOINTS = {"dtype": "float32", "shape": (2,), "names": ["shoulder", "elbow"]}


def record(root):
    camera = {
        "dtype": "video",
        "shape": (HEIGHT, WIDTH, 3),
        "names": ["height", "width", "channels"],
    }
    features = {STATE: JOINTS, "action": JOINTS, CAMERA: camera}
    dataset = LeRobotDataset.create(NAME, 10, features, root, robot_type="reacher")
    rng = np.random.default_rng(0)
    for _ in range(EPISODES):
        state, goal = rng.uniform(-1, 1, (2, 2)).astype(np.float32)
        for _ in range(FRAMES):
            picture = np.full((HEIGHT, WIDTH, 3), 40, np.uint8)
            for colour, place in (0, goal), (1, state):
                top, left = ((place + 1) / 2 * (HEIGHT - 8, WIDTH - 8)).astype(int)
                picture[top : top + 8, left : left + 8, colour] = 230
            action = state + np.float32(0.2) * (goal - state)
            dataset.add_frame({STATE: state, "action": action, CAMERA: picture, "task": "Reach"})
            state = action
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()


def train_act(root, out):
    policy = ACTConfig(
        chunk_size=6,
        n_action_steps=4,
        dim_model=32,
        n_heads=2,
        dim_feedforward=64,
        n_encoder_layers=1,
        n_vae_encoder_layers=1,
        latent_dim=4,
        pretrained_backbone_weights=None,
        optimizer_lr=1e-3,
        device="cpu",
        push_to_hub=False,
    )
    dataset = DatasetConfig(NAME, root=str(root), episodes=[0, 1, 2, 3], video_backend="pyav")
    options = {"steps": 10, "batch_size": 8, "num_workers": 0, "seed": 0}
    train(TrainPipelineConfig(dataset=dataset, policy=policy, output_dir=out, **options))
    return out / "checkpoints" / "last" / "pretrained_model"


def act(checkpoint, frames, **changes):
    """What lerobot does on a robot, at each of these frames."""
    config = PreTrainedConfig.from_pretrained(checkpoint)
    vars(config).update(changes)
    policy = ACTPolicy.from_pretrained(checkpoint, config=config)
    before, after = make_pre_post_processors(config, str(checkpoint))
    seen = ({name: frame[name] for name in (STATE, CAMERA)} for frame in frames)
    return torch.cat([after(policy.select_action(before(batch))) for batch in seen]).numpy()


def main(folder):
    record(root := folder / "dataset")
    checkpoint = train_act(root, folder / "run")
    dataset = LeRobotDataset(NAME, root, video_backend="pyav")
    frames = [dataset[index] for index in range(len(dataset) - FRAMES, len(dataset))]
    np.savez(
        folder / "last_episode.npz",
        pictures=np.stack([frame[CAMERA] for frame in frames]),
        chunked=act(checkpoint, frames),
        ensembled=act(checkpoint, frames, n_action_steps=1, temporal_ensemble_coeff=0.1),
    )


if __name__ == "__main__":
    folder = Path(sys.argv.pop())  # lerobot reads the command line too
    main(folder)
