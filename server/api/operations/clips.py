"""Ranked clips and datasets. Only opening a clip shows what it holds."""

from datetime import date
from typing import Annotated, get_args

from pydantic import Field

from covey.core.errors import InputError
from covey.core.values import Label, Name, Value
from covey.server.access.roles import Scope
from covey.server.api.caller import Caller
from covey.server.api.operation import CliCommand, Form, operation
from covey.server.api.paging import Page, PageParams
from covey.server.api.parameters import Argument, By, Option
from covey.server.clips import data_engine, inventory
from covey.server.clips.curation import catalogue, datasets
from covey.server.clips.curation.catalogue import ClipFilter, ClipView, RankedClip
from covey.server.clips.curation.datasets import Part, Version
from covey.server.clips.findings import Tag
from covey.server.fleet import Fleet
from covey.server.robots import roster
from covey.server.robots.selection import EVERYONE, Selection
from covey.simulation.backends import parallel
from covey.simulation.replay import traces
from covey.simulation.replay.traces import Trace


class ClipSelection(Value):
    site: Annotated[tuple[Label, ...], Option("Only these.", "NAME")] = ()
    hardware: Annotated[tuple[Label, ...], Option("Only these.", "MODEL")] = ()
    tag: Annotated[tuple[Tag, ...], Option(f"Any of {', '.join(get_args(Tag))}.", "TAG")] = ()
    since: Annotated[date | None, Option("Only clips from this day on.", "DATE")] = None
    until: Annotated[date | None, Option("Only clips up to this day.", "DATE")] = None

    def checked(self, fleet: Fleet) -> ClipFilter:
        if (select := Selection(sites=self.site, hardware=self.hardware)) != EVERYONE:
            roster.check_selection(fleet, select)
        since, until = self.since or date.min, self.until or date.max
        return ClipFilter(select=select, tags=self.tag, since=since, until=until)


class ClipListing(ClipSelection, PageParams):
    pass


class ClipPage(Page[RankedClip]):
    unexamined: int


class ClipName(Value):
    name: Annotated[str, Field(max_length=200), Argument("The start of its hash.", "CLIP")]


class ClipQuery(ClipName):
    by: By = None
    traces: Annotated[bool, Option("Also replay it, and give its traces.", default=False)] = True


class ClipExport(ClipName):
    recipient: Annotated[
        str, Option("Who gets it. An erasure says that they must be told.", "NAME")
    ]
    by: By = None


class ExportedClip(Value):
    robot: str
    sha256: str


class ExamineRequest(Value):
    again: Annotated[bool, Option("Those already done, too.")] = False


class ExaminedCount(Value):
    examined: int


class VideoQuery(ClipName):
    camera: int


class Video(Value):
    mp4: bytes


class OpenedClip(ClipView):
    traces: tuple[Trace, ...]


class BuildRequest(ClipSelection):
    name: Annotated[Name, Argument(metavar="NAME")]
    top: Annotated[int | None, Field(ge=1), Option("Only the best.", "N")] = None


class PartListing(PageParams):
    name: Annotated[str, Field(max_length=200), Argument(metavar="NAME[@VERSION]")]


class PartPage(Page[Part]):
    dataset: Version
    withheld: int  # held, but not to be used now


@operation(
    "POST",
    "/clips/examine",
    Scope.TRAINING_WRITE,
    command=CliCommand(
        "clips examine", "Clips examined: {result.examined}. See: covey clips list", takes_ray=True
    ),
    slow=True,
)
def examine_clips(caller: Caller, request: ExamineRequest) -> ExaminedCount:
    """Check, tag and replay the new clips."""
    with parallel.over(caller.ray) as map_:
        count = data_engine.fit_new_clips(caller.fleet, caller.progress, map_, again=request.again)
    return ExaminedCount(examined=count)


@operation(
    "GET",
    "/clips",
    Scope.TRAINING_READ,
    command=CliCommand("clips list", list_name="clips", limit=50),
)
def list_clips(caller: Caller, request: ClipListing) -> ClipPage:
    """Show the clips that may be used, highest rank first.

    A search covers hashes, robots, sites and events.
    """
    clips, unexamined = catalogue.listed(caller.fleet, request.checked(caller.fleet))
    kept = [
        clip for clip in clips if request.matches(clip.sha256, clip.robot, clip.site, clip.kind)
    ]
    return ClipPage(**dict(request.of(kept)), unexamined=unexamined)


@operation("GET", "/clip", Scope.CLIPS_VIEW, command=CliCommand("clips show"))
def open_clip(caller: Caller, request: ClipQuery) -> OpenedClip:
    """Show one clip. The ledger records that you did."""
    fleet = caller.fleet
    view = catalogue.show(fleet, request.name, caller.person_or_login(request.by))
    if not request.traces:
        return OpenedClip(**dict(view), traces=())
    clip = inventory.read(fleet, *view.entry.id)
    if view.fit and view.fit.conditions and fleet.settings.simulated_as:
        robot = data_engine.simulated(fleet)
        lines = traces.replayed(robot, clip, view.fit, fleet.settings.simulator)
    else:
        lines = traces.logged(clip, fleet.contract.control_hz)
    return OpenedClip(**dict(view), traces=lines)


@operation(
    "POST",
    "/clip/export",
    Scope.CLIPS_VIEW,
    Scope.TRAINING_WRITE,
    command=CliCommand("clips export", "It is for {request.recipient}"),
    gives_file=True,
)
def export_clip(caller: Caller, request: ClipExport) -> ExportedClip:
    """Write one clip as the robot sent it. Erasure cannot reach the copy."""
    out, by = caller.output("clip"), caller.person_or_login(request.by)
    clip = catalogue.export(caller.fleet, request.name, out, request.recipient, by)
    return ExportedClip(robot=clip.robot, sha256=clip.sha256)


@operation("GET", "/clip/video", Scope.CLIPS_VIEW)
def video(caller: Caller, request: VideoQuery) -> Video:
    """One camera's masked video, as MP4 in URL-safe base64. The view enters the ledger."""
    videos = catalogue.view(caller.fleet, request.name, by=caller.fleet.actor or "").videos
    if request.camera not in videos:
        raise InputError(f"clip {request.name} has no video from camera {request.camera}")
    return Video(mp4=videos[request.camera])


@operation(
    "GET",
    "/datasets",
    Scope.TRAINING_READ,
    command=CliCommand("dataset list", list_name="datasets"),
)
def list_datasets(caller: Caller, request: PageParams) -> Page[Version]:
    """Show every version of every dataset."""
    return request.of(
        [dataset for dataset in datasets.listed(caller.fleet) if request.matches(dataset)]
    )


@operation(
    "GET",
    "/datasets/show",
    Scope.TRAINING_READ,
    command=CliCommand("dataset show", list_name="parts", limit=50),
)
def show_dataset(caller: Caller, request: PartListing) -> PartPage:
    """Show a version, and the clip behind each part."""
    contents = datasets.show(caller.fleet, request.name, limit=None)
    page = request.of([part for part in contents.parts if request.matches(part.clip, part.robot)])
    return PartPage(**dict(page), dataset=contents.dataset, withheld=contents.withheld)


@operation(
    "POST",
    "/datasets/build",
    Scope.TRAINING_WRITE,
    command=CliCommand(
        "dataset build", "{result}: {result.parts} clips, {result.steps} steps", takes_ray=True
    ),
    form=Form("/datasets/show?name={result}", "{result} is ready"),
    slow=True,
)
def build_dataset(caller: Caller, request: BuildRequest) -> Version:
    """Examine the new clips, and make a dataset's next version from those without faults."""
    wanted = request.checked(caller.fleet)
    with parallel.over(caller.ray) as map_:
        return datasets.build(
            caller.fleet, request.name, wanted, request.top, caller.progress, map_
        )
