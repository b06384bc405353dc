import pytest

from covey.core.errors import InputError
from covey.core.exports.mjlab import require_same_robot
from tests.graphs import plain_contract

CONTRACT = plain_contract(
    5,
    2,
    observation=[
        {"name": "gyro", "size": 3, "scale": [2, 2, 0.25], "clip": 5},
        {"name": "joint_pos", "size": 2, "history": 3},
    ],
    actuators=[
        {"name": "hip", "offset": -0.3124, "scale": 0.25, "stiffness": 40.17923, "damping": 2},
        {"name": "knee", "offset": 0.6, "scale": 0.25, "stiffness": 99},
    ],
)
METADATA = {
    "joint_names": "hip,passive,knee",
    "joint_stiffness": "40.179,99.000",
    "joint_damping": "2.000,7.000",
    "default_joint_pos": "-0.312,0.000,0.600",
    "action_scale": "0.25",
    "observation_names": "gyro,joint_pos",
    "observation_terms_scale": "2.000;2.000;0.250,1.000",
    "observation_terms_clip": "-5.000;5.000,-inf;inf",
    "observation_terms_history_length": "0.000,3.000",
}


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"joint_names": "hip,passive,ankle"}, "it has no joint knee"),
        ({"joint_names": "knee,passive,hip"}, "in the order knee, hip"),
        ({"joint_stiffness": "40.179,80"}, "stiffness of knee is 80 in the file and 99 in the"),
        ({"default_joint_pos": "-0.312,0,0.5"}, "offset of knee is 0.5"),
        ({"action_scale": "0.250,0.500"}, "scale of knee is 0.5"),
        ({"observation_names": "joint_pos,gyro"}, "in the order joint_pos, gyro"),
        ({"observation_terms_scale": "2,1"}, "scale of gyro is 2 in the file and 2 2 0.25"),
        ({"observation_terms_clip": "-5;5,-1;1"}, "clip of joint_pos"),
        ({"observation_terms_history_length": "2,3"}, "history of gyro"),
        ({"joint_damping": "soft"}, "not a list of numbers"),
    ],
)
def test_an_export_for_other_values_is_refused_with_the_difference(changes, difference):
    require_same_robot(METADATA, CONTRACT)
    with pytest.raises(InputError, match=difference):
        require_same_robot(METADATA | changes, CONTRACT)


def test_joints_may_be_given_the_contracts_names():
    renamed, joints = METADATA | {"joint_names": "a,b,c"}, ["hip", "passive", "knee"]
    require_same_robot(renamed, CONTRACT, joints)
    with pytest.raises(InputError, match="stiffness of hip"):
        require_same_robot(renamed | {"joint_stiffness": "1,99"}, CONTRACT, joints)
