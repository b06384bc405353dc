import pytest

from tests.proof import kills


@pytest.mark.full_size
def test_after_a_kill_the_same_command_finishes_and_no_marker_is_left(tmp_path):
    assert kills.run(tmp_path, 5, seed=1)["kills"] == dict.fromkeys(kills.STEPS, 1)
