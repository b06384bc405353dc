"""A run's life, from its first round to its verdict. The coordinator and the demo both use it."""

from covey.core.errors import InputError, RefusedError, StorageError
from covey.core.system.progress import Progress, silent
from covey.server import candidates, runs
from covey.server.runs import Run, RunState, execution
from covey.server.training.federated_run import ClientPool


class HaltError(Exception):
    """Raised by a run's callbacks, clock or progress, when it is stopped or the server closes."""


def carry_out(
    callbacks: execution.CheckpointCallback,
    pool: ClientPool,
    serve: execution.Serve,
    progress: Progress = silent,
    validation_seed: int | None = None,
) -> Run:
    """Do what is left of a run: answer its question, or train its policy and validate that.

    Whatever ends it early is recorded, and then raised again. If its work cannot be stored, or the
    server closes, the run stays active and is taken up later.
    """
    fleet, number = callbacks.fleet, callbacks.run
    try:
        if not (run := runs.find(fleet, number)).makes_policy:
            return execution.answer(callbacks, pool, serve, progress)
        if run.policy_sha256 is None:
            execution.train(callbacks, pool, serve, progress)
        candidates.validate(fleet, number, validation_seed, progress)
    except HaltError:
        with fleet.transaction() as ledger:
            stopped = {"state": RunState.STOPPED, "note": ""}
            runs.update(ledger.connection, number, RunState.STOPPING, **stopped)
        raise
    except (StorageError, OSError):
        raise
    except Exception as error:
        note = str(error) if isinstance(error, InputError | RefusedError) else repr(error)
        with fleet.transaction() as ledger:
            runs.update(ledger.connection, number, state=RunState.FAILED, note=note)
            ledger.append("training.failed", run=number)
        raise
    return runs.find(fleet, number)
