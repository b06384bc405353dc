import json
from contextlib import suppress

import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from covey.core.errors import InputError
from covey.core.inference.session import open_session
from covey.core.onnx_import import for_contract, import_policy
from covey.core.runtime import PolicyRuntime
from tests.commands import covey_here
from tests.graphs import Recurrent, exported, lstm_export, lstm_policy, plain_contract
from tests.support import CONTRACT, toy_policy

pytestmark = pytest.mark.filterwarnings("ignore")


def saved(folder, data):
    (folder / "in.onnx").write_bytes(data)
    return folder / "in.onnx"


def chunked():
    planner = nn.Sequential(nn.Linear(3, 8), nn.Unflatten(1, (4, 2)))
    return exported(planner, {"obs": torch.zeros(1, 3)}, ["plan"])


def test_an_import_adds_metadata_and_changes_nothing_else(tmp_path):
    original = onnx.load_model_from_string(lstm_export(Recurrent(3, 2)))
    original.metadata_props.add(key="run_path", value="lab/42")
    file = saved(tmp_path, original.SerializeToString())
    imported = import_policy(file, tmp_path / "out")
    assert (imported.inputs, imported.outputs) == (3, 2)

    bound = for_contract(CONTRACT, imported.policy.read_bytes(), "the import")
    assert bound == for_contract(CONTRACT, file.read_bytes(), "the export")
    assert bound == for_contract(CONTRACT, bound, "the release")
    model = onnx.load_model_from_string(bound)
    assert model.graph == original.graph
    assert [entry.key for entry in model.metadata_props] == ["run_path", "covey"]


def test_options_last_until_a_fleet_takes_the_import(tmp_path):
    (options := tmp_path / "signature.toml").write_text('inputs.obs.reads = ["b", "a"]')
    file = saved(tmp_path, chunked())
    imported = import_policy(file, tmp_path / "out", signature=options, execute=3)
    assert (imported.outputs, imported.chunk) == (2, 4)
    contract = plain_contract(
        3, 2, observation=[{"name": "a", "size": 1}, {"name": "b", "size": 2}]
    )
    bound = for_contract(contract, imported.policy.read_bytes(), "the import")
    signature = PolicyRuntime(bound).signature
    assert (signature.inputs[0].reads, signature.execute) == (("b", "a"), 3)

    for number, source in enumerate([saved(tmp_path, bound), imported.policy]):
        again = import_policy(source, tmp_path / str(number), ensemble=0.01).policy.read_bytes()
        changed = PolicyRuntime(for_contract(contract, again, "the import")).signature
        assert changed == signature.model_copy(update={"execute": None, "ensemble": 0.01})


@pytest.mark.parametrize(
    ("export", "options", "cause"),
    [
        (chunked, {"execute": 5}, "gives 4 actions at a time"),
        (chunked, {"execute": 2, "ensemble": 0.01}, "leave out execute"),
        (lambda: lstm_export(Recurrent(3, 2)), {"ensemble": 0.01}, "no chunks to ensemble"),
        (toy_policy, {"execute": 1}, "already says how it runs"),
    ],
)
def test_options_that_do_not_fit_write_nothing(tmp_path, export, options, cause):
    with pytest.raises(InputError, match=f"in.onnx: .*{cause}"):
        import_policy(saved(tmp_path, export()), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_file_with_a_contract_imports_unchanged(tmp_path):
    for number, policy in enumerate([toy_policy(1), lstm_policy(CONTRACT)]):
        imported = import_policy(saved(tmp_path, policy), tmp_path / str(number))
        assert imported.policy.read_bytes() == policy


def test_gains_that_only_one_side_states_are_no_difference():
    def with_stiffness(stiffness):
        actuators = [{"name": name, "stiffness": stiffness} for name in "ab"]
        return plain_contract(3, 2, actuators=actuators)

    for make in lstm_policy, lambda contract: toy_policy(contract=contract):
        for own, wanted in (None, 20), (20, None):
            bound = for_contract(with_stiffness(wanted), make(with_stiffness(own)), "mine")
            assert bound == make(with_stiffness(wanted))
        with pytest.raises(InputError, match="they differ in actuators"):
            for_contract(with_stiffness(20), make(with_stiffness(30)), "mine")


def test_weights_are_joined_only_from_beside_the_file(tmp_path):
    whole = lstm_export(Recurrent(3, 2))
    (file := tmp_path / "run" / "policy.onnx").parent.mkdir()
    saving = {"save_as_external_data": True, "location": "weights", "size_threshold": 64}
    onnx.save(onnx.load_model_from_string(whole), file, **saving)
    joined = import_policy(file, tmp_path / "out").policy.read_bytes()
    assert for_contract(CONTRACT, joined, "joined") == for_contract(CONTRACT, whole, "whole")

    (file.parent / "weights").rename(tmp_path / "weights")
    (file.parent / "link").symlink_to(tmp_path / "weights")
    model = onnx.load(file, load_external_data=False)
    for location in "weights", "link", "../weights", str(tmp_path / "weights"):
        for tensor in model.graph.initializer:
            if tensor.external_data:
                tensor.external_data[0].value = location
        file.write_bytes(model.SerializeToString())
        with pytest.raises(InputError, match="put that file beside it"):
            import_policy(file, tmp_path / "refused")


@pytest.mark.parametrize("read", [open_session, lambda data: for_contract(CONTRACT, data, "mine")])
def test_a_policy_cannot_name_a_file_in_the_working_directory(read, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = onnx.load_model_from_string(toy_policy())
    onnx.save(model, "policy.onnx", save_as_external_data=True, location="key", size_threshold=0)
    with pytest.raises(InputError, match=r"second file|External data path"):
        read((tmp_path / "policy.onnx").read_bytes())


@given(st.data())
def test_a_damaged_file_is_imported_or_refused_but_never_crashes(tmp_path_factory, data):
    model = onnx.load_model_from_string(toy_policy(1))
    if data.draw(st.booleans()):
        del model.metadata_props[:]
    damaged, folder = bytearray(model.SerializeToString()), tmp_path_factory.mktemp("damaged")
    damaged[data.draw(st.integers(0, min(520, len(damaged) - 1)))] ^= data.draw(st.integers(1, 255))
    with suppress(InputError):
        assert import_policy(saved(folder, damaged), folder / "out").policy.is_file()


class Determinant(nn.Linear):
    def forward(self, obs):
        return torch.linalg.det(super().forward(obs).reshape(1, 2, 2, 2))


def test_the_command_says_what_trains_or_why_nothing_does(tmp_path):
    file = saved(tmp_path, lstm_export(Recurrent(3, 2)))
    printed = covey_here("policy", "import", file, "--out", tmp_path / "lstm").stdout
    assert "h_in [1, 1, 8] comes from h_out" in printed and "actor.2.weight [2, 8]" in printed
    assert import_policy(file, tmp_path / "again").max_error < 1e-5

    file = saved(tmp_path, exported(Determinant(3, 8), {"obs": torch.zeros(1, 3)}, ["actions"]))
    result = covey_here("policy", "import", file, "--out", tmp_path / "out", "--json")
    fields = json.loads(result.stdout)
    assert (fields["inputs"], fields["outputs"], fields["max_error"]) == (3, 2, None)
    assert "Det" in fields["cannot_train"]


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("onnx/mujoco_playground/go1_policy.onnx", (48, 12)),
        ("onnx/mujoco_playground/g1_policy.onnx", (103, 29)),
        ("unitree/g1_mlp/policy.onnx", (480, 29)),
        ("unitree/g1_lstm/policy.onnx", (47, 12)),
    ],
)
def test_published_policies_train_as_they_run(data, tmp_path, name, sizes):
    imported = import_policy(data / name, tmp_path)
    assert (imported.inputs, imported.outputs) == sizes and imported.max_error < 1e-4


def test_a_policy_that_names_no_robot_keeps_its_rate_and_the_order_of_its_joints():
    onnx_file = lstm_policy(plain_contract(3, 2, hardware="unknown"))
    assert for_contract(plain_contract(3, 2), onnx_file, "mine") == lstm_policy(
        plain_contract(3, 2)
    )
    with pytest.raises(InputError, match="at 50 Hz, and the contract at 30 Hz"):
        for_contract(plain_contract(3, 2, control_hz=30), onnx_file, "mine")
    swapped = plain_contract(3, 2, actuators=[{"name": "joint_1"}, {"name": "joint_0"}])
    with pytest.raises(InputError, match="in the order joint_0, joint_1"):
        for_contract(swapped, onnx_file, "mine")
