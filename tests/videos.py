"""Small LeRobot datasets with a camera. A picture's grey level is four times its number."""

import io
import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

CAMERA = "observation.images.top"


def grey(number):
    return np.full((32, 32, 3), 4 * number, np.uint8)


def numbers_shown(channel):
    return np.asarray(channel).mean(axis=1) * 255 / 4


def write_video(path, numbers, fps=30):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", fps, {"qp": "0", "g": "12"}, width=32, height=32)
        for number in numbers:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(grey(number), "rgb24")))
        container.mux(stream.encode())


def filmed(folder, dtype="video"):
    """Add a camera to a v2 dataset, in videos or as images in its tables."""
    info = json.loads((folder / "meta/info.json").read_text())
    info["features"] = info.get("features", {}) | {CAMERA: {"dtype": dtype}}
    (folder / "meta/info.json").write_text(json.dumps(info))
    for episode, path in enumerate(sorted(folder.glob("data/*/*.parquet"))):
        numbers = range(len(table := pq.read_table(path)))
        if dtype == "video":
            video = folder / f"videos/chunk-000/{CAMERA}/episode_{episode:06d}.mp4"
            write_video(video, numbers, info["fps"])
        else:
            images = pa.array([{"bytes": _png(number), "path": ""} for number in numbers])
            pq.write_table(table.append_column(CAMERA, images), path, row_group_size=7)
    return folder


def _png(number):
    Image.fromarray(grey(number)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
