"""Start or join Ray, without the network calls that it makes by default."""

import logging
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from platformdirs import user_cache_dir

from covey.core.errors import InputError

_LOOPBACK = "127.0.0.1", "localhost"


@contextmanager
def quiet_environment(*, loopback: bool = True) -> Iterator[dict[str, str]]:
    """Variables for every Ray process, set before Ray is imported."""
    with tempfile.TemporaryDirectory(prefix="covey-") as home:
        # Without this file, a head node asks the clouds' metadata addresses where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {
            "HOME": home,
            "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local")),
            "XDG_CACHE_HOME": user_cache_dir(),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
            "RAY_worker_niceness": "0",
        }
        # Despite its name, this keeps Ray on loopback on Linux too.
        yield variables | ({"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"} if loopback else {})


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """The `ray` module, joined to the cluster at HOST:PORT or to a new one at "local"."""
    host, _, port = address.rpartition(":")
    if address != "local":
        try:  # Ray would wait for minutes
            socket.create_connection((host, int(port)), timeout=5).close()
        except (OSError, ValueError, OverflowError):
            raise InputError(f"no Ray cluster answers at {address}; give its HOST:PORT") from None
    loopback = address == "local" or host in _LOOPBACK
    with quiet_environment(loopback=loopback) as variables, patch.dict(os.environ, variables):
        import ray

        options: dict[str, Any] = {"include_dashboard": False} if address == "local" else {}
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        try:
            yield ray
        finally:
            ray.shutdown()
