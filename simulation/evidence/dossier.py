"""The whole evidence of a validation. A seed reproduces its JSON bit for bit, on one machine."""

from typing import Literal, Self

from covey.core.values import Digest, Value, sha256
from covey.simulation.evidence.drawing import Film
from covey.simulation.evidence.runs import ScenarioResult
from covey.simulation.evidence.search import CertifiedRange, FailureCase
from covey.simulation.evidence.settings import ValidationSettings
from covey.simulation.evidence.suites import ScenarioFile
from covey.simulation.evidence.verdicts import Certified, Gate, SuccessComparison, Validation


class Animation(Value):
    failure: int  # its place among the dossier's failures
    before: Film
    after: Film


class Replayed(Value):
    """How often each policy falls, when it takes over shortly before the event of one clip."""

    clip: Digest
    event: str
    runs: int
    current_falls: int
    candidate_falls: int


class FromClips(Value):
    """All of a dossier that says anything of single clips."""

    result: ScenarioResult | None
    replayed: tuple[Replayed, ...] = ()


class Dossier(Value):
    format: Literal[1] = 1
    hardware: str
    seed: int
    candidate_sha256: Digest
    current_sha256: Digest
    scenarios_sha256: Digest
    assets_sha256: Digest
    simulator: str
    settings: ValidationSettings
    scenario_files: tuple[ScenarioFile, ...]
    gates: tuple[Gate, ...]
    comparisons: tuple[SuccessComparison, ...]
    results: tuple[ScenarioResult, ...]
    certified: Certified | None
    ranges: tuple[CertifiedRange, ...]
    failures: tuple[FailureCase, ...]
    not_shrunk: tuple[str, ...]  # where else the candidate failed
    animations: tuple[Animation, ...]
    from_clips: FromClips | None

    def without_clips(self) -> Self:
        return self.model_copy(update={"from_clips": None})

    def verdict(self, inference_ms: float | None = None) -> Validation:
        shared = {name: value for name, value in self if name in Validation.model_fields}
        groups = "home", "site", "field"
        shared["comparisons"] = [row for row in self.comparisons if row.group in groups]
        return Validation.model_validate(shared | {"inference_ms": inference_ms})


def commitment(salt: bytes, dossier_json: bytes) -> str:
    """Once the salt is destroyed, this says nothing of the dossier."""
    return sha256(salt + dossier_json)
