"""The protocol's names are fixed, and its generated files follow from the checked values."""

import subprocess
import sys
from pathlib import Path
from typing import get_type_hints

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic.alias_generators import to_snake

from covey.core.protocol import rpc
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import (
    CALLS,
    ENROL,
    FLOWER,
    CheckIn,
    ErasureOrder,
    Nothing,
    Orders,
    Period,
)
from covey.core.protocol.rpc import gateway_pb2
from covey.privacy.dp import messages as session
from covey.privacy.secure_sum import messages as secure_sum
from covey.server.service.fleet_gateway import FleetGateway
from tests.support import MORNING, over_the_wire
from tools.generate_proto import proto_text

FOLDER = Path("covey/core/protocol/rpc")
TIMES = st.none() | st.just(MORNING)


def test_the_messages_of_a_run_keep_their_wire_names():
    """tests/release/surface.txt holds those of the gateway."""
    names = {
        session.ReadinessProbe: "RollCall",
        session.Ready: "Ready",
        session.SessionInvitation: "Invitation",
        session.Accepted: "Accepted",
        session.PolicyOffer: "PolicyOffer",
        session.OfferedPolicyFile: "OfferedPolicyFile",
        session.MissingFiles: "MissingFiles",
        session.Declined: "Declined",
        session.TrainingRequest: "Learn",
        session.JobRequest: "JobRequest",
        session.Contribution: "Contribution",
        secure_sum.MemberKeys: "Keys",
        secure_sum.SessionRoster: "Roster",
        secure_sum.EncryptedShares: "Boxes",
        secure_sum.MaskedVector: "Masked",
        secure_sum.UnmaskRequest: "Unmask",
        secure_sum.RevealedShares: "Revealed",
    }
    assert {kind: kind.wire_name for kind in names} == names


def test_the_calls_keep_the_names_that_robots_have_logged():
    logged = {name: call.logged_as or call.request.wire_name for name, call in CALLS.items()}
    released = {
        "Enrol": "Identity",
        "CheckIn": "CheckIn",
        "AcknowledgeErasure": "ErasureReceipt",
        "WithdrawConsent": "Withdrawal",
        "ReportHealth": "HealthReport",
        "ReportIncident": "Incident",
    }
    assert released.items() <= logged.items()


def test_the_generated_files_are_current(request, tmp_path):
    root = request.config.rootpath / ".typing"
    assert (root / FOLDER / "gateway.proto").read_text() == proto_text(), "run make proto"
    outputs = f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}"
    protoc = sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs, FOLDER / "gateway.proto"
    subprocess.run(protoc, check=True, cwd=root)
    for name in "gateway_pb2.py", "gateway_pb2_grpc.py":
        committed, current = root / FOLDER / name, tmp_path / FOLDER / name
        assert committed.read_text() == current.read_text(), "run make proto"


@pytest.mark.parametrize("name", sorted(CALLS.keys() - {ENROL.name, FLOWER.name}))
def test_the_server_answers_each_call_with_its_declared_types(name):
    request, reply = get_type_hints(getattr(FleetGateway, to_snake(name))).values()
    assert request is CALLS[name].request
    assert CALLS[name].reply is (Nothing if reply is type(None) else reply)


@given(st.sets(st.sampled_from(Purpose)), TIMES, TIMES, st.none() | st.integers(0, 2**32 - 1))
def test_orders_cross_the_wire_whole(consent, since, until, release):
    erasures = (ErasureOrder(id="a", periods=[Period(since=since, until=until)]),)
    orders = Orders(
        time=MORNING,
        check_in_s=1,
        hardware="é",
        consent=consent,
        erasures=erasures,
        release=release,
        directions=2**40,
    )
    assert over_the_wire(orders) == orders


def test_a_check_in_without_a_protocol_number_is_from_the_first_release():
    assert rpc.from_protobuf(gateway_pb2.CheckInRequest(ready=True), CheckIn).protocol == 1


def test_a_purpose_that_only_a_newer_server_knows_is_ignored():
    orders = gateway_pb2.Orders(
        time=MORNING.isoformat(), check_in_s=1, hardware="toy", consent=["train", "dancing"]
    )
    assert rpc.from_protobuf(orders, Orders).consent == {Purpose.TRAIN}
