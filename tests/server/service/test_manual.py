"""The commands of docs/fleet.md, in a network namespace that has only loopback."""

import json
import re
import socket
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.commands import covey_here
from tests.live import in_namespace, raise_loopback, run_page


def unroutable():
    """How often the kernel was asked for a way to an address that this namespace lacks."""
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    six = Path("/proc/net/snmp6")
    more = re.findall(r"Ip6OutNoRoutes\s+(\d+)", six.read_text()) if six.exists() else []
    return int(values[names.index("OutNoRoutes")]) + sum(map(int, more))


def datagrams():
    names, values = (
        line.split()
        for line in Path("/proc/net/snmp").read_text().splitlines()
        if line.startswith("Udp:")
    )
    return int(values[names.index("OutDatagrams")])


@pytest.mark.services
def test_the_manual_leads_to_a_round_and_no_process_reaches_for_anything_else(request, tmp_path):
    if not in_namespace(request):
        return
    before = unroutable()
    with suppress(OSError), socket.socket() as probe:
        probe.connect(("127.0.0.1", 8470))  # loopback is still down, so this shows that it counts
    assert unroutable() > before
    raise_loopback()
    before = unroutable(), datagrams()  # a name lookup is a datagram

    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        proxies = dict.fromkeys(("http_proxy", "https_proxy", "grpc_proxy", "all_proxy"), url)
        printed = run_page("fleet.md", tmp_path, **proxies)
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    assert (unroutable(), datagrams()) == before
    assert [
        connection
        for connection in psutil.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ] == []

    run = json.loads(covey_here("train", "show", 1, "--fleet", tmp_path / "fleet", "--json").stdout)
    assert (run["rounds_done"], run["robots"], run["privacy"]["releases"]) == (
        3,
        3,
        len(run["sums"]),
    )
    assert 0 < run["privacy"]["epsilon"] <= 8  # its evaluation ends early if the noise drowns it
    assert run["validation"]["gates"]
    assert printed.count("Contribution  train") >= 2
