"""The form for a new run. Only the run whose cost was shown can be started."""

import tomllib
from typing import Annotated, Any

from fastapi import Form, Response
from pydantic import Field, ValidationError

from covey.core.errors import InputError, RefusedError
from covey.core.system import plugins
from covey.core.system.files import MAX_TOML_BYTES
from covey.core.values import Value, describe, sha256
from covey.server.access.roles import Scope
from covey.server.api.caller import ForbiddenError
from covey.server.api.operations import training
from covey.server.api.operations.training import RunRequest
from covey.server.api.parameters import lines
from covey.server.console import wording
from covey.server.console.context import Context
from covey.server.console.routing import Router
from covey.server.console.templating import link
from covey.server.runs import defaults
from covey.server.training.run_file import RunFile

router = Router()


class RunForm(Value):
    """What is filled in replaces the same setting in the run file."""

    csrf: str = ""
    rounds: str = ""
    episodes: str = ""
    held_out: str = ""
    epsilon: str = ""
    mode: str = ""
    unit: str = ""
    task: str = ""
    strategy: str = ""
    weights: str = ""
    rank: str = ""
    sites: str = ""
    hardware: tuple[str, ...] = ()
    start: str = ""
    without: str = ""
    text: str = Field(default="", max_length=MAX_TOML_BYTES)
    shown: str = ""  # the hash of the launch whose cost was shown

    def launch(self) -> RunRequest:
        try:
            fields = tomllib.loads(self.text.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            raise InputError(f"the run file is not TOML: {error}") from None
        fields |= _filled(rounds=self.rounds, episodes=self.episodes, held_out=self.held_out)
        tables = {
            "privacy": _filled(epsilon=self.epsilon, mode=self.mode, unit=self.unit),
            "task": _filled(name=self.task),
            "strategy": _filled(name=self.strategy),
            "trainable": _filled(weights=lines(self.weights), rank=self.rank),
            "select": _filled(sites=lines(self.sites), hardware=self.hardware),
        }
        for key, given in tables.items():
            if given:
                table = fields.get(key, RunFile.model_fields[key].default.model_dump())
                fields[key] = (table if isinstance(table, dict) else {}) | given
        run = RunFile.model_validate(fields | {"simulation": None})
        return RunRequest(run=run, **_filled(start=self.start, without=self.without.strip()))


@router.page("/runs/new", Scope.TRAINING_WRITE)
def new_page(context: Context, start: str = "") -> Response:
    return _page(context, RunForm(start=start))


@router.form("/runs/new", Scope.TRAINING_WRITE)
def new_form(context: Context, form: Annotated[RunForm, Form()]) -> Response:
    try:
        request = form.launch()
        if form.shown == (digest := sha256(request.to_json())):
            run = training.start_run(context.caller, request)
            return context.redirect(link("/runs/show", id=run.id), f"Run {run.id} was started.")
        return _page(
            context, form, forecast=training.forecast_run(context.caller, request), digest=digest
        )
    except ValidationError as error:
        return _page(context, form, error=describe(error))
    except ForbiddenError:
        raise
    except (InputError, RefusedError) as error:
        return _page(context, form, error=wording.for_page(error))


def _page(context: Context, form: RunForm, **outcome: object) -> Response:
    return context.page(
        "learning/new_run.html",
        400 if "error" in outcome else 200,
        form=form,
        usual=defaults.for_fleet(context.fleet, RunFile()),
        tasks=plugins.installed("tasks"),
        strategies=plugins.installed("strategies"),
        **{"forecast": None} | outcome,
    )


def _filled(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}
