"""Frames a second from file to file: `covey redact` against `deface`, each as installed.

The clip is 640 by 480 at 30 frames a second, and start-up counts. Its camera pans over photographs
of people and things without a pause, which makes Covey search as often as it ever does. deface
looks for faces in every frame. Covey runs the layers that are installed, on key frames.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from covey.privacy.redaction.models import models_folder
from covey.privacy.redaction.vision.catalogue import LAYERS
from covey.privacy.redaction.vision.media import Frame, count_frames, read_picture, write_video

WIDTH, HEIGHT, RATE_HZ = 640, 480, 30
PAN_PIXELS = 8  # a frame
PHOTOGRAPHS = "astronaut.png", "motorcycle_left.png", "camera.png", "coffee.png"


def compare(*, quick: bool) -> dict[str, Any]:
    if not (find_spec("deface") and find_spec("skimage")):
        sys.exit("this benchmark needs deface and scikit-image; `make test-more` installs them")
    frames = 6 if quick else 180
    without = [
        f"--without={layer}"
        for layer, model in LAYERS.items()
        if layer != "people" and not (models_folder() / model.name / model.main).exists()
    ]
    with tempfile.TemporaryDirectory() as scratch:
        clip, ours, peer = (Path(scratch) / f"{name}.mp4" for name in ("clip", "ours", "peer"))
        write_video(panning(frames), clip)
        ours_s, printed = timed("covey", "redact", clip, "--out", ours, *without, "--json")
        peer_s, _ = timed("deface", clip, "--output", peer, "--replacewith", "solid")
        assert count_frames(ours) == count_frames(peer) == frames
    return {
        "ours": frames / ours_s,
        "peer": frames / peer_s,
        "unit": "frames/s",
        "ratio": peer_s / ours_s,
        "frames": frames,
        "layers": json.loads(printed)["layers"],
    }


def panning(frames: int) -> Iterator[Frame]:
    folder = Path(str(files("skimage"))) / "data"
    wall = np.hstack(
        [cv2.resize(read_picture(folder / name), (WIDTH, HEIGHT)) for name in PHOTOGRAPHS]
    )
    for number in range(frames):
        left = number * PAN_PIXELS
        yield Frame(number / RATE_HZ, np.ascontiguousarray(wall[:, left : left + WIDTH]))


def timed(program: str, *arguments: str | Path) -> tuple[float, str]:
    print(program, file=sys.stderr)
    start = time.perf_counter()
    command = [Path(sys.executable).with_name(program), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{program} failed: {done.stderr}")
    return time.perf_counter() - start, done.stdout
