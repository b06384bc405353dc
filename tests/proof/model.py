"""What really happened, by the true time, and what may follow. It shares no logic with Covey."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from covey.core.protocol.consent import Purpose

RECORD, TRAIN, CLIPS, ALL = Purpose.RECORD, Purpose.TRAIN, Purpose.CLIPS, frozenset(Purpose)
EPISODE_S, FALL_S = 5, 3


@dataclass(frozen=True)
class Span:
    since: datetime = datetime(1980, 1, 1, tzinfo=UTC)
    until: datetime = datetime(2900, 1, 1, tzinfo=UTC)

    @classmethod
    def around(cls, time, since_s, until_s):
        return cls(time + timedelta(seconds=since_s), time + timedelta(seconds=until_s))

    def meets(self, other):
        return self.since < other.until and other.since < self.until

    def shared_with(self, other):
        return Span(max(self.since, other.since), min(self.until, other.until))

    def is_near(self, other):
        """Within a day, which is all that the server knows of a time."""
        return Span(self.since - timedelta(days=1), self.until + timedelta(days=1)).meets(other)


class Subject:
    """An owner or a teleoperator."""

    def __init__(self, name, tenure):
        self.name, self.tenure = name, tenure  # a teleoperator has shifts in place of a tenure
        self.shifts = []
        self.wishes = [(Span().since, frozenset({RECORD, TRAIN}))]  # a first grant reaches back
        self.on_server = set()  # what the server must show
        self.unheard = set()  # withdrawn on the robot
        self.in_backups = {}  # what a restore of each would leave of `on_server`

    def grant(self, purposes, now):
        self.on_server |= purposes
        self.wishes.append((now, self.wishes[-1][1] | (purposes - self.unheard)))

    def withdraw(self, purposes, now):
        self.wishes.append((now, self.wishes[-1][1] - purposes))
        for standing in self.on_server, *self.in_backups.values():
            standing.difference_update(purposes)

    def withdraw_on_robot(self, purposes, now):
        self.wishes.append((now, self.wishes[-1][1] - purposes))
        self.unheard |= purposes

    def is_heard(self, now):
        self.withdraw(self.unheard, now)
        self.unheard = set()

    def agreed_during(self, span):
        ends = [time for time, _ in self.wishes[1:]] + [Span().until]
        return ALL.intersection(
            *(
                purposes
                for (since, purposes), until in zip(self.wishes, ends, strict=True)
                if since < until and Span(since, until).meets(span)
            )
        )


@dataclass(eq=False)
class Recording:
    """Five seconds with a fall, however often and in whatever form they reach the robot."""

    seed: int
    started: datetime
    form: str  # "recorded", or imported as "dated", "stated" or "undated"
    marker: bytes
    doomed: set[str] = field(default_factory=set)  # on the "robot", among "clips" or "reports"
    gone_from: set[str] = field(default_factory=set)
    requests: set[str] = field(default_factory=set)  # for erasures that take its clip
    wiped: bool = False
    paid: float = 0.0
    may_pay_again: bool = False  # its robot and the server were both put back

    @property
    def span(self):
        return Span.around(self.started, 0, EPISODE_S - 0.1)

    @property
    def fall(self):
        return Span.around(self.started, FALL_S, FALL_S + 0.1)

    def comes_back(self):
        """Someone has imported it again. What it has paid stays paid."""
        self.doomed &= {"reports"}
        self.gone_from &= {"reports"}
        self.requests, self.wiped = set(), False


@dataclass
class Hold:
    id: str
    span: Span
    subject: Subject | None  # none for a hold on some of the robot's time
    clips: set = field(default_factory=set)  # that the server must keep
    episodes: set[str] = field(default_factory=set)  # that the robot must keep

    def covers(self, span):
        return (self.subject.tenure if self.subject else self.span).meets(span)

    def may_spare(self, recording):
        reach = self.subject.tenure if self.subject else self.span
        return recording.form == "undated" or reach.is_near(recording.span)


class Life:
    """One robot's owners, teleoperators, recordings and holds."""

    def __init__(self, owner):
        self.owners, self.operators = [Subject(owner, Span())], []
        self.recordings, self.holds = [], []
        self.revoked = False
        self.behind = set()  # the "robot" or the "server" was put back, and they have not met since

    @property
    def subjects(self):
        return *self.owners, *self.operators

    def hand_over(self, name, now):
        self.owners[-1].tenure = Span(self.owners[-1].tenure.since, now)
        self.owners.append(Subject(name, Span(since=now)))

    def wipe(self):
        for recording in self.recordings:
            recording.doomed.add("robot")
            recording.wiped = True

    def erase(self, span, request, *, is_owners):
        for recording in self.recordings:
            if span.meets(recording.span):
                recording.doomed |= {"robot", "clips", "reports"} if is_owners else {"robot"}
            if span.meets(recording.span if is_owners else recording.fall):
                recording.requests.add(request)

    def is_erased_from(self, *places, completed=()):
        for recording in self.recordings:
            if not any(hold.may_spare(recording) for hold in self.holds):
                recording.gone_from |= recording.doomed.intersection(places)
            if recording.requests.intersection(completed):
                recording.gone_from.add("clips")

    def is_put_back(self, side):
        """Charges that neither side remembers are lost, as docs/robot-state.md says."""
        self.behind.add(side)
        for recording in self.recordings:
            recording.may_pay_again |= self.behind == {"robot", "server"}
            if side == "robot":
                recording.gone_from.discard("robot")
        for hold in self.holds:
            (hold.episodes if side == "robot" else hold.clips).clear()

    def objections(self, recording, purpose, *, by_robot=True):
        """To a use of a recording now. The server cannot follow a withdrawal before it hears it."""
        span = recording.span if purpose == TRAIN else recording.fall
        owners = [owner for owner in self.owners if owner.tenure.meets(span)]
        driven = [
            (operator, shift.shared_with(span))
            for operator in self.operators
            for shift in operator.shifts
            if purpose == TRAIN and shift.meets(span)
        ]
        faults = {
            "no consent then": any(
                not {RECORD, purpose} <= owner.agreed_during(owner.tenure.shared_with(span))
                for owner in owners
            ),
            "no consent now": any(purpose not in owner.on_server for owner in owners),
            "no consent from its teleoperator": any(
                TRAIN not in operator.agreed_during(part) & operator.on_server
                for operator, part in driven
            ),
            "a handover": by_robot and owners != self.owners[-1:],
            "a wipe": by_robot and recording.wiped,
            "a revocation": self.revoked,
            "a legal hold": any(hold.covers(span) for hold in self.holds),
            "an erasure": "robot" in recording.doomed if purpose == TRAIN else recording.requests,
        }
        return [fault for fault, applies in faults.items() if applies]
