"""Ranked clips and datasets. Only opening a clip shows what it holds."""

import sys
from datetime import date

from pydantic import Field

from covey.core.errors import InputError
from covey.core.values import Label, Name, Value
from covey.server import forecast
from covey.server.access.roles import Scope
from covey.server.api.call import Listing, call
from covey.server.clips import data_engine, inventory, replays
from covey.server.clips.curation import catalogue, datasets
from covey.server.clips.curation.catalogue import ClipFilter, ClipView, RankedClip
from covey.server.clips.curation.datasets import Part, Version
from covey.server.clips.findings import Tag
from covey.server.console.routing import Page
from covey.server.fleet import Fleet
from covey.server.robots.selection import EVERYONE, Selection
from covey.simulation.replay import traces
from covey.simulation.replay.traces import Trace


class Chosen(Value):
    site: tuple[Label, ...] = ()
    hardware: tuple[Label, ...] = ()
    tag: tuple[Tag, ...] = ()  # any of them
    since: date | None = None
    until: date | None = None

    def checked(self, fleet: Fleet) -> ClipFilter:
        if (select := Selection(sites=self.site, hardware=self.hardware)) != EVERYONE:
            forecast.check_selection(fleet, select)
        since, until = self.since or date.min, self.until or date.max
        return ClipFilter(select=select, tags=self.tag, since=since, until=until)


class ClipListing(Chosen, Listing):
    pass


class Clips(Page[RankedClip]):
    unexamined: int


class ClipName(Value):
    name: str = Field(max_length=200)


class Camera(ClipName):
    camera: int


class Video(Value):
    mp4: bytes


class OpenedClip(ClipView):
    traces: tuple[Trace, ...]


class Build(Chosen):
    name: Name
    top: int | None = Field(default=None, ge=1)


class PartListing(ClipName, Listing):
    pass


class Parts(Page[Part]):
    dataset: Version
    withheld: int  # held, but not to be used now


@call("GET", "/clips", Scope.TRAINING_READ)
def list_clips(fleet: Fleet, asked: ClipListing) -> Clips:
    """Usable clips, highest rank first. `q` searches hashes, robots, sites and events."""
    found = catalogue.listed(fleet, asked.checked(fleet), limit=sys.maxsize)
    kept = [it for it in found.clips if asked.matches(it.sha256, it.robot, it.site, it.kind)]
    return Clips(**dict(asked.of(kept)), unexamined=found.unexamined)


@call("GET", "/clip", Scope.CLIPS_VIEW)
def open_clip(fleet: Fleet, asked: ClipName) -> OpenedClip:
    """One clip and its replay, by the start of its hash. The view enters the ledger."""
    view = catalogue.show(fleet, asked.name, fleet.actor or "")
    clip = inventory.read(fleet, *view.entry.id)
    if view.fit and view.fit.conditions and fleet.settings.simulated_as:
        robot = data_engine.simulated(fleet)
        found = traces.replayed(robot, clip, view.fit, fleet.settings.simulator)
    else:
        found = traces.logged(clip, fleet.contract.control_hz)
    return OpenedClip(**dict(view), traces=found)


@call("GET", "/clip/video", Scope.CLIPS_VIEW)
def video(fleet: Fleet, asked: Camera) -> Video:
    """One camera's masked video, as MP4 in URL-safe base64. The view enters the ledger."""
    videos = replays.view(fleet, asked.name, by=fleet.actor or "").videos
    if asked.camera not in videos:
        raise InputError(f"clip {asked.name} has no video from camera {asked.camera}")
    return Video(mp4=videos[asked.camera])


@call("GET", "/datasets", Scope.TRAINING_READ)
def list_datasets(fleet: Fleet, asked: Listing) -> Page[Version]:
    """Every version of every dataset."""
    return asked.of([dataset for dataset in datasets.listed(fleet) if asked.matches(dataset)])


@call("GET", "/datasets/show", Scope.TRAINING_READ)
def show_dataset(fleet: Fleet, asked: PartListing) -> Parts:
    """The clip behind each part of NAME or NAME@VERSION."""
    found = datasets.show(fleet, asked.name, limit=None)
    page = asked.of([part for part in found.parts if asked.matches(part.clip, part.robot)])
    return Parts(**dict(page), dataset=found.dataset, withheld=found.withheld)


@call("POST", "/datasets/build", Scope.TRAINING_WRITE)
def build_dataset(fleet: Fleet, asked: Build) -> Version:
    """Examine the new clips, and make a dataset's next version from the sound ones."""
    return datasets.build(fleet, asked.name, asked.checked(fleet), asked.top)
