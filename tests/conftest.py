import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from covey.core.files import scratch_writes
from covey.simulation.robot import load_robot
from tests.support import World

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"a skipped test fails in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def data():
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("COVEY_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip(f"{folder} is missing; set COVEY_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def quadruped():
    return load_robot("quadruped")


@pytest.fixture
def world(tmp_path):
    with scratch_writes():
        yield World(tmp_path / "fleet")
