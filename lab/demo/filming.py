"""Put a real video through the loop: a robot records it, stumbles, and sends the clip, masked."""

import base64
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np

from covey.client.settings import ClipSettings, RobotSettings, Sending
from covey.client.storage.ingest_progress import problems
from covey.core.data.clip import LONGEST_S, ClipHeader
from covey.core.errors import InputError
from covey.core.package.records import Picture
from covey.core.package.writer import PackageWriter
from covey.core.protocol.consent import Purpose
from covey.core.signals import ORIENTATION, Signal
from covey.core.system.progress import Progress
from covey.lab import in_process
from covey.lab.demo.virtual_fleet import VirtualFleet
from covey.privacy.redaction.video import Masker
from covey.privacy.redaction.vision.media import kind, read_video
from covey.server import subjects
from covey.server.clips import data_engine, inventory
from covey.server.service.fleet_gateway import FleetGateway

_NAME = "robot-with-camera"
_CLIPPING = ClipSettings(before_s=5, after_s=5, video="masked", require=("people",))


@dataclass(frozen=True)
class Footage:
    header: ClipHeader
    video: str  # base64


def check(path: Path) -> None:
    """Refuse bad footage or a missing model, before the demo's long work."""
    Masker(require=_CLIPPING.require)
    if kind(path) != "video":
        raise InputError(f"{path}: not a video")


def send(fleet: VirtualFleet, path: Path, progress: Progress) -> Footage:
    """Send the video's middle ten seconds as a clip. Only the fall in it is staged."""
    server, hardware, now = fleet.server, fleet.kind.contract.hardware, fleet.clock.now()
    settings = RobotSettings(
        name=_NAME, hardware=hardware, clips=_CLIPPING, outbox=Sending(rate_kb_s=1e6)
    )
    robot = in_process.add_robot(server, settings, "footage", "owner-of-camera")
    subjects.grant(server, "owner-of-camera", [Purpose.RECORD, Purpose.CLIPS])
    gateway = FleetGateway(server, _NAME)
    in_process.sync(robot, gateway)

    progress("Recording and masking the footage", 0, 1)
    begin_s, zero_s = max(_duration_s(path) - LONGEST_S, 0) / 2, now.timestamp()
    with PackageWriter(robot.directory.path / "days" / str(now.date())) as package:
        for frame in read_video(path):
            if frame.time_s >= begin_s + LONGEST_S:
                break
            if frame.time_s >= begin_s:
                package.picture(0, Picture(zero_s + frame.time_s - begin_s, frame.pixels))
        time_s = np.arange(0, LONGEST_S, 0.01)
        half = np.where(time_s < LONGEST_S / 2, 0, np.pi / 4)
        tilted = np.column_stack([np.cos(half), np.sin(half), 0 * half, 0 * half])
        package.add(ORIENTATION, Signal(zero_s + time_s, tilted.astype(np.float32)))
    fleet.clock.sleep(60)
    in_process.sync(robot, gateway)
    progress("Recording and masking the footage", 1, 1)

    for usable in data_engine.usable_clips(server):
        if usable.robot == _NAME:
            clip = inventory.read(server, _NAME, usable.sha256)
            return Footage(clip.header, base64.b64encode(clip.videos[0]).decode())
    raise InputError(f"{path}: its clip did not leave: {'; '.join(problems(robot.directory))}")


def _duration_s(path: Path) -> float:
    with av.open(path) as container:
        return (container.duration or 0) / av.time_base
