"""Which simulator steps the physics. Naming one loads none."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

from covey.core.values import Value

if TYPE_CHECKING:
    import mujoco

    from covey.simulation.physics import Physics


class Backend(Value):
    name: Literal["mujoco", "isaaclab"] = "mujoco"
    python: Path | None = None  # of an Isaac Lab install
    device: str = "cpu"

    def physics(self, template: "mujoco.MjModel") -> "Physics":
        """For models with the structure of `template`."""
        from covey.simulation.physics import Physics

        return Physics(template)

    def version(self) -> str:
        import mujoco

        return f"MuJoCo {mujoco.__version__}"


MUJOCO = Backend()
