"""What a demo found."""

from pathlib import Path

from covey.core.policy.spend import Spend
from covey.core.values import Value
from covey.privacy.jobs.comparison import ErrorComparison
from covey.server.staging.record import Step
from covey.simulation.evidence.verdicts import Gate, Success, SuccessComparison


class NoiseAllowance(Value):
    """The noise is sized for a cohort in which this many drop out and this many collude."""

    cohort: int
    dropouts: int
    colluders: int


class DemoRelease(Value):
    version: int | None  # none if the candidate failed its gates, and the first policy was bundled
    stage: str


class DemoErasure(Value):
    subject: str
    status: str
    clips: int
    logs: int


class Traffic(Value):
    kept: int  # in the robots' logs
    sent: dict[str, int]  # by the consent that allowed it
    sent_without_consent: int  # by the robot whose owner allowed only recording


class LedgerHead(Value):
    entries: int
    root: str


class DemoOutcome(Value):
    success: Success
    privacy: Spend | None
    allowance: NoiseAllowance
    clips: int
    clips_explained: int
    task: str
    passed: bool  # the candidate passed its gates
    no_candidate: str | None  # why training gave none. The gates then judge the first policy
    release: DemoRelease
    robots: int
    installed: int  # the robots that have verified that release, and run it
    bad_release: DemoRelease
    erasure: DemoErasure
    ledger: LedgerHead
    bytes: Traffic
    sites: tuple[SuccessComparison, ...]
    gates: tuple[Gate, ...]
    rollout: tuple[Step, ...]
    seed: int | None
    fleet: Path
    report: Path


class DemoErrors(Value):
    """Mean squared action errors, on episodes that nothing trained or gated on."""

    before: float  # of the policy that the public episodes gave
    after: float
    hold_position: float | None  # none where the state and the action differ in kind


class EpisodeCounts(Value):
    public: int
    private: int
    test: int


class ImitationOutcome(Value):
    """What the demo on a dataset found."""

    error: DemoErrors
    episodes: EpisodeCounts
    robots: int
    privacy: Spend | None  # of training, evaluation and the gates together
    evaluation: ErrorComparison | None  # the private one, on the robots
    gates: tuple[Gate, ...]
    overridden: bool
    release: DemoRelease
    canaries: tuple[str, ...]  # that have verified and installed it
    erasure: DemoErasure
    ledger: LedgerHead
    warnings: tuple[str, ...]
    seed: int | None
    fleet: Path
    report: Path
