"""Which of a robot's episodes a run uses.

Whether an episode is a demonstration, and its task, are settled before it begins. They count as
public, and a robot picks its episodes by them. A takeover and success are part of what happened.
An episode that fails those tests is still picked and charged, and its contribution is zero, so
that no episode's content decides which others take part.
"""

from pydantic import Field

from covey.core.episode import Episode, EpisodeHeader, EpisodeKind
from covey.core.values import Label, Value


class EpisodeFilter(Value):
    """An empty list, or no value, leaves out no episode."""

    kinds: tuple[EpisodeKind, ...] = Field(default=(), max_length=3)
    succeeded: bool | None = None
    tasks: tuple[Label, ...] = Field(default=(), max_length=1000)

    def may_pick(self, header: EpisodeHeader) -> bool:
        """Judge an episode by its public facts."""
        possible = {"demonstration"} if header.demonstration else {"takeover", "autonomous"}
        if self.kinds and possible.isdisjoint(self.kinds):
            return False
        return not self.tasks or _folded(header.task or "") in map(_folded, self.tasks)

    def counts(self, episode: Episode) -> bool:
        """Judge a picked episode by its content. Only a clipped contribution may depend on this."""
        if self.kinds and episode.kind not in self.kinds:
            return False
        return self.succeeded is None or episode.header.succeeded is self.succeeded

    def __str__(self) -> str:
        outcome = {None: "", True: "successful ", False: "failed "}[self.succeeded]
        kinds = f"{' or '.join(self.kinds)} " if self.kinds else ""
        tasks = f" of {'; '.join(self.tasks)}" if self.tasks else ""
        return f"{outcome}{kinds}episodes{tasks}" if outcome or kinds or tasks else "all episodes"


def _folded(task: str) -> str:
    return " ".join(task.casefold().split())


EVERY_EPISODE = EpisodeFilter()
