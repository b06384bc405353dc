"""Fill in what a run leaves unsaid, from what the fleet has."""

from typing import Any, TypeVar

from sqlalchemy import select

from covey.core.data.filter import EpisodeFilter
from covey.core.system import plugins
from covey.core.system.files import check
from covey.core.system.plugins import Choice
from covey.core.task import Task
from covey.privacy.dp.plan import Guarantee
from covey.server.clips import data_engine
from covey.server.fleet import Fleet
from covey.server.public import catalogue
from covey.server.robots.selection import Selection
from covey.server.runs import accountant
from covey.server.storage.tables.runs import runs
from covey.server.training.run_file import RunFile
from covey.server.training.settings import RunSettings

_SUBSPACE_ROUNDS = 8
_EVALUATION_SHARE, _FEWEST_EVALUATIONS, _MOST_EVALUATIONS = 0.22, 3, 25
_Settings = TypeVar("_Settings", bound=RunSettings)


def for_fleet(fleet: Fleet, run: RunFile, *, allows_subspace: bool = True) -> RunFile:
    """The run as this fleet carries it out. What the run file says is kept.

    A fleet with public episodes and no simulator clones its demonstrations in a subspace, if the
    policy allows that. One with no simulator ends each run with an evaluation, for its gates.
    """
    given: dict[str, Any] = {name: getattr(run, name) for name in run.model_fields_set}
    defaults: dict[str, Any] = {}
    simulated = fleet.settings.simulated_as
    if not simulated:
        defaults["task"] = usual_task(fleet)
        clones = defaults["task"].name == given.get("task", defaults["task"]).name == "cloning"
        if clones and allows_subspace:
            defaults["strategy"] = Choice(name="subspace")
        if given.get("strategy", defaults.get("strategy", run.strategy)).name == "subspace":
            defaults["rounds"] = _SUBSPACE_ROUNDS
    if "privacy" not in given and (left := accountant.epsilon_left(fleet, run.select)):
        defaults["privacy"] = Guarantee(epsilon=left)
    run = check(RunFile, defaults | given, "the run")
    run = run.model_copy(update={"filter": usual_filter(run.filter, run.task)})
    if simulated:
        run = run.with_drift(data_engine.simulated(fleet).drift)
    if run.evaluations is None:
        is_simulated = simulated and not fleet.contract.cameras  # a simulator renders none
        releases = 0 if is_simulated else run.plan(run.cohorts.size or 10).releases
        wanted = round(releases * _EVALUATION_SHARE / (1 - _EVALUATION_SHARE))
        count = releases and min(max(wanted, _FEWEST_EVALUATIONS), _MOST_EVALUATIONS)
        run = run.model_copy(update={"evaluations": count})
    return without_needless_selection(fleet, run)


def usual_task(fleet: Fleet) -> Choice:
    """Cloning where the fleet has public demonstrations and no simulator, and else corrections."""
    if not fleet.settings.simulated_as:
        with fleet.reading() as connection:
            if any(not episode.test for episode in catalogue.usable(connection, fleet.clock.now())):
                return Choice(name="cloning")
    return Choice(name="corrections")


def last_task(fleet: Fleet) -> Choice:
    """The task of the newest run that trained a policy, or the usual one if there has been none."""
    trained = select(runs.c.settings).where(runs.c.policy_sha256.is_not(None))
    newest = trained.filter_by(kind="federated").order_by(runs.c.id.desc()).limit(1)
    with fleet.reading() as connection:
        settings = connection.scalar(newest)
    return Choice.model_validate(settings["task"]) if settings else usual_task(fleet)


def usual_filter(given: EpisodeFilter, task: Choice) -> EpisodeFilter:
    configured: Task = plugins.configure("tasks", task)
    return given.model_copy(update={"kinds": given.kinds or configured.usual_kinds})


def without_needless_selection(fleet: Fleet, run: _Settings) -> _Settings:
    """Naming every hardware model leaves out no robot."""
    if set(run.select.hardware) >= set(fleet.settings.hardware):
        return run.model_copy(update={"select": Selection(sites=run.select.sites)})
    return run
