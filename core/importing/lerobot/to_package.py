"""Import a LeRobot dataset, a file at a time. Its episodes are laid end to end, undated."""

from pathlib import Path

import numpy as np

from covey.core.episode import ACTION, OBSERVATION
from covey.core.errors import InputError
from covey.core.importing.intake import Intake
from covey.core.importing.lerobot import reader
from covey.core.importing.lerobot.cameras import every_image
from covey.core.importing.lerobot.video import decode, video_places
from covey.core.package.records import COLUMNS, EPISODE_END, EPISODE_START, Marker, Picture
from covey.core.system.progress import Progress


def read_lerobot(folder: Path, intake: Intake, progress: Progress) -> tuple[int, int]:
    """Returns the counts of episodes and frames."""
    info, files = reader.read_info(folder), reader.data_files(folder)
    spans: dict[int, tuple[int, int]] = {}  # each episode's first and last frame
    frames, widths = 0, (0, 0)
    for path in files:
        numbers, order, states, actions = reader.read_file(path)
        frames += len(numbers)
        if len(numbers):
            widths = states.shape[1], actions.shape[1]
        for number in np.unique(numbers).astype(int).tolist():
            own = [*order[numbers == number].tolist(), *spans.get(number, ())]
            spans[number] = int(min(own, default=0)), int(max(own, default=0))
    if not spans:
        raise InputError(f"{folder}: its data files have no rows; fetch them again")
    intake.warnings += reader.compare_with_info(folder, info, len(spans), frames)

    intake.record(Marker(0.0, COLUMNS, reader.columns_of(info, *widths).model_dump_json()))
    labels = reader.read_labels(folder)
    zeros, step = {}, 0  # the step on the package's clock of each episode's frame 0
    for number, (first, last) in sorted(spans.items()):
        zeros[number] = step - first
        text, task = f"episode {number}", labels[number].task
        intake.record(Marker(step / info.fps, EPISODE_START, text, demonstration=True, task=task))
        step += last - first + 1
        intake.record(Marker(step / info.fps, EPISODE_END, succeeded=labels[number].succeeded))
    for done, path in enumerate(files):
        progress("Reading episodes", done, len(files))
        numbers, order, states, actions = reader.read_file(path)
        if len(numbers):
            time_s = (order + [zeros[number] for number in numbers.astype(int).tolist()]) / info.fps
            intake.add(OBSERVATION, time_s, states, path)
            intake.add(ACTION, time_s, actions, path)
    progress("Reading episodes", len(files), len(files))

    for camera, key in enumerate(info.cameras if intake.wants_pictures else []):
        if info.features[key].dtype == "image":
            for number, frame, pixels in every_image(folder, key):
                intake.picture(camera, Picture((zeros[number] + frame) / info.fps, pixels))
            continue
        places = sorted(place for place in video_places(folder, key).items() if place[0] in spans)
        for done, (number, (path, start_s)) in enumerate(places, start=1):
            first, last = spans[number]
            before = intake.records[f"camera_{camera}"]
            for frame, picture in decode(path, start_s, info.fps, last):
                if frame >= first:
                    time_s = (zeros[number] + frame) / info.fps
                    intake.picture(camera, Picture(time_s, picture.to_ndarray(format="rgb24")))
            if intake.records[f"camera_{camera}"] - before <= last - first:
                intake.warnings.append(f"{key}: the video of episode {number} is short")
            progress(f"Reading {key}", done, len(places))
    return len(spans), frames
