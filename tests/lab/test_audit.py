import numpy as np
import pytest

from covey.client.training import local_update
from covey.lab import audit
from covey.privacy.dp.plan import Plan


@pytest.fixture(autouse=True)
def fewer_canaries(monkeypatch):
    monkeypatch.setattr(audit, "_OUTPUTS", 20)


@pytest.mark.parametrize("mode", ["distributed", "local", "central"])
def test_the_bound_is_below_the_claim_and_not_far(mode):
    assert 5 < audit.audit(0, mode=mode).lower_bound < 8


def test_the_bound_exceeds_the_claim_when_the_noise_ignores_drop_outs_and_colluders(monkeypatch):
    monkeypatch.setattr(Plan, "noise_sharers", property(lambda plan: plan.cohort))
    assert not audit.audit(0).passed


def test_the_bound_exceeds_the_claim_without_clipping(monkeypatch):
    monkeypatch.setattr(
        local_update, "clipped_sum", lambda rows, norm: (rows.sum(0) / norm, np.zeros(0))
    )
    assert not audit.audit(0).passed


def test_guessing_blindly_proves_nothing():
    present, guessed = np.random.default_rng(0).random((2, 5000)) < 0.5
    for guesses in guessed, np.ones(5000, bool), ~present:
        assert audit.lower_bound(present, guesses, 1e-5) == 0
