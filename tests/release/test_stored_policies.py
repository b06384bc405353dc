"""Each kind of policy file that release cde70fb wrote. write_policies.py made the archive."""

import json
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest

from covey.core.errors import InputError
from covey.core.release_file import bundle
from covey.core.runtime import PolicyRuntime
from tests.policy_kinds import manifest_for

KEY = bytes(32)


def stored(name):
    with ZipFile(Path(__file__).with_name("policies.zip")) as archive:
        return archive.read(name)


def opened(kind):
    """The policy, some inputs, and the outputs that the release gave for them."""
    expected = json.loads(stored("expected.json"))[kind]
    inputs, outputs = (np.array(expected[name], np.float32) for name in ("inputs", "outputs"))
    return PolicyRuntime(stored(f"{kind}.onnx")), inputs, outputs


@pytest.mark.parametrize("kind", ["perceptron", "factory", "chunked", "discrete", "pictures"])
def test_it_gives_the_outputs_that_it_gave(kind):
    runtime, inputs, outputs = opened(kind)
    np.testing.assert_allclose(runtime(inputs), outputs, atol=1e-5)


@pytest.mark.parametrize("kind", ["perceptron", "factory"])
def test_its_bundle_passes_the_self_test_and_acts_within_the_contracts_limit(kind):
    assert bundle.self_tested(stored(f"{kind}.bundle"), KEY) == stored(f"{kind}.onnx")
    runtime, inputs, outputs = opened(kind)
    actions = runtime.play({"observation": inputs})
    np.testing.assert_allclose(actions, outputs.clip(-0.5, 0.5), atol=1e-5)


def test_a_chunked_one_can_now_be_released_and_executes_its_chunks():
    (runtime, inputs, outputs), onnx = opened("chunked"), stored("chunked.onnx")
    assert bundle.self_tested(bundle.seal(manifest_for(onnx), onnx, KEY), KEY) == onnx
    expected = [*outputs[0].reshape(3, 2), outputs[3, :2]]
    np.testing.assert_allclose(runtime.play({"observation": inputs}), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "cause"), [("discrete", "scores of choices"), ("pictures", "takes 15 values")]
)
def test_one_that_does_not_say_how_to_run_it_is_still_not_released(kind, cause):
    onnx = stored(f"{kind}.onnx")
    with pytest.raises(InputError, match=cause):
        bundle.seal(manifest_for(onnx), onnx, KEY)
