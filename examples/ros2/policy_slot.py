"""Run the policy that Covey installed. Needs Python 3.8, NumPy and onnxruntime, and not Covey."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it on import

import numpy as np
import onnxruntime

_TYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
    "tensor(uint8)": np.uint8,
    "tensor(int32)": np.int32,
    "tensor(int64)": np.int64,
}
_RAW = {  # the signature of a file that has none
    "inputs": [{"name": "observation", "shape": [1, -1], "reads": ["observation"]}],
    "state": [],
    "action": "action",
    "scaled": False,
    "execute": None,
    "ensemble": None,
}


class SlotError(Exception):
    """The slot cannot be trusted. Keep running the policy that you have."""


class PolicyFaultError(Exception):
    """The policy failed, or gave an action that is not finite. Report `faulted`."""


class Policy:
    """Runs one policy as its signature says, and gives the actions that `Controller` gives."""

    def __init__(self, onnx: bytes, manifest: dict[str, Any]) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(onnx, options, ["CPUExecutionProvider"])
        header = json.loads(self._session.get_modelmeta().custom_metadata_map["covey"])
        if header["format"] not in (1, 2):
            raise SlotError(f"a policy of format {header['format']} needs a newer policy_slot.py")
        self.manifest, self.sha256 = manifest, manifest["policy_sha256"]
        self.contract, self.certified = manifest["contract"], manifest["certified"]
        self._signature = header.get("signature") or _RAW
        self._types = {tensor.name: _TYPES[tensor.type] for tensor in self._session.get_inputs()}
        reads = {name for tensor in self._signature["inputs"] for name in tensor["reads"]}
        self.cameras = [item for item in self.contract.get("cameras", ()) if item["name"] in reads]
        self._columns, rows = {"observation": slice(None)}, []
        for term in self.contract["observation"]:
            start, (low, high) = len(rows), term.get("clip", (-np.inf, np.inf))
            scales = np.broadcast_to(term["scale"], len(term["offset"]))
            frame = [(offset, low, high, scale) for offset, scale in zip(term["offset"], scales)]
            rows += frame * term.get("history", 1)
            self._columns[term["name"]] = slice(start, len(rows))
        self._offset, self._low, self._high, self._scale = np.array(rows, np.float32).T
        self.reset()

    def reset(self) -> None:
        """Begin an episode."""
        self._state = {
            state["input"]: np.zeros(state["shape"], self._types[state["input"]])
            for state in self._signature["state"]
        }
        self._planned: list[list[Any]] = []  # for each coming step, its actions, oldest first
        self._steps, self._taken_over = 0, False

    def is_outside(self, observation: Any) -> bool:
        """Whether it leaves the certified range, so that a person should take over."""
        seen = np.asarray(observation, np.float32)
        if self.certified is None:
            return not np.isfinite(seen).all()
        low, high = (np.asarray(self.certified[bound], np.float32) for bound in ("low", "high"))
        return not ((low <= seen) & (seen <= high)).all()

    def __call__(self, observation: Any, pictures: Any = None, taken_over: bool = False) -> Any:
        """The action for one raw observation, or None if that is not finite. Call it every step.

        `pictures` holds uint8 [height, width, 3] in RGB for each of `cameras`, by name.
        """
        seen = np.asarray(observation, np.float32)
        self._require_shapes(seen, pictures or {})
        if self._taken_over and not taken_over:
            self._planned = []  # the robot is no longer where these actions were planned from
        self._taken_over = taken_over
        if not np.isfinite(seen).all():
            self.skip()
            return None
        action = self._next_action(seen, pictures)
        self._steps += 1
        return action

    def skip(self) -> None:
        """Let a step pass that has no usable observation. The state stays, and chunks go."""
        self._planned = []
        self._steps += 1

    def _next_action(self, seen: Any, pictures: Any) -> Any:
        coefficient = self._signature["ensemble"]
        if coefficient is not None or not self._planned:
            chunk = self._actions(self._run(seen, pictures))
            if coefficient is None:
                chunk = chunk[: self._signature["execute"]]
            self._planned += [[] for _ in range(len(chunk) - len(self._planned))]
            for planned, action in zip(self._planned, chunk):
                planned.append(action)
        actions = self._planned.pop(0)
        exponents = -(coefficient or 0) * np.arange(len(actions))
        action = np.average(actions, axis=0, weights=np.exp(exponents - exponents.max()))
        if not np.isfinite(action).all():
            raise PolicyFaultError("the policy gave no finite action")
        limit = self.contract["action_limit"] or np.inf
        return action.clip(-limit, limit).astype(np.float32)

    def _run(self, seen: Any, pictures: Any) -> Any:
        if self._signature["scaled"]:
            seen = np.clip(seen - self._offset, self._low, self._high) * self._scale
        feed, states = dict(self._state), self._signature["state"]
        for tensor in self._signature["inputs"]:
            parts = [self._read(name, tensor, seen, pictures) for name in tensor["reads"]]
            values = np.concatenate(parts).reshape(tensor["shape"])
            feed[tensor["name"]] = values.astype(self._types[tensor["name"]])
        names = [self._signature["action"], *(state["output"] for state in states)]
        try:
            output, *following = self._session.run(names, feed)
        except Exception as error:  # onnxruntime's errors share no base class
            raise PolicyFaultError(f"the policy does not run: {error}") from None
        for state, values in zip(states, following):
            name = state["input"]
            self._state[name] = values.reshape(state["shape"]).astype(self._types[name])
        return output.ravel()

    def _read(self, name: str, tensor: dict[str, Any], seen: Any, pictures: Any) -> Any:
        if name in self._columns:
            return seen[self._columns[name]]
        if name == "episode_step":
            return np.array([self._steps])
        picture = np.asarray(pictures[name])
        ordered = picture.transpose(2, 0, 1) if tensor["layout"] == "chw" else picture
        return ordered.ravel() / np.float32(255 / tensor["white"])

    def _actions(self, output: Any) -> Any:
        """A chunk [steps, actuators]. A discrete policy gives scores, or its choice's number."""
        choices = self.contract.get("choices")
        if not choices:
            return output.astype(np.float32).reshape(-1, len(self.contract["actuators"]))
        index = output[0] if len(output) == 1 else output.argmax()
        if not (0 <= index < len(choices) and np.isfinite(output.max())):
            raise PolicyFaultError("the policy made no choice")
        return np.array([choices[index]["action"]], np.float32)

    def _require_shapes(self, seen: Any, pictures: Any) -> None:
        if seen.shape != self._offset.shape:
            raise ValueError(f"an observation has shape {self._offset.shape}, not {seen.shape}")
        for camera in self.cameras:
            picture = np.asarray(pictures.get(camera["name"]))
            shape = camera["height"], camera["width"], 3
            if picture.shape != shape or picture.dtype != np.uint8:
                raise ValueError(f"the policy needs uint8 {shape} from the camera {camera['name']}")


def active(robot_directory: str | Path, running: Policy | None = None) -> Policy | None:
    """`running` itself if it is still the one. None if none is installed, or it was revoked.

    Call it between episodes, and then `reset`: that is how updates and rollbacks arrive.
    """
    index = Path(robot_directory) / "policies" / "slots.json"
    try:
        slots = json.loads(index.read_bytes()) if index.exists() else None
        if slots is not None and slots["format"] not in (1, 2):
            raise SlotError(f"{index}: format {slots['format']} needs a newer policy_slot.py")
        if slots is None or (manifest := slots["active"]) is None:
            return None
        digest, file = manifest["policy_sha256"], f"{manifest['version']}.onnx"
        if running and running.manifest == manifest:
            return running
        onnx = (index.parent / file).read_bytes()
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SlotError(f"{index}: cannot be read ({error!r}); run as Covey's user") from None
    if hashlib.sha256(onnx).hexdigest() != digest:
        raise SlotError(f"{index.parent / file} is not the policy that was signed")
    try:
        return Policy(onnx, manifest)
    except Exception as error:  # onnxruntime's errors share no base class
        _append_outcome(robot_directory, digest, "faulted")
        raise SlotError(f"{index.parent / file} does not load: {error!r}") from None


def report(robot_directory: str | Path, policy: Policy, word: str) -> None:
    """Say `began`, and then `succeeded`, `failed`, `fell` or `faulted`.

    Covey's service judges a new policy's trial on these. A full disk must not stop the robot.
    """
    _append_outcome(robot_directory, policy.sha256, word)


def _append_outcome(robot_directory: str | Path, sha256: str, word: str) -> None:
    log = Path(robot_directory) / "policies" / "outcomes.log"
    with contextlib.suppress(OSError), log.open("a") as file:
        file.write(f"{sha256} {word}\n")
        file.flush()
        os.fsync(file.fileno())
