import json
import shutil
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
import tomli_w
import yaml
from onnx import TensorProto, helper, numpy_helper

from covey.core.errors import InputError, RefusedError
from covey.core.inference.session import open_session
from covey.core.onnx_import import for_contract, import_policy
from covey.core.policy.contract import Actuator, Term
from covey.core.runtime import PolicyRuntime
from covey.core.system.files import scratch_writes
from covey.core.values import sha256
from covey.server import adoption, candidates, dossiers, releases
from covey.server.releases.preparation import for_fleet
from tests.commands import covey_here
from tests.server.test_adoption import robot  # noqa: F401  (a fixture)
from tests.support import CONTRACT, toy_policy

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
        candidates.release_run_or_file(fleet, str(second))

    verdict = dossiers.validate(fleet, second.read_bytes(), episodes=2).validation
    assert verdict.success.flat_after == 1
    for file in second, import_policy(second, tmp_path / "again").policy:
        with pytest.raises(RefusedError, match=f"it failed {verdict.failed[0]}"):
            candidates.release_run_or_file(fleet, str(file))
    manifest = candidates.release_run_or_file(
        fleet, str(second), override="two episodes prove nothing"
    )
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
            "its input obs takes 4 values, and the contract's observation has 3",
        ),
        (CONTRACT, toy_policy(contract=SCALED), r"not that of toy \(they differ in observation\)"),
        (unnamed, toy_policy(contract=swapped), "they differ in actuators"),
        (CONTRACT, split.read_bytes(), "its weights are in a second file"),
        (CONTRACT, wide.read_bytes()[:-9], "not a valid ONNX file"),
        (CONTRACT, b"", "not a valid ONNX file"),
    ]:
        with pytest.raises(InputError, match=f"^mine.onnx: .*{cause}"):
            for_contract(contract, data, "mine.onnx")


def describe_g1(source, folder):
    """Unitree's 29-joint G1, as its deploy.yaml has it. Gains are in the model's joint order."""
    deploy = yaml.load((source / "deploy.yaml").read_text(), yaml.BaseLoader)
    model = source / "g1_29dof_rev_1_0_no_meshes.xml"
    joints = [motor.get("joint") for motor in ElementTree.parse(model).iter("motor")]
    gains = zip(joints, deploy["stiffness"], deploy["damping"], strict=True)
    offsets = zip(deploy["joint_ids_map"], deploy["default_joint_pos"], strict=True)
    terms = [
        ("angular_velocity_rad_s", 3, 0.2, {}, 0),
        ("orientation", 3, 1.0, {"transform": "gravity"}, 0),
        ("velocity_command", 3, 1.0, {}, 0),
        ("joint_position_rad", 29, 1.0, {"transform": "joint_offset"}, 0),
        ("joint_velocity_rad_s", 29, 0.05, {}, 0),
        ("joint_target_rad", 29, 1.0, {"transform": "action"}, 1),
    ]
    contract = {
        "hardware": "g1",
        "control_hz": 50,
        "episode_steps": 100,
        "fall_limits": [{"channel": "upright", "floor": 0.5}],
        "actuators": [
            {"name": joints[int(index)], "offset": float(offset), "scale": 0.25}
            for index, offset in offsets
        ],
        "observation": [
            {
                "name": f"{channel}_{age}",
                "size": size,
                "scale": scale,
                "source": {"channel": channel, "steps_ago": age + delay, **transform},
            }
            for channel, size, scale, transform, delay in terms
            for age in range(4, -1, -1)
        ],
    }
    description = {
        "model": model.name,
        "timestep_s": 0.002,
        "motors": [
            {"joints": joint, "stiffness": float(kp), "damping": float(kd), "armature": 0.01}
            for joint, kp, kd in gains
        ],
        "commands": {"velocity_command": [[0.5, 0.5], [0, 0], [0, 0]]},
        "contract": contract,
        "success": [{"channel": "odometry_m", "columns": [0, 1], "at_least": 0.4}],
        "sites": {"carrying": {"load_kg": [2, 4]}},
    }
    folder.mkdir()
    shutil.copyfile(model, folder / model.name)
    (folder / "description.toml").write_text(tomli_w.dumps(description))
    return folder


@pytest.mark.real_data
def test_the_commands_take_unitrees_export_and_a_retrained_one(data, tmp_path):
    def run(*command, status):
        result = covey_here(*command, "--fleet", tmp_path / "fleet", "--json")
        assert result.returncode == status, result.stderr
        return json.loads(result.stdout) if result.stdout else " ".join(result.stderr.split())

    first = data / "unitree" / "g1_mlp" / "policy.onnx"
    g1 = describe_g1(first.parent, tmp_path / "g1")
    adopted = adoption.adopt(first, tmp_path / "fleet", simulated_as=str(g1), episodes=2)

    # Two episodes prove nothing, so the gates say no, with 1. A file that is refused gives 2.
    verdict = run("validate", first, "--episodes", 2, status=1)
    assert verdict["candidate_sha256"] == verdict["current_sha256"] == adopted.policy_sha256
    assert run("release", "create", first, status=0)["version"] == 1

    model, rng = onnx.load(first), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        weights = numpy_helper.to_array(tensor)
        changed = weights * rng.uniform(0.99, 1.01, weights.shape).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))
    onnx.save(model, second := tmp_path / "retrained.onnx")
    verdict = run("validate", second, "--episodes", 2, status=1)
    nominal = next(scenario for scenario in verdict["comparisons"] if scenario["name"] == "home")
    assert (nominal["episodes"], nominal["before"], nominal["lost"]) == (2, 2, 0)
    assert run("release", "create", second, "--override", "a test", status=0)["version"] == 2
    released = PolicyRuntime(releases.policy(adopted.fleet, 2))
    assert released.sha256 == verdict["candidate_sha256"] != adopted.policy_sha256
    seen = rng.standard_normal((1, 480)).astype(np.float32)
    expected = run_raw(second, seen * adopted.fleet.contract.observation_scale)
    np.testing.assert_allclose(released(seen), expected, atol=1e-4)

    other = data / "onnx" / "mujoco_playground" / "g1_policy.onnx"
    for command in ["validate"], ["release", "create"]:
        assert "takes 103 values" in str(run(*command, other, status=2))
