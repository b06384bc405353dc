"""The table of what may leave a robot is complete, and the exit and the reports follow it."""

import dataclasses
from types import SimpleNamespace
from typing import get_args

import pytest
from pydantic import BaseModel

from covey.client import door
from covey.compliance.reports import processing, receipts
from covey.core.data.clip import Clip, ClipHeader, TranscriptLine
from covey.core.errors import RefusedError
from covey.core.protocol import declared, wire
from covey.core.protocol.consent import Purpose
from covey.core.protocol.declared import MESSAGES
from covey.core.protocol.gateway import CALLS
from covey.privacy.dp.messages import (
    Accepted,
    Contribution,
    Declined,
    MissingFiles,
    ReadinessProbe,
    Ready,
)
from covey.privacy.secure_sum.messages import (
    EncryptedShares,
    MaskedVector,
    MemberKeys,
    RevealedShares,
)
from tests.support import clip_at, episode, owner

REPLIES = (
    Ready,
    Accepted,
    Declined,
    MissingFiles,
    MemberKeys,
    EncryptedShares,
    RevealedShares,
    MaskedVector,
    Contribution,
)


def model_in(annotation):
    if isinstance(annotation, type) and not get_args(annotation):
        return annotation if issubclass(annotation, BaseModel) else None
    return next(filter(None, map(model_in, get_args(annotation))), None)


def model_fields(model):
    for name, field in model.model_fields.items():
        inner = model_in(field.annotation)
        yield from (f"{name}.{part}" for part in model_fields(inner)) if inner else [name]


def fields_that_leave():
    found = {kind.wire_name: set(model_fields(kind)) for kind in REPLIES}
    body = {field.name for field in dataclasses.fields(Clip)} - {"header", "taken_s"}
    found["Clip"] = set(model_fields(ClipHeader)) | body
    for call in CALLS.values():
        kind = call.logged_as or call.request.wire_name
        assert kind in MESSAGES, f"add {kind} to MESSAGES in core/protocol/declared.py"
        found[kind] = {name.removeprefix("identity.") for name in model_fields(call.request)}
    found["ClipOffer"] -= {"offset", "data"}  # which carry the Clip
    return found


def test_the_table_describes_every_field_that_can_leave_and_no_other():
    found = fields_that_leave()
    faults = [
        f"{name}.{field} is not declared, so it cannot leave. In core/protocol/declared.py, add "
        f'DeclaredField("{field}", "what it tells, in plain words") to MESSAGES["{name}"], with '
        "the consent that it needs, if any, as a third argument"
        for name, fields in found.items()
        for field in sorted(fields - MESSAGES[name].fields())
    ]
    assert not faults, "\n".join(faults)
    assert {name: message.fields() for name, message in MESSAGES.items()} == found


def test_a_clip_with_speech_needs_every_purpose_that_the_table_gives_a_clip():
    spoken = {"lines": (TranscriptLine(time_s=0, source="speech", text="stop"),)}
    header = clip_at(episode(0, fall_at=30), 3).header.model_copy(update=spoken)
    needed = [needs for name, _, needs in declared.items() if name == "Clip"]
    assert set(header.purposes) == set().union(*needed)


def test_a_field_leaves_only_if_it_is_declared_and_has_its_consent(embedded):
    class CheckIn(door.CheckIn, wire_name="CheckInRequest"):
        room: str = ""

    robot, heard = embedded.add_robot(), []
    gateway = SimpleNamespace(call=lambda call, request: heard.append(request))
    state = CheckIn(hindrance="busy", room="bath")
    robot.door.check_in(gateway, state)
    embedded.grant(robot, Purpose.MONITORING)
    embedded.sync()
    robot.door.check_in(gateway, state)
    assert [(its.hindrance, its.room) for its in heard] == [(None, ""), ("busy", "")]


def test_a_jobs_messages_need_the_purpose_of_that_job(embedded):
    robot = embedded.add_robot(Purpose.RECORD, Purpose.STATISTICS)

    def answer(purpose):
        return type(
            wire.decode(robot.answer(wire.encode(ReadinessProbe(purpose=purpose))), REPLIES)
        )

    purposes = Purpose.STATISTICS, Purpose.TRAIN, Purpose.RECORD
    assert list(map(answer, purposes)) == [Ready, Declined, Declined]
    with pytest.raises(RefusedError, match="train"):
        robot.door.reply(Accepted(), Purpose.TRAIN)
    logged = [
        entry["purpose"] for entry in door.sent(robot.directory.path) if entry["kind"] == "Ready"
    ]
    assert logged == ["statistics"]


def test_downloads_and_renewals_are_logged_and_a_repeat_only_once_an_hour(embedded, monkeypatch):
    gateway, fetched = type(embedded.gateway(embedded.add_robot())), []
    download = gateway.download
    monkeypatch.setattr(
        gateway, "download", lambda self, file: fetched.append(file.path) or download(self, file)
    )
    robot = embedded.add_robot()
    for hours in 0, 0, 2:
        embedded.clock.sleep(3600 * hours)
        robot.door.renew(embedded.gateway(robot))
    entries = list(door.sent(robot.directory.path))
    paths = {entry["content"]["path"] for entry in entries if entry["kind"] == "Download"}
    assert paths == set(fetched) >= {"metadata/timestamp.json"}
    assert [entry["kind"] for entry in entries].count("Renewal") == 2


def test_a_receipt_and_the_record_of_processing_name_all_that_leaves(embedded):
    robot = embedded.add_robot(*Purpose)
    receipt, record = (
        receipts.receipt(embedded.fleet, owner(robot)),
        processing.record(embedded.fleet),
    )
    for activities, always in (
        (receipt.processing, receipt.sent_without_consent),
        (record.activities, record.without_consent),
    ):
        told = {activity.purpose: " ".join(activity.data) for activity in activities}
        for _, item, needs in declared.items():
            places = [told[purpose] for purpose in needs] or [" ".join(always)]
            assert all(item.text in place for place in places)
        assert all(word in told["monitoring"] for word in ("interventions", "energy", "shadow"))
        assert all(word in told["clips"] for word in ("terrain", "text of commands"))
