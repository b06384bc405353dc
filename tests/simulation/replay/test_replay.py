import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
import typer
from typer.testing import CliRunner

from covey.cli.logs_and_clips import replay as commands
from covey.core.data.clip import Clip
from covey.core.episode import ACTION, OBSERVATION
from covey.core.errors import InputError
from covey.core.protocol.consent import Purpose
from covey.core.system.files import scratch_writes
from covey.core.values import sha256
from covey.server.clips import inventory
from covey.simulation import inquest, terrain
from covey.simulation.replay import fitting
from covey.simulation.replay.counterfactual import counterfactual
from covey.simulation.robot import BASE_FILE
from tests import support
from tests.simulation.clips import base_of, clips_in, operator_of

SEED = 501


def test_slippery_friction_is_recovered_within_005_from_noisy_logs(quadruped):
    sites = [{"friction": 0.045}, {"friction": 0.11}]
    for site, clip in zip(sites, clips_in(quadruped, sites, SEED), strict=True):
        fit = fitting.fit(quadruped, clip)
        assert fit.conditions["friction"] == pytest.approx(site["friction"], abs=0.05)
        assert fit.matches
        assert fit.error_after < fit.error_before


def test_load_strength_damping_delay_and_slope_are_told_apart(quadruped):
    site = {"load_kg": 5, "motor_strength": 0.85, "damping": 1, "delay_s": 0.012, "slope_deg": 10}
    close = {
        "load_kg": 1,
        "motor_strength": 0.06,
        "damping": 0.15,
        "delay_s": 0.003,
        "slope_deg": 3,
    }
    (clip,) = clips_in(quadruped, [site], SEED)
    fit = fitting.fit(quadruped, clip)
    assert fit.explains
    for name, value in site.items():
        assert fit.conditions[name] == pytest.approx(value, abs=close[name]), name


def test_what_a_clip_cannot_determine_is_named_and_left_nominal(quadruped):
    def still(seen):
        return np.zeros((len(seen), 12))

    (clip,) = clips_in(quadruped, [{"friction": 1.1}], SEED, policy=still, seconds=1)
    fit = fitting.fit(quadruped, clip)
    assert {"friction", "delay_s"} <= set(fit.undetermined)
    assert "load_kg" not in fit.undetermined
    assert (fit.conditions["friction"], fit.conditions["delay_s"]) == (0.8, 0)
    assert (fit.matches, fit.explains, fit.terrain) == (True, False, "flat")


def test_rough_ground_matches_with_its_height_map_and_not_without(quadruped):
    (clip,) = clips_in(quadruped, [{"roughness_m": 0.08}], SEED, seconds=1, mapped=True)
    clip.terrain[:10] = np.nan
    fit = fitting.fit(quadruped, Clip.checked(clip.to_bytes(), quadruped.contract))
    assert (fit.matches, fit.terrain) == (True, "height map")
    assert fit.conditions["roughness_m"] == pytest.approx(0.08, abs=0.02)
    flat = fitting.fit(quadruped, replace(clip, terrain=None))
    assert (flat.matches, flat.terrain) == (False, "flat")


def test_a_push_is_flagged_though_it_spoils_only_one_window(quadruped):
    (clip,) = clips_in(quadruped, [{"push_m_s": 1.4}], SEED)
    fit = fitting.fit(quadruped, clip)
    assert not fit.matches
    assert counterfactual(quadruped, clip, fit, base_of(quadruped)) is None


@pytest.fixture(scope="module")
def fall(quadruped):
    sites = [{"friction": 0.05}] * 4
    found = clips_in(quadruped, sites, SEED, policy=base_of(quadruped), seconds=1.2)
    return next(fitted_value for fitted_value in found if fitted_value.header.kind == "fall")


def test_the_policy_that_fell_falls_again_and_a_better_one_does_not(quadruped, fall):
    fit = fitting.fit(quadruped, fall)
    same, better = (
        counterfactual(quadruped, fall, fit, of(quadruped)) for of in (base_of, operator_of)
    )
    assert (same.logged_fall, same.would_fall, better.would_fall) == (True, True, False)
    blind = replace(fall, channels={k: v for k, v in fall.channels.items() if k != OBSERVATION})
    assert counterfactual(quadruped, blind, fit, base_of(quadruped)) is None


@pytest.mark.parametrize(
    "spoil",
    [
        lambda name, values: values[:5],
        lambda name, values: values[:, :-1] if name == ACTION else values,
        lambda name, values: values[:, :-1] if name == "orientation" else values,
    ],
)
def test_a_clip_that_cannot_be_replayed_never_matches(quadruped, fall, spoil):
    spoilt = replace(fall, channels={k: spoil(k, v) for k, v in fall.channels.items()})
    assert not fitting.fit(quadruped, spoilt).matches
    with pytest.raises(InputError, match="cannot be replayed"):
        inquest.hold(quadruped, spoilt)


def test_a_clip_of_absurd_values_is_flagged(quadruped, fall):
    absurd = replace(fall, channels={k: 1e30 * v[:10] for k, v in fall.channels.items()})
    assert not fitting.fit(quadruped, absurd).matches


@pytest.mark.parametrize("heights", [np.full((8, 8), np.nan), np.zeros((8, 9)), np.zeros((1, 1))])
def test_an_unusable_height_map_is_left_out(quadruped, fall, heights):
    header = fall.header.model_copy(update={"terrain_cell_m": 0.05})
    states = quadruped.physics_state(fall.channels)
    clip = replace(fall, header=header, terrain=heights)
    assert terrain.ground_of(clip, quadruped.model({}), states, 50) is None


def run(*arguments):
    (app := typer.Typer()).command()(commands.replay)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_the_command_reports_on_a_file(quadruped, fall, tmp_path):
    states = quadruped.physics_state(fall.channels)
    mapped = terrain.with_height_map(fall, quadruped.model({}), states[0], cell_m=0.5, side=10)
    (path := tmp_path / "fall.clip").write_bytes(mapped.to_bytes())
    policy, out = tmp_path / "export.onnx", tmp_path / "report.html"
    export = onnx.load(quadruped.policies / BASE_FILE)
    del export.metadata_props[:]  # as another tool would write it
    onnx.save(export, policy)
    found = json.loads(run(path, "--policy", policy, "--out", out, "--json"))
    assert found["parameters"]["friction"] == pytest.approx(0.05, abs=0.05)
    assert found["error"]["after"] < found["error"]["before"]
    assert found["strays_after_s"]["before"] < (found["strays_after_s"]["after"] or 9)
    assert found["counterfactual"]["runs"] == 8
    assert out.read_text().count("<svg") == 5
    with pytest.raises(InputError, match="already exists"):
        run(path, "--out", out)
    with pytest.raises(InputError, match=r"report\.html: not a Covey clip"):
        run(out)


def test_replaying_a_fleets_clip_needs_consent_and_enters_the_ledger(
    quadruped, fall, tmp_path, monkeypatch
):
    monkeypatch.setattr(support, "toy_policy", (quadruped.policies / BASE_FILE).read_bytes)
    with scratch_writes():
        world = support.World(tmp_path / "fleet", simulated_as="quadruped")
        (robot,) = world.add_robots(1)
    brief = replace(
        fall,
        header=fall.header.model_copy(update={"event_row": 9}),
        channels={name: values[:10] for name, values in fall.channels.items()},
    )
    staged = inventory.staged(world.fleet, robot.name, data := brief.to_bytes())
    with staged as new, world.fleet.transaction() as ledger:
        inventory.store(world.fleet, ledger, robot.name, new, brief.header)
    arguments = sha256(data)[:12], "--fleet", tmp_path / "fleet", "--by", "reviewer"
    assert "taken to be flat" in run(*arguments)
    world.withdraw(robot, Purpose.CLIPS)
    with pytest.raises(InputError, match="may be used"):
        run(*arguments)
    with world.fleet.transaction() as ledger:
        entries = ledger.about(support.owner(robot))
        views = [facts for _, kind, facts in entries if kind == "clip.viewed"]
    assert [(view["by"], view["clip"]) for view in views] == [("reviewer", sha256(data))]
