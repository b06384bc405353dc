import pytest


@pytest.fixture(autouse=True)
def brief_baseline(request, monkeypatch):
    """Only the tests on real data judge the centralised baseline, which takes seconds to train."""
    if not request.node.get_closest_marker("real_data"):
        monkeypatch.setattr("covey.lab.simulate.centralised.STEPS", 200)
