"""Train again without one subject, from the last policy that owes nothing to their data."""

from collections.abc import Collection
from datetime import datetime

from sqlalchemy import Connection

from covey.compliance.requests import scope, spellings
from covey.compliance.requests.scope import RequestScope
from covey.core.errors import RefusedError, use
from covey.core.values import Value
from covey.server import forecast, lineage
from covey.server.clips import data_engine
from covey.server.fleet import Fleet
from covey.server.forecast import Forecast
from covey.server.public import catalogue as public
from covey.server.public.lineage import uses_of
from covey.server.rights import affected_models
from covey.server.runs import Run
from covey.server.runs.execution import submit
from covey.server.signing import catalogue
from covey.server.staging import production
from covey.server.training.run_file import RunFile


class Retraining(Value):
    release: int | None  # that it goes back to; or else
    run: int | None  # whose candidate it goes back to
    left_out: tuple[str, ...]  # robots whose logs may hold the subject's data
    to_revoke: tuple[int, ...]  # releases that their data reached, and that are not revoked
    clips: int  # of other people, that may still be used
    budget_left: float | None  # the mean share, among the remaining robots that report it
    budgets_known: int
    forecast: Forecast

    def __str__(self) -> str:
        origin = f"release {self.release}" if self.release else f"the candidate of run {self.run}"
        budget = "none reports its budget"
        if (left := self.budget_left) is not None:
            budget = f"{self.budgets_known} report their budgets, of which {left:.0%} is left"
        remain = f"{len(self.forecast.eligible)} robots and {self.clips} clips remain"
        text = f"It goes back to {origin}. {remain}; {budget}. What was spent stays spent."
        if versions := " ".join(map(str, self.to_revoke)):
            text += f" Once it is in production, run `covey release revoke {versions}`."
        return text


def plan(fleet: Fleet, run: RunFile, subject: str) -> Retraining:
    """Say how the fleet would train again without a subject's data. It changes nothing.

    Returns the policy to start from, the robots to leave out, the releases to revoke, and a
    forecast. Raises `InputError` for an unknown subject, and `RefusedError` if no policy is free of
    them.

        plan(fleet, read_run(None), "ada").to_revoke
    """
    now, current = fleet.clock.now(), production.production_version(fleet, run.select)
    with fleet.reading() as connection:
        subject = spellings.find(connection, subject)
        spellings.require_decided(connection, subject)
        _require_public_unused(connection, subject, now)
        spans = scope.of_subject(connection, subject)
        affected, days = affected_models.of(connection, spans, now, subject), RequestScope(spans)
        newest = catalogue.manifest_of(connection, current).policy_sha256
        joined = {run.run for run in affected.runs}
        policy = _last_unaffected(connection, newest, joined, days, uses_of(connection, subject))
        signed = catalogue.of_policy(connection, policy)
        made_by = lineage.run_of(connection, policy)
    # A robot that has changed hands no longer trains on its earlier subjects' logs.
    left_out = sorted({span.robot for span in spans if span.passing or not span.period.until})
    estimate = forecast.forecast(fleet, run, left_out, policy_sha256=policy)
    usable = data_engine.usable_clips(fleet, run.select)
    return Retraining(
        release=signed.version if signed else None,
        run=None if signed else made_by,
        left_out=tuple(left_out),
        to_revoke=tuple(release.version for release in affected.releases if not release.revoked),
        clips=sum(not days.touches(clip.robot, clip.day) for clip in usable),
        budget_left=estimate.budget_left,
        budgets_known=estimate.budgets_known,
        forecast=estimate,
    )


def start(fleet: Fleet, run: RunFile, subject: str) -> Run:
    """Queue the run that `plan` describes. Its candidate need only be no worse than production's.

    Returns its record. Raises as `plan` does, and `RefusedError` if too few robots are left.

        start(fleet, read_run(None), "ada").id
    """
    retraining = plan(fleet, run, subject)
    retraining.forecast.require_enough()
    return submit(
        fleet, run, start=retraining.run, release=retraining.release, left_out=retraining.left_out
    )


def _require_public_unused(connection: Connection, subject: str, now: datetime) -> None:
    """Every run is guided by all the public episodes that may be used."""
    for episode in public.usable(connection, now):
        if subject in episode.subjects and not episode.test:
            raise RefusedError(
                f"their public dataset {episode.dataset} would guide the run",
                use(
                    "first enter their erasure, or run {}",
                    f"public remove {episode.dataset}",
                    advice="first enter their erasure, or have the dataset removed",
                ),
            )


def _last_unaffected(
    connection: Connection,
    newest: str,
    joined: set[int],
    days: RequestScope,
    influenced: Collection[str],
) -> str:
    """`influenced` are the policies that their public episodes fitted or guided."""
    for policy in lineage.of(connection, newest).policies:
        ancestry = lineage.of(connection, policy)
        trained = any(ancestor.run in joined for ancestor in ancestry.federated)
        refined = any(days.touches(clip.robot, clip.day) for clip in ancestry.clips)
        if not (
            trained or refined or any(ancestor in influenced for ancestor in ancestry.policies)
        ):
            return policy
    raise RefusedError(
        "the policy in production and all its ancestors owe something to their data",
        use(
            "fit a new one to the remaining public episodes with {}, ship it, and train again",
            "public refit --out FILE.onnx",
            advice="have a new one fitted to the remaining public episodes and shipped first",
        ),
    )
