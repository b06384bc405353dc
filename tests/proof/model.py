"""What one subject has decided, and what may follow from it. It shares no logic with Covey."""

from dataclasses import dataclass, field
from datetime import date

from covey.core.consent import Purpose


@dataclass
class Recording:
    day: date
    agreed: frozenset[Purpose]  # when it was made
    doomed: bool = False  # an erasure was asked for since
    gone_from: set[str] = field(default_factory=set)


class Subject:
    def __init__(self):
        self.wishes = set(Purpose)
        self.on_server = set(Purpose)  # what the server must show
        self.unheard = set()  # withdrawn on the robot
        self.in_backups = []  # what a restore of each would leave of `on_server`
        self.hold = None
        self.held_clips = set()
        self.recordings = {}

    def grant(self, purposes):
        self.on_server |= purposes
        self.wishes |= purposes - self.unheard

    def withdraw(self, purposes):
        for each in self.wishes, self.on_server, *self.in_backups:
            each.difference_update(purposes)

    def withdraw_on_robot(self, purposes):
        self.wishes -= purposes
        self.unheard |= purposes

    def is_heard(self):
        self.withdraw(self.unheard)
        self.unheard = set()

    def ask_erasure(self):
        self.withdraw(set(Purpose))
        for each in self.recordings.values():
            each.doomed = True

    def is_erased_from(self, place):
        for each in self.recordings.values():
            if each.doomed and not self.hold:
                each.gone_from.add(place)

    def objection(self, name, purpose):
        """To a use of a recording now. The server cannot follow a withdrawal before it hears it."""
        recording = self.recordings[name]
        faults = {
            "no consent then": not {Purpose.RECORD, purpose} <= recording.agreed,
            "no consent now": purpose not in self.on_server,
            "a legal hold": self.hold,
            "an erasure": recording.doomed,
        }
        return [fault for fault, applies in faults.items() if applies]
