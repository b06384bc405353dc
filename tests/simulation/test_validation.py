import copy
import json
from dataclasses import replace

import numpy as np
import pytest

from covey.core.errors import InputError
from covey.core.runtime import PolicyRuntime
from covey.core.values import sha256
from covey.simulation.backends import parallel
from covey.simulation.backends.choice import MUJOCO
from covey.simulation.evidence import folder, runs, search, suites
from covey.simulation.evidence.dossier import Dossier
from covey.simulation.evidence.runs import SuiteRunner
from covey.simulation.evidence.settings import ValidationSettings
from covey.simulation.robot import BASE_FILE, Parameter
from covey.simulation.validation import QuickCheck, validate
from tests.simulation import policies
from tests.support import covey, toy_policy

# Half the usual episodes can rule out only larger losses.
SMALL = ValidationSettings(
    episodes=24,
    edge_episodes=4,
    home_margin=0.15,
    edge_margin=0.2,
    search_episodes=0,
    failures=0,
)
TINY = ValidationSettings(
    episodes=2, edge_episodes=1, search_episodes=6, certified_success=0.5, failures=1
)


@pytest.fixture(scope="module")
def base(quadruped):
    return (quadruped.policies / BASE_FILE).read_bytes()


@pytest.fixture(scope="module")
def skater(quadruped):
    """The quadruped, with ice as its one site and one parameter to search."""
    robot = copy.copy(quadruped)
    robot.sites, robot.parameters = quadruped.sites[:1], (Parameter("push_m_s", 0, 0, 3),)
    return robot


@pytest.fixture(scope="module")
def tiny(skater, base):
    return validate(skater, base, base, settings=TINY, seed=1, field=[{"friction": 0.0617}])


def test_the_teleoperator_passes(skater, base):
    verdict = validate(skater, policies.teleoperator(skater), base, settings=SMALL).validation
    assert verdict.failed == []
    assert verdict.passed


@pytest.mark.parametrize("spoil", [policies.noisy, policies.jerky])
def test_a_rough_policy_is_stopped_although_it_succeeds_more(skater, base, spoil):
    verdict = validate(skater, spoil(skater), base, settings=SMALL).validation
    assert "Smoothness" in verdict.failed
    assert not {"No worse at home", "Better over all sites"} & set(verdict.failed)


def test_a_policy_that_stands_still_earns_nothing_by_saving_energy(skater, base):
    verdict = QuickCheck(skater, base, [], 0, 12).validate(policies.scaled(skater, 0))
    assert verdict.success.flat_after == 0
    assert {"No worse at home", "Better over all sites", "Energy"} <= set(verdict.failed)


def test_a_policy_that_wins_on_ice_and_loses_on_flat_ground_is_stopped(skater, base):
    verdict = validate(skater, policies.timid(skater), base, settings=SMALL).validation
    flat, ice = verdict.comparisons
    assert ice.won - ice.lost > flat.lost > 0
    assert "No worse at home" in verdict.failed
    assert "Better over all sites" not in verdict.failed


def test_a_policy_that_gives_nan_still_gets_a_dossier(skater, base):
    broken = validate(skater, policies.scaled(skater, np.nan), base, settings=TINY)
    assert "No NaN" in broken.validation.failed
    assert broken.validation.certified is None
    assert broken.dossier.ranges[0].high is None
    assert "Failed" in folder.page(broken.dossier)


def test_a_policy_meets_the_same_episodes_as_itself_and_is_no_better(tiny, base):
    assert all(result.before == result.after for result in tiny.dossier.results)
    assert "Better over all sites" in tiny.validation.failed
    assert tiny.validation.candidate_sha256 == sha256(base)


def test_a_seed_reproduces_the_dossier_and_another_does_not(tiny, skater, base):
    def one_by_one(function, items):
        return map(function, items)

    field = [{"friction": 0.0617}]
    again = validate(skater, base, base, settings=TINY, seed=1, field=field, map_=one_by_one)
    assert again.dossier.to_json() == tiny.dossier.to_json()
    assert Dossier.model_validate_json(tiny.dossier.to_json()) == tiny.dossier

    heavier, brief = (
        copy.copy(skater),
        TINY.model_copy(update={"search_episodes": 0, "failures": 0}),
    )
    heavier.model = lambda conditions: skater.model({**conditions, "load_kg": 1})
    slow = brief.model_copy(update={"inference_ms": 1e-6})
    other = validate(heavier, base, base, settings=slow, seed=2)
    assert other.dossier.results[0].conditions != tiny.dossier.results[0].conditions
    assert other.validation.scenarios_sha256 != tiny.validation.scenarios_sha256
    assert other.validation.assets_sha256 != tiny.validation.assets_sha256
    assert "Inference time" in set(other.validation.failed) - set(tiny.validation.failed)


def test_what_was_fitted_to_clips_is_in_one_part_of_the_dossier_only(tiny):
    assert tiny.validation.used_clips
    assert b"0.0617" in tiny.dossier.to_json()
    assert b"0.0617" not in tiny.dossier.without_clips().to_json() + tiny.validation.to_json()


def test_the_certified_observations_hold_a_walk_and_not_a_fall(tiny, quadruped):
    low, high = tiny.validation.certified.low, tiny.validation.certified.high
    down = quadruped.contract.columns("gravity").stop - 1
    assert len(low) == len(high) == quadruped.contract.observation_size
    assert low[down] < -0.99 < high[down] < -0.6


def test_the_range_that_is_certified_ends_before_the_first_failure(tiny):
    (pushes,) = tiny.dossier.ranges
    assert 0 == pushes.low < pushes.high < min(push for push, ok in pushes.scan if not ok) < 3


def test_a_failure_shrinks_to_its_cause_and_its_file_repeats_it(skater, base, tmp_path):
    runner, found = (
        SuiteRunner(skater, MUJOCO),
        {"load_kg": 0.1, "push_m_s": 3.0, "sensor_noise": 0.01},
    )
    (failure,) = search.shrink(
        runner, base, base, [search.FailedScenario("mix", [found])], 0, parallel.here
    )
    (tmp_path / "least.toml").write_bytes(failure.file.to_toml())
    (suite,) = suites.drawn(suites.read(skater, [tmp_path]))
    ((name, push),) = suite.conditions[0].items()
    assert (name, push < 2) == ("push_m_s", True)
    (ran,) = runner.measure([(base, suite)], parallel.here)
    assert ran.runs.succeeded == (False,)
    assert ran.runs.steps[0] == round(failure.fell_at_s * 50)
    assert (
        search.shrink(runner, base, base, [search.FailedScenario("easy", [{}])], 0, parallel.here)
        == []
    )


def test_the_batches_of_a_long_suite_meet_different_episodes(skater, base, monkeypatch):
    monkeypatch.setattr(runs, "BATCH", 1)
    suite = suites.Suite("long", "home", [{}] * 2, (1, 2, 3))
    work = [(base, suite), (base, replace(suite, conditions=[{}]))]
    both, first = (
        measured.runs.power_w
        for measured in SuiteRunner(skater, MUJOCO).measure(work, parallel.here)
    )
    assert first[0] == both[0] != both[1]


def test_the_page_loads_nothing_moves_and_keeps_names_as_text(tiny, tmp_path):
    named = tiny.dossier.comparisons[0].model_copy(update={"name": "<b>wet</b>"})
    dossier = tiny.dossier.model_copy(update={"comparisons": (named,)})
    page = folder.write(tmp_path, tiny.validation, dossier).read_text()
    assert "&lt;b&gt;wet" in page
    assert not any(part in page for part in ("<b>wet", "<script", "http:", "https:", "src="))
    assert "<animate " in page
    assert all(len(set(shape.paths)) > 5 for shape in dossier.animations[0].after.shapes)


def test_what_cannot_be_validated_is_refused_before_any_episode(skater, base):
    with pytest.raises(InputError, match="the candidate: its contract is not that of quadruped"):
        validate(skater, toy_policy(), base)
    with pytest.raises(InputError, match=r"the current policy: .* not a valid ONNX"):
        validate(skater, base, b"")
    narrow = policies.edited(base, "action = MatMul(given, cut)", cut=np.ones((12, 3)))
    with pytest.raises(InputError, match="the candidate"):
        validate(skater, narrow, base)
    with pytest.raises(InputError, match="no scenario 'sand'; choose among flat, ice"):
        validate(skater, base, base, settings=ValidationSettings(interventions_per_100={"sand": 5}))


def test_the_teleoperators_file_acts_as_the_teleoperator(quadruped):
    seen = np.random.default_rng(0).normal(0, 0.3, (5, 50)).astype(np.float32)
    teacher = PolicyRuntime((quadruped.policies / "teacher.onnx").read_bytes())
    action = PolicyRuntime(policies.teleoperator(quadruped))(seen)
    assert action == pytest.approx(quadruped.prior(seen) + teacher(seen), abs=1e-5)


@pytest.mark.full_size
def test_the_teleoperator_passes_the_default_gates_on_ice_and_in_mud(quadruped, base):
    robot, settings = copy.copy(quadruped), ValidationSettings(search_episodes=0, failures=0)
    robot.sites = [site for site in quadruped.sites if site.name in ("ice", "mud")]
    evidence = validate(robot, policies.teleoperator(robot), base, settings=settings)
    assert (evidence.validation.failed, len(evidence.validation.gates)) == ([], 11)


@pytest.mark.full_size
def test_the_command_gives_the_same_bits_on_ray(quadruped, tmp_path):
    table = "[validation]\nepisodes = 2\nedge_episodes = 1\nsearch_episodes = 2\nfailures = 2"
    (tmp_path / "gates.toml").write_text(table)
    for out, *more in ["here"], ["ray", "--ray"]:
        options = "--robot=quadruped", "--settings=gates.toml", "--json", "--out", out, *more
        done = covey("validate", quadruped.policies / BASE_FILE, *options, cwd=tmp_path)
        assert (done.returncode, json.loads(done.stdout)["passed"]) == (1, False), done.stderr
    for name in "dossier.json", "dossier.html":
        assert (tmp_path / "ray" / name).read_bytes() == (tmp_path / "here" / name).read_bytes()
