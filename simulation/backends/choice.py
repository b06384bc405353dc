"""Which simulator steps the physics. Naming one loads none."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import field_validator

from covey.core.values import Value

if TYPE_CHECKING:
    import mujoco

    from covey.simulation.backends.physics import Physics


class Backend(Value):
    name: Literal["mujoco", "isaaclab"] = "mujoco"  # what steps the physics
    python: Path | None = None  # of an Isaac Lab install; else the one of `covey sim setup`
    device: str = "cpu"  # Isaac Lab's: cpu, or cuda:N, which is untested

    @field_validator("device")
    @classmethod
    def _is_a_device(cls, device: str) -> str:
        if not re.fullmatch(r"cpu|cuda(:[0-9]{1,2})?", device):
            raise ValueError("use cpu, cuda or cuda:N")
        return device

    def physics(self, template: "mujoco.MjModel") -> "Physics":
        """For models with the structure of `template`."""
        if self.name == "isaaclab":
            from covey.simulation.backends.isaac.physics import IsaacPhysics

            return IsaacPhysics(template, self.python, self.device)
        from covey.simulation.backends.physics import MujocoPhysics

        return MujocoPhysics(template)

    def version(self) -> str:
        if self.name == "isaaclab":
            from covey.simulation.backends.isaac.physics import version

            return version(self.python, self.device)
        import mujoco

        return f"MuJoCo {mujoco.__version__}"


MUJOCO = Backend()
