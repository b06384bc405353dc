import pytest

from covey.core.errors import RefusedError
from covey.core.protocol.consent import Purpose
from covey.lab import in_process
from covey.server import runs
from covey.server.runs import RunState, execution
from covey.server.training.run_file import RunFile


def test_a_run_that_fails_says_why_and_is_in_the_ledger(embedded):
    fleet, robot = embedded.fleet, embedded.add_robot(*Purpose)
    run = execution.submit(fleet, RunFile(rounds=1, privacy={"epsilon": 500, "mode": "local"}))
    with pytest.raises(RefusedError, match="below its floor"):
        in_process.carry_out(fleet, [robot], run)
    run = runs.find(fleet, run.id)
    assert run.state is RunState.FAILED and "below its floor" in run.note
    assert fleet.verify_ledger().kinds["training.failed"] == 1
