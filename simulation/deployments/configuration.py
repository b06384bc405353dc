"""Tell which project wrote a policy's configuration, and read it."""

import math
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from covey.core.errors import InputError, give, prefixed
from covey.core.system.files import read_limited
from covey.simulation.deployments import mjlab, rl_gym, rl_lab
from covey.simulation.deployments.deployment import DeploymentConfig
from covey.simulation.deployments.joints import ModelJoints

_MAX_YAML_BYTES = 2**20
_FORMATS = "unitree_rl_lab's deploy.yaml, unitree_rl_gym's deployment YAML, or mjlab's .onnx"


class _Constructor(SafeConstructor):
    """Plain data, and the slices and tuples that Python leaves in a file. It runs no code."""

    def construct_slice(self, node: Any) -> slice:
        bounds = self.construct_sequence(node, deep=True)
        if len(bounds) != 3 or bounds[2] == 0 or {*map(type, bounds)} - {int, type(None)}:
            raise ValueError("a slice needs a start, a stop and a step, each whole or null")
        return slice(*bounds)


_Constructor.add_constructor(
    "tag:yaml.org,2002:python/object/apply:builtins.slice", _Constructor.construct_slice
)
_Constructor.add_constructor("tag:yaml.org,2002:python/tuple", _Constructor.construct_yaml_seq)


def read_configuration(
    path: Path, model: ModelJoints, control_hz: float | None
) -> DeploymentConfig:
    """Raises `InputError`, naming the key at fault, for what it cannot turn into a description."""
    if path.suffix.lower() == ".onnx":
        with prefixed(path):
            return mjlab.read(path, model, control_hz)
    data = read_limited(path, _MAX_YAML_BYTES, f"give {_FORMATS}")
    with prefixed(path):
        fields = _load_yaml(data)
        if fields.keys() & {"joint_ids_map", "step_dt"}:
            deployment = rl_lab.read(fields, model)
        elif fields.keys() & {"kps", "num_obs"}:
            deployment = rl_gym.read(fields, model)
        else:
            raise InputError(f"it has neither joint_ids_map nor kps; give {_FORMATS}")
        if control_hz and not math.isclose(control_hz, deployment.control_hz, rel_tol=1e-6):
            raise InputError(
                f"it runs at {deployment.control_hz:g} Hz", give("leave out {}", "control_hz")
            )
    return deployment


def _load_yaml(data: bytes) -> dict[str, Any]:
    parser = YAML(typ="safe", pure=True)
    parser.Constructor = _Constructor
    try:
        fields = parser.load(data)
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        cause = " ".join(str(error).split())[:300].replace('in "<byte string>", ', "at ")
        if isinstance(error, MarkedYAMLError) and error.problem_mark:
            cause = f"line {error.problem_mark.line + 1}: {error.problem}"[:300]
        raise InputError(f"not plain YAML ({cause}); correct it, or give {_FORMATS}") from None
    return fields if isinstance(fields, dict) else {}
