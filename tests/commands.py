"""Commands without a process of their own, which would spend seconds loading torch again."""

import io
import subprocess
from contextlib import chdir, redirect_stderr, redirect_stdout
from unittest.mock import patch

import pytest

from covey.cli.main import main


def covey_here(*arguments, cwd="."):
    """As `tests.support.covey`, but in this process."""
    command, output, errors = ["covey", *map(str, arguments)], io.StringIO(), io.StringIO()
    with (
        patch("sys.argv", command),
        chdir(cwd),
        redirect_stdout(output),
        redirect_stderr(errors),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return subprocess.CompletedProcess(
        command, ended.value.code or 0, output.getvalue(), errors.getvalue()
    )
