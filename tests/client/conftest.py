import pytest


@pytest.fixture(scope="session")
def stores():
    """A robot cannot tell which database its server uses."""
    return dict
