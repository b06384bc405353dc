"""What the server does for a robot that speaks protocol 1. test_live.py runs a real one."""

import json
from collections import defaultdict
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from jsonschema import Draft202012Validator
from sqlalchemy import select

from covey.client import door, withdrawal
from covey.core.errors import RefusedError
from covey.core.policy.contract import PolicyContract
from covey.core.protocol.consent import FIRST_PURPOSES, Purpose
from covey.core.protocol.gateway import CheckIn
from covey.core.release_file import bundle, framing
from covey.core.release_file.compatibility import protocol_needed
from covey.core.runtime import PolicyRuntime
from covey.server import (
    doctor,
    forecast,
    founding,
    membership,
    overview,
    releases,
    rollout,
    runs,
    subjects,
)
from covey.server.alerts import notifications
from covey.server.releases import assignments
from covey.server.robots import versions
from covey.server.rollout import transitions
from covey.server.service import scheduler
from covey.server.settings.rollout import Stage
from covey.server.signing import repository
from covey.server.staging import record
from covey.server.staging.status import status
from covey.server.storage.tables.robots import robots as robots_table
from covey.server.training.run_file import RunFile
from tests.graphs import lstm_policy
from tests.release.robot_reads import robot_reads
from tests.releasing import assign, verdict
from tests.support import CONTRACT, covey, owner, toy_policy

OLD = CheckIn(ready=True, protocol=1)
RUN = RunFile.model_validate({"episodes": 4, "privacy": {"epsilon": 8, "mode": "local"}})
CERTIFIED = {"low": (-4,) * 3, "high": (4,) * 3}
HEADER_FIELDS = {"PolicyHeader.format", "PolicyHeader.architecture", "PolicyHeader.signature"}
HEADER_FIELDS |= {"FactorySpec.inputs"}  # written only beside a signature


def term(**fields):
    return {"observation": [{"name": "state", "size": 3} | fields]}


def actuator(**fields):
    return {"actuators": [{"name": "left"} | fields, {"name": "right"}]}


NEWER = {  # each field that has been added or widened, with a contract that uses it
    "Actuator.clip": actuator(clip=1),
    "Actuator.control": actuator(control="torque"),
    "Actuator.damping": actuator(damping=0),
    "Actuator.stiffness": actuator(stiffness=40),
    "PolicyContract.cameras": {"cameras": [{"name": "top", "height": 2, "width": 2}]},
    "PolicyContract.choices": {"choices": [{"name": x, "action": (0, 1)} for x in "ab"]},
    "Term.clip": term(clip=1),
    "Term.history": term(size=1, history=3),
    "Term.scale as a list": term(scale=(1, 2, 3)),
    "Term.scale below zero": term(scale=-1),
}


def first_fields():
    lines = Path(__file__).with_name("robot_reads.txt").read_text().splitlines()
    return dict(line.split(" ", 1) for line in lines)


def is_known(value):
    """Whether the first release's classes would take the value's JSON."""
    classes = defaultdict(lambda: {"properties": {}, "additionalProperties": False})
    for field, rules in first_fields().items():
        name, _, key = field.partition(".")
        in_base64 = rules.replace('Length": 32', 'Length": 44')  # the list counts a key's bytes
        classes[name]["properties"][key] = json.loads(in_base64)
    schema = {"$defs": dict(classes), "$ref": f"#/$defs/{type(value).__name__}"}
    return Draft202012Validator(schema).is_valid(json.loads(value.to_json()))


def eligible(world, run):
    with world.fleet.reading() as connection:
        return [robot.name for robot in runs.eligible(connection, world.clock.now(), run)]


@pytest.mark.both_stores
def test_it_is_left_out_of_a_run_until_it_is_upgraded(world):
    old, new, unseen = world.add_robots(3)
    world.gateway(old).check_in(OLD)
    with world.fleet.transaction() as ledger:
        never_seen = robots_table.update().filter_by(name=unseen.name).values(protocol=None)
        ledger.connection.execute(never_seen)
    assert forecast.forecast(world.fleet, RUN).left_out == {versions.LEFT_OUT: 1}
    run = forecast.start(world.fleet, RUN)
    with world.fleet.transaction() as ledger:
        runs.update(ledger.connection, run.id, state=runs.RunState.RUNNING)

    assert eligible(world, run) == [new.name, unseen.name]
    assert not world.gateway(old).check_in(OLD).train
    assert overview.find(world.fleet, old.name).state == "online"

    assert old.door.check_in(world.gateway(old), CheckIn(ready=True)).train
    assert eligible(world, run) == [old.name, new.name, unseen.name]
    assert overview.find(world.fleet, old.name).outdated is None


def test_its_orders_name_no_purpose_that_it_does_not_know(embedded):
    [robot] = embedded.add_robots(1)
    embedded.withdraw(robot, Purpose.STATISTICS)
    embedded.clock.sleep(60)
    embedded.grant(robot, Purpose.STATISTICS)
    orders = embedded.gateway(robot).check_in(OLD)
    assert orders.consent == FIRST_PURPOSES and b"statistics" not in orders.to_json()
    orders = embedded.gateway(robot).check_in(CheckIn())
    assert Purpose.STATISTICS in orders.consent
    assert "statistics" in {gap.purpose for gap in orders.gaps}


def test_every_field_that_it_does_not_know_is_tried_below():
    """It would refuse the whole release. New facts belong in the dossier, or in the ONNX graph.

    A class that it does not know is reached only through a field that it does not know.
    """
    then, now = first_fields(), dict(line.split(" ", 1) for line in robot_reads())
    classes = {field.partition(".")[0] for field in then}
    changed = {field for field in then.keys() | now.keys() if then.get(field) != now.get(field)}
    changed = {field for field in changed if field.partition(".")[0] in classes}
    assert changed == {field.partition(" ")[0] for field in NEWER} | HEADER_FIELDS


def test_all_that_it_is_given_has_only_fields_and_values_that_it_knows(embedded):
    [robot] = embedded.add_robots(1)
    embedded.gateway(robot).check_in(OLD)
    onnx = toy_policy(1)
    manifest = releases.create(embedded.fleet, onnx, verdict(onnx, certified=CERTIFIED))
    assign(embedded, robot, manifest.version, shadow=True)
    with embedded.fleet.reading() as connection:
        stored = connection.scalar(select(robots_table.c.assignment))
    assignment = bundle.Assignment.model_validate_json(stored)
    assert assignment.shadow.version == manifest.version
    for value in manifest, PolicyRuntime(onnx).header, assignment, robot.directory.enrolment:
        assert is_known(value)
    sealed = repository.bundle_file(embedded.fleet, manifest.version).read_bytes()
    header, nonce, secret = framing.split(sealed, 3)
    key = assignments.key_file(embedded.fleet, manifest.version).read_bytes()
    _, seen, actions = framing.split(AESGCM(key).decrypt(nonce, secret, header), 3)
    expected = PolicyRuntime(onnx)(np.frombuffer(seen, "<f4").reshape(8, 3))
    np.testing.assert_allclose(np.frombuffer(actions, "<f4").reshape(8, 2), expected, atol=1e-6)


@pytest.mark.parametrize("field", NEWER)
def test_a_contract_with_a_newer_field_needs_a_newer_robot(field):
    contract = PolicyContract.model_validate(CONTRACT.model_dump() | NEWER[field])
    assert is_known(CONTRACT) and not is_known(contract)
    plain, newer = (PolicyRuntime(toy_policy(1, given)) for given in (CONTRACT, contract))
    assert protocol_needed(plain, CONTRACT) == 1
    assert protocol_needed(plain, contract) == protocol_needed(newer, CONTRACT) == 2


@pytest.mark.parametrize("robot", ["quadruped", "arm"])
def test_it_can_run_the_first_release_of_a_new_fleet(robot, tmp_path):
    fleet = founding.init(tmp_path / "fleet", simulated_as=robot)
    runtime = PolicyRuntime(releases.policy(fleet, 1))
    assert is_known(runtime.header) and protocol_needed(runtime, fleet.contract) == 1


def test_a_users_own_graph_needs_a_newer_robot():
    runtime = PolicyRuntime(lstm_policy(CONTRACT))
    assert not is_known(runtime.header) and protocol_needed(runtime, CONTRACT) == 2


@pytest.mark.parametrize("name", ["factory.onnx", "chunked.onnx"])
def test_so_does_a_module_or_a_perceptron_with_chunks(name):
    with ZipFile(Path(__file__).with_name("policies.zip")) as archive:
        runtime = PolicyRuntime(archive.read(name))
    assert protocol_needed(runtime, runtime.header.contract) == 2


def assigned_to(world, robot):
    with world.fleet.reading() as connection:
        return assignments.assigned(connection, robot.name)


def promote(world):
    """Take the release on trial to production, whatever its evidence."""
    with world.fleet.transaction() as ledger:
        trial = record.rollout_of(ledger.connection, record.current(ledger.connection))
        transitions.enter(world.fleet, ledger, trial, Stage.PRODUCTION, "a test")


@pytest.mark.both_stores
def test_a_rollout_that_it_cannot_run_passes_it_over_until_it_is_upgraded(world):
    fleet, robots = world.fleet, world.add_robots(7)
    old, new = robots[:4], robots[4:]
    for robot in old:
        world.gateway(robot).check_in(OLD)
    releases.create(fleet, lstm_policy(CONTRACT), None, override="test")
    rollout.start(fleet, 2)
    trial = status(fleet).trial
    assert trial.robots and set(trial.robots) <= {robot.name for robot in new}
    assert len(trial.robots) + trial.controls == len(new)
    assert list(status(fleet).passed_over) == [robot.name for robot in old]
    with fleet.reading() as connection:
        [alert] = [x for x in notifications.listed(connection) if x.kind == "rollout.outdated"]
    assert "passes over 4 of its robots" in alert.text

    promote(world)
    assert [assigned_to(world, robot)[0] for robot in robots] == [1] * 4 + [2] * 3
    assert [(live.step.version, live.assigned) for live in status(fleet).production] == [
        (2, 3),
        (1, 4),
    ]
    text = " ".join(covey("rollout", "status", "--fleet", fleet.path).stdout.split())
    assert f"robot-0, by release 2: {versions.TOO_OLD}" in text
    assign(world, old[0], 2)
    membership.move(fleet, old[0].name, site="elsewhere")
    assert world.gateway(old[0]).check_in(OLD).release == 1

    world.sync(old[:1])  # with today's software
    assert old[0].slots.active.version == 2 and old[0].name not in status(fleet).passed_over
    orders = world.gateway(new[0]).check_in(OLD)  # as one that enrolled with the old software
    assert orders.release == 1 and assigned_to(world, new[0]) == (1, None)

    releases.revoke(fleet, [1], "a test", keep_descendants=True)
    assert assigned_to(world, old[1]) == (None, None)


def test_too_few_upgraded_robots_for_a_stage_is_refused_with_the_remedy(embedded):
    for robot in embedded.add_robots(3):
        embedded.gateway(robot).check_in(OLD)
    releases.create(embedded.fleet, lstm_policy(CONTRACT), None, override="test")
    with pytest.raises(RefusedError, match="upgrade Covey on the 3 that are too old"):
        rollout.start(embedded.fleet, 2)


@pytest.mark.parametrize(
    ("withdrawn", "left"),
    [(FIRST_PURPOSES, set()), ({Purpose.TRAIN}, set(Purpose) - {Purpose.TRAIN})],
)
def test_withdrawing_all_that_the_first_release_knows_ends_statistics(embedded, withdrawn, left):
    [robot] = embedded.add_robots(1)
    withdrawal.withdraw(robot.directory, embedded.clock, withdrawn)
    assert robot.directory.state.consent == left
    embedded.sync()  # these orders were written before the server heard of it
    assert robot.directory.state.consent == left
    assert set(subjects.standing(embedded.fleet, owner(robot)).purposes) == left
    embedded.fleet.verify_ledger()


def test_the_protocol_number_needs_no_consent_and_is_logged(embedded):
    robot = embedded.add_robot()
    assert overview.find(embedded.fleet, robot.name).protocol == 2
    check_ins = [entry for entry in door.sent(robot.directory.path) if entry["kind"] == "CheckIn"]
    assert check_ins[-1]["content"]["protocol"] == 2


def test_the_operator_is_told_why_and_what_to_do(embedded):
    fleet, robots = embedded.fleet, embedded.add_robots(3)
    assert versions.alert_if_outdated in scheduler.ALL
    versions.alert_if_outdated(fleet)
    for robot in robots[:2]:
        embedded.gateway(robot).check_in(OLD)
        versions.alert_if_outdated(fleet)
    with fleet.reading() as connection:
        [alert] = notifications.listed(connection)
    assert alert.kind == "robots.outdated" and versions.ADVICE in alert.text
    assert "robot-0" not in alert.text

    [finding] = [finding for finding in doctor.examine(fleet.path) if finding.name == "robots"]
    assert finding.verdict == "warning" and finding.detail.startswith("2 robots are outdated")

    lines = covey("fleet", "list", "--fleet", fleet.path).stdout.splitlines()
    assert ["outdated" in line for line in lines[1:4]] == [True, True, False]
    assert lines[-1] == versions.ADVICE
