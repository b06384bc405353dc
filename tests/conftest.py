import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from covey.core.system import plugins
from covey.core.system.files import scratch_writes
from covey.simulation.loading import load_robot
from tests import services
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


_LONGEST = (
    *("test_imitation", "test_rounds", "test_demo", "test_robot", "test_backends"),
    *("test_your_robot", "test_examples", "test_manual", "test_video_real", "test_fleet_policy"),
    *("test_machine", "test_training", "test_gateway", "test_datasets", "test_replay"),
    "test_act",
)


def pytest_collection_modifyitems(items):
    """Workers take whole files in this order, so none begins a long one as the others end."""
    ranks = {name: rank for rank, name in enumerate(_LONGEST)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


def pytest_generate_tests(metafunc):
    if "stores" in metafunc.fixturenames:
        kinds = ["embedded"]
        if metafunc.definition.get_closest_marker("both_stores"):
            kinds.append(pytest.param("external", marks=pytest.mark.services))
        metafunc.parametrize("stores", kinds, indirect=True)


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


@pytest.fixture(scope="session")
def real_services(tmp_path_factory):
    with services.started(tmp_path_factory.mktemp("services")) as settings:
        yield settings


@pytest.fixture(scope="session")
def stores(request):
    """Gives a new fleet's settings: none for SQLite and a folder, or PostgreSQL and S3."""
    return dict if request.param == "embedded" else request.getfixturevalue("real_services")


@pytest.fixture
def world(tmp_path, stores):
    with scratch_writes():
        yield (made := World(tmp_path / "fleet", **stores()))
    made.fleet.database.close()


@pytest.fixture
def add_plugin(monkeypatch):
    """Make a class or function seem installed under an entry point."""

    def add(group, name, plugin):
        load, installed = plugins.load, plugins.installed
        monkeypatch.setattr(
            plugins, "load", lambda *key: plugin if key == (group, name) else load(*key)
        )
        monkeypatch.setattr(
            plugins, "installed", lambda kind: installed(kind) + ([name] if kind == group else [])
        )

    return add


@pytest.fixture
def install(add_plugin):
    """Install a factory, and give its spec and first weights."""

    def install(name, factory, **options):
        from covey.core.model.factory import from_factory

        add_plugin("policies", name, factory)
        return from_factory(plugins.Choice(name=name), **options)

    return install


@pytest.fixture
def embedded(tmp_path):
    """For tests that look into SQLite's file."""
    with scratch_writes():
        yield World(tmp_path / "fleet")
