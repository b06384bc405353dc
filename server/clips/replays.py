"""Open one of the fleet's clips for a person who replays it."""

from covey.core.data.clip import Clip
from covey.server.clips import data_engine, inventory
from covey.server.clips.curation import catalogue
from covey.server.fleet import Fleet
from covey.server.robots import roster


def view(fleet: Fleet, name: str, *, by: str, reported: bool = False) -> Clip:
    """`name` is the start of its hash. `reported` says that plots of it go into a file."""
    chosen, person = catalogue.find(data_engine.usable_clips(fleet), name), catalogue.who(by)
    clip = inventory.read(fleet, *chosen.id)
    with fleet.transaction() as ledger:
        data_engine.require_usable(fleet, ledger, [chosen.id])
        facts = {"clip": chosen.sha256, "by": person, "as": "report" if reported else "replay"}
        roster.note(ledger, "clip.viewed", chosen.robot, chosen.day, **facts)
    return clip
