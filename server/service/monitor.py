"""/healthz and /metrics, in plain HTTP. They hold only counts."""

import json
import shutil
import socket
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from typing import Any

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import func, select
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from covey.compliance.requests import deadlines, subject_requests
from covey.core.errors import StorageError
from covey.core.system.address import split
from covey.server import overview, runs
from covey.server.erasures.watchdog import SweepWatchdog
from covey.server.fleet import Fleet
from covey.server.storage.tables.clips import clips as clips_table
from covey.server.storage.tables.releases import releases as releases_table

LEAST_FREE_BYTES = 16 * 2**20


class _Counts(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[GaugeMetricFamily]:
        fleet, today = self._fleet, self._fleet.clock.now().date()
        with suppress(StorageError):
            every = runs.listed(fleet)
            with fleet.reading() as connection:
                clips = connection.scalar(select(func.count()).select_from(clips_table)) or 0
                due = [request.due for request in subject_requests.unanswered(connection)]
            yield _by_state("robots", overview.counts(fleet))
            states = Counter(run.state for run in every)
            yield _by_state("runs", {state: states[state] for state in runs.RunState})
            rounds = sum(run.checkpoint.rounds for run in every if run.checkpoint)
            late = sum(day < today for day in due)
            yield GaugeMetricFamily("covey_rounds", "Rounds finished, over all runs", rounds)
            yield GaugeMetricFamily("covey_clips", "Clips held", clips)
            yield _by_state("erasures", {"pending": len(due) - late, "overdue": late})
            last = deadlines.last_sweep(fleet)
            swept = last.timestamp() if last else 0
            yield GaugeMetricFamily("covey_sweep_timestamp_seconds", "The last whole sweep", swept)


def start(fleet: Fleet, coordinator_answers: Callable[[], bool]) -> None:
    """Serve both pages from a thread. There is no access log, which would name callers."""
    REGISTRY.register(_Counts(fleet))
    watchdog = SweepWatchdog(fleet)
    threading.Thread(target=watchdog.run, daemon=True).start()

    def metrics(_: Request) -> Response:
        return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)

    def health(_: Request) -> Response:
        checks = _stores(fleet) | {"coordinator": coordinator_answers()}
        if fleet.settings.console.enabled:
            checks["console"] = _listens(fleet.settings.console.listen)
        checks["sweep"] = watchdog.is_healthy
        return JSONResponse(checks, 200 if all(checks.values()) else 503)

    app = Starlette(routes=[Route("/healthz", health), Route("/metrics", metrics)])
    config = uvicorn.Config(app, lifespan="off", ws="none", log_config=None, access_log=False)
    # Bound here, so that a port in use raises in the caller's thread.
    is_ipv6 = "[" in fleet.settings.monitor
    family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
    listener = socket.create_server(
        split(fleet.settings.monitor), family=family, dualstack_ipv6=is_ipv6
    )
    threading.Thread(target=uvicorn.Server(config).run, args=([listener],), daemon=True).start()


def ask(address: str) -> dict[str, bool] | None:
    """What /healthz says, if it answers."""
    with (
        suppress(OSError, HTTPException, ValueError),
        closing(HTTPConnection(*split(address), timeout=3)) as connection,
    ):
        connection.request("GET", "/healthz")
        return dict(json.load(connection.getresponse()))
    return None


def _listens(address: str) -> bool:
    with suppress(OSError), socket.create_connection(split(address), timeout=2):
        return True
    return False


def _stores(fleet: Fleet) -> dict[str, bool]:
    checks = {"database": False, "disk": shutil.disk_usage(fleet.path).free >= LEAST_FREE_BYTES}
    with suppress(StorageError), fleet.reading() as connection:
        release = connection.execute(select(releases_table.c.version)).first()
        checks["database"] = release is not None
    checks["store"] = False
    with suppress(StorageError, OSError):
        fleet.store.keys("policies")
        checks["store"] = True
    return checks


def _by_state(name: str, counts: Mapping[Any, int]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"covey_{name}", f"The fleet's {name}, by state", labels=["state"])
    for state, count in counts.items():
        family.add_metric([state], count)
    return family
