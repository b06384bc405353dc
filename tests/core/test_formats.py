from contextlib import suppress

import numpy as np
import pytest
from flwr.app import RecordDict
from hypothesis import given
from hypothesis import strategies as st

from covey.core.episode import EpisodeHeader, pack, unpack
from covey.core.errors import InputError
from covey.core.model.mlp import Mlp
from covey.core.model.onnx_file import from_onnx, to_onnx
from covey.core.policy.spec import MlpSpec, Policy
from covey.core.protocol import wire
from covey.core.runtime import PolicyRuntime
from covey.privacy.dp.messages import Contribution, Ready, TrainingRequest
from tests.support import CONTRACT, LINEAR, TRUTH, episode


@given(st.lists(st.integers(1, 9), max_size=3), st.booleans(), st.sampled_from([None, 0.5]))
def test_the_onnx_file_computes_what_was_trained(hidden, residual, limit):
    rng = np.random.default_rng(0)
    architecture = MlpSpec(
        input_offset=(1, 2, 3),
        input_scale=(0.5, 2, 1),
        hidden=hidden,
        outputs=2,
        output_scale=0.3,
        residual=residual,
    )
    weights = rng.standard_normal(architecture.parameters).astype(np.float32)
    policy = Policy(CONTRACT.model_copy(update={"action_limit": limit}), architecture, weights)
    seen, bound = rng.standard_normal((7, 3)), limit or np.inf
    expected = Mlp(architecture, weights).act(seen).clip(-bound, bound)
    np.testing.assert_allclose(PolicyRuntime(to_onnx(policy))(seen), expected, 1e-4, 1e-5)
    assert to_onnx(from_onnx(to_onnx(policy))) == to_onnx(policy)


@given(st.integers(1, 40))
def test_a_log_reads_back_as_written(steps):
    written = episode(steps, steps=steps)
    header, channels = unpack(EpisodeHeader, pack(written.header, written.channels), "log")
    assert header == written.header
    np.testing.assert_equal(channels, written.channels)


@given(st.data())
def test_a_damaged_log_is_read_or_refused_but_never_crashes(data):
    whole = bytearray(pack(episode(0).header, episode(0, steps=3).channels))
    with pytest.raises(InputError):
        unpack(EpisodeHeader, bytes(whole[: data.draw(st.integers(0, len(whole) - 1))]), "log")
    whole[data.draw(st.integers(0, len(whole) - 1))] ^= data.draw(st.integers(1, 255))
    with suppress(InputError):
        unpack(EpisodeHeader, bytes(whole), "log")


def learn():
    return TrainingRequest(
        session=bytes(range(32)),
        index=3,
        model=LINEAR,
        weights=TRUTH,
        train=True,
        clip_norm=1,
        score_cap=1,
    )


def test_a_message_reads_back_as_sent():
    np.testing.assert_equal(
        dict(wire.decode(wire.encode(learn()), [TrainingRequest])), dict(learn())
    )


@given(st.text() | st.sampled_from(["[]", "{}", "null", "[" * 5000, '{"index": NaN}']))
def test_a_message_with_other_fields_is_refused(fields):
    content = wire.encode(learn())
    content["covey"]["fields"] = fields
    with pytest.raises(InputError):
        wire.decode(content, [TrainingRequest])


@pytest.mark.parametrize(
    "content",
    [RecordDict(), wire.encode(Ready()), wire.encode(Contribution(values=np.zeros(2, "<i8")))],
)
def test_a_message_of_another_kind_or_type_is_refused(content):
    with pytest.raises(InputError):
        wire.decode(content, [Contribution])
