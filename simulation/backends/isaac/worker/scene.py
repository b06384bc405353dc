# mypy: disable-error-code="import-not-found"
"""An Isaac Lab scene with one environment for each slot, which takes and gives MuJoCo's states."""

from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import isaaclab.sim as sim_utils
import numpy as np
import torch
from isaaclab.actuators import ImplicitActuatorCfg
from isaaclab.assets import ArticulationCfg, AssetBaseCfg, RigidObjectCfg
from isaaclab.scene import InteractiveScene, InteractiveSceneCfg
from isaaclab_newton.physics import MJWarpSolverCfg, NewtonCfg, NewtonManager
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from . import stage
from .stage import Part
from .tuning import Tuner
from .wire import Arrays

_XYZW, _WXYZ = [0, 1, 2, 4, 5, 6, 3], [0, 1, 2, 6, 3, 4, 5]


class Scene:
    def __init__(self, layout: Part, slots: int, device: str, scratch: Path) -> None:
        sim_utils.SimulationContext.clear_instance()
        self._device, self._timestep_s = device, layout["timestep_s"]
        solver = MJWarpSolverCfg(**layout["solver"])
        # A captured graph would not see the arrays that the tuner replaces.
        physics = NewtonCfg(solver_cfg=solver, use_cuda_graph=False)
        self._sim = sim_utils.SimulationContext(
            sim_utils.SimulationCfg(dt=self._timestep_s, device=device, physics=physics)
        )
        self._scene = InteractiveScene(_scene(layout, slots, Path(mkdtemp(dir=scratch))))
        self._sim.reset()
        self._step()  # Isaac Lab's own settings reach the solver now, and not after the tuner's
        self._tuner = Tuner(NewtonManager._solver, layout, slots)
        self._trees = []
        for number, bodies in enumerate(layout["trees"]):
            asset, named = self._scene[f"tree{number}"], {f"j{body['id']}": body for body in bodies}
            joints = [named[name] for name in getattr(asset, "joint_names", ())]
            self._trees.append((asset, bodies[0], joints))

    def tune(self, parameters: Arrays) -> None:
        self._tuner.apply(parameters)

    def run(self, state: NDArray[Any], targets: NDArray[Any], hold: int) -> Arrays:
        """Each target lasts `hold` steps. `before` is the state one step before `after`."""
        self._write(state)
        before, after = np.zeros((2, len(state), targets.shape[1], state.shape[1]))
        crowded = False
        for tick in range(targets.shape[1]):
            for asset, _, joints in self._trees:
                if joints:
                    columns = [joint["actuator"] or 0 for joint in joints]
                    positions = self._tensor(targets[:, tick, columns])
                    asset.actuators.target_command.set_position_index(value=positions)
            for step in range(hold):
                if step == hold - 1:
                    self._read(before[:, tick])
                self._step()
                crowded |= self._tuner.is_crowded()
            self._read(after[:, tick])
        return {"before": before, "after": after, "crowded": np.array(crowded)}

    def _step(self) -> None:
        self._scene.write_data_to_sim()
        self._sim.step(render=False)
        self._scene.update(self._timestep_s)

    def _write(self, state: NDArray[Any]) -> None:
        """MuJoCo's quaternions begin with w, and a free body's spin is in its own frame."""
        for asset, root, joints in self._trees:
            if root["joint"] == "free":
                pose = state[:, root["position"] :][:, _XYZW]
                rotation = Rotation.from_quat(pose[:, 3:])
                pose[:, 3:] = rotation.as_quat()
                velocity = state[:, root["velocity"] :][:, :6].copy()
                velocity[:, 3:] = rotation.apply(velocity[:, 3:])
                asset.write_root_link_pose_to_sim_index(root_pose=self._tensor(pose))
                asset.write_root_link_velocity_to_sim_index(root_velocity=self._tensor(velocity))
            if joints:
                asset.write_joint_state_to_sim_index(
                    position=self._tensor(state[:, [joint["position"] for joint in joints]]),
                    velocity=self._tensor(state[:, [joint["velocity"] for joint in joints]]),
                )
        self._scene.reset()

    def _read(self, state: NDArray[Any]) -> None:
        for asset, root, joints in self._trees:
            data = asset.data
            if root["joint"] == "free":
                pose, velocity = _array(data.root_link_pose_w), _array(data.root_link_vel_w)
                if (valid := np.isfinite(pose).all(axis=1) & pose[:, 3:].any(axis=1)).any():
                    rotation = Rotation.from_quat(pose[valid, 3:])
                    velocity[valid, 3:] = rotation.apply(velocity[valid, 3:], inverse=True)
                state[:, root["position"] :][:, :7] = pose[:, _WXYZ]
                state[:, root["velocity"] :][:, :6] = velocity
            if joints:
                state[:, [joint["position"] for joint in joints]] = _array(data.joint_pos)
                state[:, [joint["velocity"] for joint in joints]] = _array(data.joint_vel)

    def _tensor(self, values: NDArray[Any]) -> torch.Tensor:
        return torch.as_tensor(np.ascontiguousarray(values, np.float32), device=self._device)


def _array(proxy: Any) -> NDArray[Any]:
    """A copy: Isaac Lab's tensors alias its live buffers."""
    return np.array(proxy.torch.cpu().numpy(), dtype=np.float64)


def _scene(layout: Part, slots: int, folder: Path) -> Any:
    scene = InteractiveSceneCfg(num_envs=slots, env_spacing=0.0)  # environments never touch
    if layout["ground"]:
        path = stage.write_ground(folder / "ground.usda", layout["ground"])
        spawn = sim_utils.UsdFileCfg(usd_path=path)
        scene.ground = AssetBaseCfg(prim_path="/World/ground", spawn=spawn)
    for number, bodies in enumerate(layout["trees"]):
        path = stage.write_tree(folder / f"tree{number}.usda", bodies)
        place = {
            "prim_path": f"{{ENV_REGEX_NS}}/tree{number}",
            "spawn": sim_utils.UsdFileCfg(usd_path=path),
        }
        if len(bodies) == 1 and bodies[0]["joint"] == "free":
            asset = RigidObjectCfg(**place)
        else:
            driven = [f"j{body['id']}" for body in bodies if body["actuator"] is not None]
            motors = ImplicitActuatorCfg(joint_names_expr=driven, stiffness=1.0, damping=0.0)
            asset = ArticulationCfg(**place, actuators={"motors": motors} if driven else {})
        setattr(scene, f"tree{number}", asset)
    return scene
