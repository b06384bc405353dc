"""What must hold between the fleet and its model."""

from hypothesis.stateful import invariant

from covey.core.protocol.consent import Purpose
from covey.privacy.dp.accounting import epsilon_for
from covey.server import subjects
from covey.server.rights import profile
from tests.proof.harness import FLOOR, Harness
from tests.proof.model import RECORD
from tests.proof.search import Search, files
from tests.server.erasures.support import clips_of, rows


class Invariants(Harness):
    # Checks that take too long for every step

    def search_for_markers(self):
        server = self.fleet.path, self.root / "mirror", self.root / "backups"
        blobs = [data for folder in server for data in files(folder).values()]
        search = Search(data for data in blobs if len(data) == 32)
        for body, life in zip(self.bodies, self.lives, strict=True):
            markers = {recording: [recording.marker] for recording in life.recordings}
            for recording in search.found(markers, blobs):
                assert "clips" not in recording.gone_from, f"the server has a marker: {recording}"
                self.seen["markers on the server"] += 1
            for recording in search.found(markers, files(body.path).values()):
                is_gone = "robot" in recording.gone_from and (recording.wiped or recording.requests)
                assert not is_gone, f"the robot has a marker: {recording}"
                self.seen["markers on a robot"] += 1

    def check_the_epsilon_shown(self):
        for life in self.lives:
            for subject in life.owners:
                theirs = (one for one in life.recordings if subject.tenure.meets(one.span))
                if paid := max((recording.paid for recording in theirs), default=0):
                    total = profile.of(self.fleet, subject.name).models.composed_privacy
                    shown = total.episode_epsilon
                    assert shown and shown >= epsilon_for(paid, total.delta), "too little is shown"
                    self.seen["totals"] += 1

    # Checks after every step

    def check(self):
        self.the_server_shows_what_was_decided()
        self.erased_data_stays_gone_and_held_data_stays()
        self.reports_count_only_what_was_agreed()
        self.no_episode_pays_more_than_its_floor()

    @invariant()
    def the_server_shows_what_was_decided(self):
        reasons = {f"request:{request.id}" for request in self.asked() if request.is_open}
        assert self.holds_shown() == {held.id for life in self.lives for held in life.holds}
        for life in self.lives:
            for subject in (*life.owners, *(one for one in life.operators if one.shifts)):
                standing = subjects.standing(self.fleet, subject.name)
                assert set(standing.purposes) == subject.on_server, subject.name
                assert set(standing.restrictions) - reasons == {
                    f"hold:{held.id}" for held in life.holds if held.subject is subject
                }

    @invariant()
    def erased_data_stays_gone_and_held_data_stays(self):
        for body, life in zip(self.bodies, self.lives, strict=True):
            stored, episodes = clips_of(self.world, body.robot), body.episodes()
            present = {
                "clips": set(map(self.source, stored)),
                "robot": {self.by_id[name] for name in episodes},
            }
            for recording in life.recordings:
                for place in recording.gone_from & present.keys():
                    assert recording not in present[place], f"erased data is back: {recording}"
                    self.seen[f"erased from {place}"] += 1
            for held in life.holds:
                assert held.clips <= stored, "a held clip is gone"
                assert held.episodes <= episodes, "a held episode is gone"
                self.seen["held clips"] += len(held.clips)
                self.seen["held episodes"] += len(held.episodes)

    @invariant()
    def reports_count_only_what_was_agreed(self):
        for body, life in zip(self.bodies, self.lives, strict=True):
            for row in rows(self.world, "health", robot=body.robot.name):
                assert row.figures["episodes"] <= sum(
                    recording.started.date() == row.day
                    and {RECORD, Purpose.MONITORING} <= subject.agreed_during(recording.span)
                    and "reports" not in recording.gone_from
                    for recording in life.recordings
                    for subject in life.owners
                    if recording.form == "recorded" and subject.tenure.meets(recording.span)
                ), f"the report of {row.day} counts too much"
                self.seen["reports"] += 1

    @invariant()
    def no_episode_pays_more_than_its_floor(self):
        for life in self.lives:
            for recording in life.recordings:
                is_within = recording.paid <= FLOOR.most * (1 + 1e-9)
                assert is_within or recording.may_pay_again, f"past its floor: {recording}"
