"""A part of the fleet: what a run trains on, and whom its policy is for."""

from covey.core.text.names import among
from covey.core.values import Label, Value


class Selection(Value):
    """An empty list leaves out no robot."""

    sites: tuple[Label, ...] = ()
    hardware: tuple[Label, ...] = ()

    @property
    def breadth(self) -> tuple[bool, bool]:
        """A site's is narrower than a hardware model's, which is narrower than the fleet's."""
        return not self.sites, not self.hardware

    def includes(self, site: str, hardware: str) -> bool:
        return among(site, self.sites or (site,)) and among(hardware, self.hardware or (hardware,))

    def covers(self, other: "Selection") -> bool:
        pairs = (self.sites, other.sites), (self.hardware, other.hardware)
        return all(
            not mine or (theirs and all(among(name, mine) for name in theirs))
            for mine, theirs in pairs
        )

    def __str__(self) -> str:
        parts = [f"{key} {', '.join(names)}" for key, names in self if names]
        return "; ".join(parts) or "the whole fleet"


EVERYONE = Selection()
