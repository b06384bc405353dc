"""What an engineer chooses about a run that makes no policy."""

from typing import Any, Literal

from pydantic import Field, model_validator

from covey.core.system.plugins import Choice
from covey.core.values import Digest, Value
from covey.privacy.dp.plan import MAX_EPISODES, Guarantee
from covey.privacy.jobs.evaluation import MAX_POLICIES
from covey.server.training.settings import RunSettings


class JobRun(RunSettings):
    """An installed job, such as `statistic`, with its options."""

    job: Choice
    privacy: Guarantee | Literal[False] = Guarantee(epsilon=1)
    by_site: bool = False  # also gives the result of each site that fills a cohort

    @model_validator(mode="before")
    @classmethod
    def _takes_every_episode(cls, fields: Any) -> Any:
        """A limit would make a count wrong. Only a guarantee for each robot needs a low one."""
        if not isinstance(fields, dict):
            return fields
        privacy = fields.get("privacy")
        unit = privacy.get("unit") if isinstance(privacy, dict) else getattr(privacy, "unit", None)
        return fields if unit == "robot" else {"episodes": MAX_EPISODES} | fields


class NamedPolicy(Value):
    """A policy in the fleet's store."""

    name: str = Field(min_length=1, max_length=200)
    sha256: Digest


class EvaluationRun(RunSettings):
    policies: tuple[NamedPolicy, ...] = Field(default=(), max_length=MAX_POLICIES)
    task: Choice | None = None  # by default, that of the fleet's training
    privacy: Guarantee | Literal[False] = Guarantee(epsilon=3)
    by_joint: bool = False
    by_site: bool = False
