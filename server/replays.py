"""Open one of the fleet's clips for a person who replays it."""

from covey.core.clip import Clip
from covey.server import clips, data_engine, roster
from covey.server.curation import catalogue
from covey.server.fleet import Fleet


def view(fleet: Fleet, name: str, *, by: str, reported: bool = False) -> Clip:
    """`name` is the start of its hash. `reported` says that plots of it go into a file."""
    found, person = catalogue.find(data_engine.usable_clips(fleet), name), catalogue.who(by)
    clip = clips.read(fleet, *found.id)
    with fleet.transaction() as ledger:
        data_engine.require_usable(fleet, ledger, [found.id])
        facts = {"clip": found.sha256, "by": person, "as": "report" if reported else "replay"}
        roster.note(ledger, "clip.viewed", found.robot, found.day, **facts)
    return clip
