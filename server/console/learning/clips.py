"""Browse and open clips, and build datasets of them."""

import re
from typing import Annotated, get_args

from fastapi import Header, Query, Response

from covey.server.access.roles import Scope
from covey.server.api.operations import clips
from covey.server.api.operations.clips import ClipListing, ClipQuery, VideoQuery
from covey.server.clips.findings import Tag
from covey.server.console.actions import add_page
from covey.server.console.context import Context
from covey.server.console.learning.plots import COLOURS, INK, Plot, Series, plot
from covey.server.console.routing import Paging, Router
from covey.server.console.sign_in import Field
from covey.simulation.replay.traces import Trace

router = Router()
add_page(router, clips.show_dataset, "learning/dataset.html", "parts")
_TAGS = get_args(Tag)


@router.page("/clips", Scope.TRAINING_READ)
def clips_page(context: Context, request: Annotated[ClipListing, Query()]) -> Response:
    page = clips.list_clips(context.caller, request)
    return context.page("learning/clips.html", clips=page, paging=request, tags=_TAGS)


@router.form("/clip", Scope.CLIPS_VIEW)
def clip_page(context: Context, name: Field) -> Response:
    """A form, so that no link and no prefetch can put a view in someone's name."""
    clip = clips.open_clip(context.caller, ClipQuery(name=name))
    plots = [figure for trace in clip.traces if (figure := _plot(trace))]
    return context.page("learning/clip.html", clip=clip, plots=plots)


@router.page("/clip/video", Scope.CLIPS_VIEW)
def video_file(
    context: Context,
    request: Annotated[VideoQuery, Query()],
    byte_range: Annotated[str, Header(alias="range")] = "",
) -> Response:
    """Browsers seek, and Safari plays, only where ranges are served."""
    data, headers = clips.video(context.caller, request).mp4, {"accept-ranges": "bytes"}
    if span := re.fullmatch(r"bytes=([0-9]{1,12})-([0-9]{0,12})", byte_range):
        first, last = int(span[1]), min(int(span[2] or len(data)), len(data) - 1)
        if first <= last:
            headers["content-range"] = f"bytes {first}-{last}/{len(data)}"
            return Response(data[first : last + 1], 206, headers, "video/mp4")
    return Response(data, 200, headers, "video/mp4")


@router.page("/datasets", Scope.TRAINING_READ)
def datasets_page(context: Context, request: Paging) -> Response:
    page = clips.list_datasets(context.caller, request)
    return context.page("learning/datasets.html", datasets=page, paging=request, tags=_TAGS)


def _plot(trace: Trace) -> Plot | None:
    def points(values: tuple[float, ...]) -> list[tuple[float, float]]:
        return list(zip(trace.seconds, values, strict=False))

    series = [
        Series("Log", INK, points(trace.logged)),
        Series("Nominal physics", COLOURS[1], points(trace.nominal), trace.window),
        Series("Fitted", COLOURS[0], points(trace.fitted), trace.window),
    ]
    return plot(trace.name, "Seconds from the event", series)
