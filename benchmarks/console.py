"""Time the console's pages over HTTP, with 10,000 robots and subjects and a million ledger entries.

It follows the links from the first page, and takes one page of each kind. The peer is the same
console on a fleet of 100 robots and 10,000 entries.
"""

import html
import os
import re
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urljoin, urlsplit

import httpx

from benchmarks.deployment import free_ports
from benchmarks.ledger import filled
from covey.compliance.consent import decisions
from covey.core.model.onnx_file import from_onnx, to_onnx
from covey.core.protocol.consent import Purpose
from covey.core.protocol.health import HealthReport
from covey.core.protocol.identity import Identity
from covey.core.system.files import scratch_writes
from covey.server import erasures, membership, releases, rollout
from covey.server.access import credentials, users
from covey.server.access.roles import Role
from covey.server.console.context import SESSION
from covey.server.console.serving import serving
from covey.server.fleet import Fleet
from covey.server.founding import init
from covey.server.robots.roster import Placement
from covey.server.settings.console import Console
from covey.server.signing import catalogue
from covey.server.staging import reports
from covey.server.storage.tables.robots import check_ins

_LISTS = "/robots", "/subjects", "/requests", "/ledger/entries"
_TRIES, _DAYS = 5, 7


def compare(*, quick: bool) -> dict[str, Any]:
    sizes = ((5, 100), (10, 200)) if quick else ((100, 10_000), (10_000, 1_000_000))
    with tempfile.TemporaryDirectory() as folder:
        small, large = (_pages(_fleet(Path(folder, str(size[0])), *size)) for size in sizes)
    ours, peer = max(large.values()), max(small.values())
    return {
        "ours": ours,
        "peer": peer,
        "unit": "ms for the slowest page",
        "ratio": peer / ours,
        "pages_ms": dict(sorted(large.items(), key=lambda timing: -timing[1])),
    }


def _fleet(path: Path, robots: int, entries: int) -> Fleet:
    """Each robot has a subject who consents, a check-in, and a week of reports."""
    print(f"Enrolling {robots:,} robots", file=sys.stderr)
    fleet = init(path)
    now, hardware = fleet.clock.now(), fleet.settings.hardware[0]
    with scratch_writes():
        with fleet.transaction() as ledger:
            connection = ledger.connection
            policy = catalogue.manifest_of(connection, 1).policy_sha256
            for number in range(robots):
                name, owner = f"robot-{number}", f"owner-{number}"
                keys = Identity(robot=name, signing_key=os.urandom(32), wrapping_key=os.urandom(32))
                where = Placement(site=f"site-{number % 200}", hardware=hardware, subjects=(owner,))
                membership.enrol(fleet, ledger, keys, name, where)
                decisions.grant(ledger, owner, *Purpose)
                seen = {"robot": name, "time": now, "ready": number % 3 == 0}
                connection.execute(
                    check_ins.insert(), seen | {"ready_hours": {str(now.date()): 63}}
                )
                for back in range(_DAYS):
                    day = now.date() - timedelta(days=back)
                    counts = {"episodes": 30, "successes": 25, "falls": 0}
                    reports.store(
                        connection,
                        name,
                        HealthReport.model_validate({"day": day, "policy_sha256": policy} | counts),
                    )
        for number in range(1, robots, 50):
            erasures.request(fleet, f"owner-{number}")
        first = from_onnx(releases.policy(fleet, 1))
        second = to_onnx(replace(first, weights=first.weights / 2))
        releases.create(fleet, second, None, override="to have a release to roll out")
        return filled(fleet, entries)


def _pages(fleet: Fleet) -> dict[str, float]:
    """The median of five, in milliseconds."""
    console = Console(listen=f"127.0.0.1:{free_ports(1)[0]}")
    fleet.settings = fleet.settings.model_copy(update={"console": console})
    session = credentials.open_session(fleet, users.add(fleet, "all", list(Role)).name, "link")
    waiting = [
        "/account",
        *(f"{path}?{query}" for path in _LISTS for query in ("q=-77", "page=150")),
    ]
    found: dict[str, float] = {}
    with (
        serving(fleet),
        httpx.Client(
            base_url=console.origin, cookies={SESSION: session}, timeout=60, trust_env=False
        ) as client,
    ):

        def fetch(url: str, kind: str) -> str:
            times = []
            for _ in range(_TRIES):
                started = time.perf_counter()
                reply = client.get(url, follow_redirects=True).raise_for_status()
                times.append(time.perf_counter() - started)
            found[kind] = round(1000 * statistics.median(times), 1)
            return reply.text

        for url in waiting:
            parts = urlsplit(url)
            kind = " ".join([parts.path, *(f"{key}=" for key in parse_qs(parts.query))])
            if kind not in found:
                links = re.findall(r'<a [^>]*href="([/?][^"#]*)"', fetch(url, kind))
                waiting += [urljoin(url, html.unescape(link)) for link in links]
        rollout.start(fleet, 2)
        fetch("/rollout", "/rollout, during a canary")
    return found
