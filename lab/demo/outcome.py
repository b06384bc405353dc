"""What a demo found."""

from pathlib import Path

from covey.core.spend import Spend
from covey.core.values import Value
from covey.privacy.jobs.comparison import Comparison as ErrorComparison
from covey.server.rollout import Step
from covey.simulation.verdicts import Comparison, Gate, Success


class Allowance(Value):
    """The noise is sized for a cohort in which this many drop out and this many collude."""

    cohort: int
    dropouts: int
    colluders: int


class Release(Value):
    version: int | None  # none if the candidate failed its gates
    stage: str


class Erasure(Value):
    subject: str
    status: str
    clips: int
    logs: int


class Bytes(Value):
    kept: int  # in the robots' logs
    sent: dict[str, int]  # by the consent that allowed it
    sent_without_consent: int  # by the robot whose owner allowed only recording


class LedgerHead(Value):
    entries: int
    root: str


class Outcome(Value):
    success: Success
    privacy: Spend | None
    allowance: Allowance
    clips: int
    clips_explained: int
    release: Release
    bad_release: Release
    erasure: Erasure
    ledger: LedgerHead
    bytes: Bytes
    sites: tuple[Comparison, ...]
    gates: tuple[Gate, ...]
    rollout: tuple[Step, ...]
    seed: int | None
    fleet: Path
    report: Path


class Errors(Value):
    """Mean squared action errors, on episodes that nothing trained or gated on."""

    before: float  # of the policy that the public episodes gave
    after: float
    hold_position: float | None  # none where the state and the action differ in kind


class Episodes(Value):
    public: int
    private: int
    test: int


class Imitation(Value):
    """What the demo on a dataset found."""

    error: Errors
    episodes: Episodes
    robots: int
    privacy: Spend | None  # of training, evaluation and the gates together
    evaluation: ErrorComparison | None  # the private one, on the robots
    gates: tuple[Gate, ...]
    overridden: bool
    release: Release
    canaries: tuple[str, ...]  # that have verified and installed it
    erasure: Erasure
    ledger: LedgerHead
    warnings: tuple[str, ...]
    seed: int | None
    fleet: Path
    report: Path
