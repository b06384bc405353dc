import json

import numpy as np
import onnx
import pytest
import tomli_w
from onnx import TensorProto, helper, numpy_helper

from covey.core.contract import Actuator, Term
from covey.core.errors import InputError, RefusedError
from covey.core.files import scratch_writes
from covey.core.onnx_import import import_policy
from covey.core.runtime import PolicyRuntime, open_session
from covey.core.values import sha256
from covey.server import adoption, dossiers, releases
from covey.server.fleet_policy import for_contract, for_fleet
from covey.server.signing import sources
from tests.server.test_adoption import robot  # noqa: F401  (a fixture)
from tests.support import CONTRACT, covey, toy_policy

SCALED = CONTRACT.model_copy(
    update={"observation": (Term(name="state", offset=(1, 2, 3), scale=0.5),)}
)
SEEN = np.random.default_rng(0).standard_normal((5, 3)).astype(np.float32)


def export(path, mean, weight, bias, **saving):
    """A normaliser and a linear layer, as a training tool writes them."""
    arrays = {"mean": mean, "weight": weight, "bias": bias}
    graph = helper.make_graph(
        [
            helper.make_node("Sub", ["obs", "mean"], ["centred"]),
            helper.make_node("Gemm", ["centred", "weight", "bias"], ["actions"]),
        ],
        "actor",
        [helper.make_tensor_value_info("obs", TensorProto.FLOAT, ["n", len(mean)])],
        [helper.make_tensor_value_info("actions", TensorProto.FLOAT, ["n", len(bias)])],
        [numpy_helper.from_array(np.float32(array), name) for name, array in arrays.items()],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, path, **saving)
    return path


def random_export(path, seed, inputs=3, **saving):
    draw = np.random.default_rng(seed).standard_normal
    return export(path, draw(inputs), draw((inputs, 2)), draw(2), **saving)


def run_raw(file, seen):
    return open_session(file.read_bytes()).run(None, {"obs": np.float32(seen)})[0]


@pytest.fixture(autouse=True)
def quick_writes():
    with scratch_writes():
        yield


@pytest.mark.parametrize("contract", [SCALED, None], ids=["a contract", "none"])
def test_a_second_policy_gets_the_contract_as_the_first_did(tmp_path, contract):
    first, second = (random_export(tmp_path / f"{seed}.onnx", seed) for seed in (1, 2))
    imported = import_policy(first, tmp_path / "imported", control_hz=30).policy
    file = None
    if contract:
        file = tmp_path / "contract.toml"
        file.write_text(tomli_w.dumps(contract.model_dump(exclude_none=True)))
    fleet = adoption.adopt(imported, tmp_path / "fleet", contract=file).fleet
    released = releases.policy(fleet, 1)
    for given in first.read_bytes(), imported.read_bytes(), released:
        assert for_fleet(fleet, given, "it") == released

    runtime = PolicyRuntime(for_fleet(fleet, second.read_bytes(), "it"))
    assert runtime.header.contract == fleet.contract
    expected = run_raw(second, (SEEN - [1, 2, 3]) * 0.5 if contract else SEEN)
    np.testing.assert_allclose(runtime(SEEN), expected, atol=1e-5)


def test_releasing_a_file_finds_the_verdict_on_it(robot, tmp_path):  # noqa: F811
    first = export(tmp_path / "first.onnx", [1], [[0.1]], [1.0])
    second = export(tmp_path / "second.onnx", [0], [[0.1]], [0.901])
    imported = import_policy(first, tmp_path / "imported").policy
    fleet = adoption.adopt(imported, tmp_path / "f", simulated_as=str(robot), episodes=2).fleet
    with pytest.raises(RefusedError, match="has not been validated"):
        sources.release(fleet, str(second))

    verdict = dossiers.validate(fleet, second.read_bytes()).validation
    assert verdict.success.flat_after == 1
    for file in second, import_policy(second, tmp_path / "again").policy:
        with pytest.raises(RefusedError, match=f"it failed {verdict.failed[0]}"):
            sources.release(fleet, str(file))
    manifest = sources.release(fleet, str(second), override="two episodes prove nothing")
    assert manifest.policy_sha256 == verdict.candidate_sha256 == sha256(releases.policy(fleet, 2))


def test_a_file_that_does_not_fit_is_refused_with_the_cause(tmp_path):
    unnamed = CONTRACT.model_copy(update={"hardware": "unknown"})
    swapped = unnamed.model_copy(
        update={"actuators": (Actuator(name="right"), Actuator(name="left"))}
    )
    wide = random_export(tmp_path / "wide.onnx", 0, inputs=4)
    split = random_export(tmp_path / "split.onnx", 0, save_as_external_data=True, size_threshold=0)
    for contract, data, cause in [
        (
            CONTRACT,
            wide.read_bytes(),
            "it takes 4 values and gives 2, and the contract has 3 and 2",
        ),
        (CONTRACT, toy_policy(contract=SCALED), r"not that of toy \(they differ in observation\)"),
        (unnamed, toy_policy(contract=swapped), "they differ in actuators"),
        (CONTRACT, split.read_bytes(), "its weights are in a second file"),
        (CONTRACT, wide.read_bytes()[:-9], "not a valid ONNX file"),
        (CONTRACT, b"", "not a valid ONNX file"),
    ]:
        with pytest.raises(InputError, match=f"^mine.onnx: .*{cause}"):
            for_contract(contract, data, "mine.onnx")


@pytest.mark.real_data
def test_the_commands_take_a_real_export(data, tmp_path, request):
    folder, fleet = data / "onnx" / "mujoco_playground", tmp_path / "fleet"
    go1, file = request.config.rootpath / "examples" / "go1", folder / "go1_policy.onnx"
    imported = import_policy(file, tmp_path / "imported").policy
    adopted = adoption.adopt(imported, fleet, simulated_as=str(go1), episodes=2)

    verdict = json.loads(covey("validate", file, "--fleet", fleet, "--json").stdout)
    assert verdict["candidate_sha256"] == verdict["current_sha256"] == adopted.policy_sha256
    for command in ["validate"], ["release", "create"]:
        result = covey(*command, folder / "g1_policy.onnx", "--fleet", fleet)
        assert result.returncode == 2
        assert "103 values and gives 29" in " ".join(result.stderr.split())
