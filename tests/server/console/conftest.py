import os
import shutil
from pathlib import Path

import pytest

from covey.core.system.files import scratch_writes
from covey.server.console.serving import serving
from covey.server.settings.console import Console
from tests.live import free_ports
from tests.server.console.support import Site, Tab
from tests.support import World

_QUIET = "quic", "background-networking", "component-update", "sync", "gpu"


@pytest.fixture
def site(world):
    """The console of a toy fleet, in this process."""
    return Site(world.fleet)


@pytest.fixture
def served(tmp_path):
    """A toy fleet whose console listens on loopback."""
    with scratch_writes():
        world = World(tmp_path / "fleet", console=Console(listen=f"127.0.0.1:{free_ports(1)[0]}"))
        with serving(world.fleet):
            yield world


@pytest.fixture(scope="module")
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        path = shutil.which("chromium") or shutil.which("chromium-browser")
        arguments = [f"--disable-{feature}" for feature in _QUIET]
        arguments.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
        yield playwright.chromium.launch(executable_path=path, args=arguments)


@pytest.fixture
def browse(chromium, tmp_path):
    """Gives a tab, signed in by a link. Set COVEY_SCREENSHOTS to a folder to keep its pictures."""
    tabs, folder = [], Path(os.environ.get("COVEY_SCREENSHOTS", tmp_path))

    def browse(fleet, *roles):
        tabs.append(tab := Tab(chromium, fleet, folder))
        return tab.signed_in(*roles) if roles else tab

    yield browse
    for tab in tabs:
        tab.page.context.close()
    assert [fault for tab in tabs for fault in tab.faults] == []
