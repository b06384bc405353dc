"""The least privacy that a robot accepts, whatever its server asks."""

from typing import Literal

from pydantic import Field

from covey.core.policy.spend import Mode, Unit
from covey.core.values import Value, optional
from covey.privacy.dp.accounting import affordable_cost
from covey.privacy.dp.plan import LARGEST_EPSILON, SMALLEST_COHORT, SPARE_DELTA, Plan


class Floor(Value):
    """`epsilon` and `delta` bound all that one unit ever spends, over every run.

    Whatever the unit, they also bound what the robot spends over all runs at robot level.
    """

    unit: Unit = "episode"
    epsilon: float = Field(default=LARGEST_EPSILON, ge=1e-3, le=1000)
    delta: float = Field(default=1e-5, ge=1e-12, le=0.01)
    modes: tuple[Mode | Literal["none"], ...] = ("distributed", "local")
    smallest_cohort: int = Field(default=SMALLEST_COHORT, ge=1)  # under a secure sum
    colluders: int = Field(default=2, ge=0)  # that the noise must allow for
    signed_policies_only: bool = optional(False)  # it trains and scores only releases that it holds

    def objection(self, plan: Plan) -> str | None:
        """Why even a robot that has spent nothing would decline the plan."""
        if plan.mode not in self.modes:
            return f"its mode is {plan.mode}, and the floor allows {', '.join(self.modes)}"
        if plan.guarantee is None:
            return None
        if plan.secure and plan.cohort < self.smallest_cohort:
            return f"its cohort of {plan.cohort} is below {self.smallest_cohort}"
        if plan.secure and plan.guarantee.colluders < self.colluders:
            return f"its noise does not allow for {self.colluders} colluders"
        if plan.guarantee.delta > self.delta:  # which also sets how sparse the secure sum may be
            return f"its delta is above {self.delta:g}"
        if not self.affords(plan, 0.0, plan.releases):
            return f"it takes one {self.unit} past epsilon {self.epsilon:g}"
        return None

    def affords(self, plan: Plan, spent: float, releases: int, unit: Unit | None = None) -> bool:
        """Whether a unit that has spent so much can pay. By default it is the floor's own unit."""
        if plan.guarantee is None:
            return "none" in self.modes
        return spent + releases * plan.release_cost(unit or self.unit) <= self.most * (1 + 1e-9)

    @property
    def most(self) -> float:
        """The cost that one unit may ever spend."""
        return affordable_cost(self.epsilon, self.delta * (1 - SPARE_DELTA))
