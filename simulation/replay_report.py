"""One clip's replay as a page, with plots."""

from pathlib import Path

import numpy as np

from covey.core.data.clip import Clip
from covey.core.pages import templates
from covey.core.pages.plotting import BLUE, GREY, ORANGE, new_axes, svg
from covey.simulation.backends.choice import MUJOCO, Backend
from covey.simulation.inquest import Inquest
from covey.simulation.replay.fitting import LOST_TRACK, Replay
from covey.simulation.robot import RobotKind

_SIGNALS = 3
_LINES = (ORANGE, "Nominal physics"), (BLUE, "Fitted")


def page(robot: RobotKind, clip: Clip, inquest: Inquest, backend: Backend = MUJOCO) -> str:
    replay, fit = Replay(robot, clip, backend), inquest.fit
    seconds = (replay.rows - clip.header.event_row) / robot.contract.control_hz
    label = f"Seconds from the {clip.header.kind}"
    predicted = replay.predict({}), replay.predict(fit.conditions | fit.map_errors)
    errors = np.nan_to_num(np.abs(predicted[0] - replay.logged).mean(axis=(0, 1)))

    signals = []
    for column in np.argsort(-errors / robot.state_noise)[:_SIGNALS]:
        axes = new_axes(8.4, 2.4)
        axes.plot(seconds.ravel(), replay.logged[..., column].ravel(), color="black", label="Log")
        for values, (colour, name) in zip(predicted, _LINES, strict=True):
            axes.plot(seconds.T, values[..., column].T, color=colour)[0].set_label(name)
        axes.set_xlabel(label)
        axes.set_ylabel(robot.state_names[column], parse_math=False)
        axes.legend(frameon=False, ncols=3, loc="lower left", bbox_to_anchor=(0, 1))
        signals.append(svg(axes))

    axes = new_axes(8.4, 2.6)
    drifts = inquest.drift_before, inquest.drift_after
    for drift, (colour, name) in zip(drifts, _LINES, strict=True):
        axes.semilogy(seconds.ravel(), drift.errors, color=colour, label=name)
    axes.axhline(LOST_TRACK, color=GREY, linestyle="--")
    axes.set(xlabel=label, ylabel="Error over the noise")
    axes.legend(frameon=False, ncols=2, loc="lower left", bbox_to_anchor=(0, 1))

    fields = {
        "header": clip.header,
        "inquest": inquest,
        "window_s": round(replay.rows.shape[1] / robot.contract.control_hz, 3),
        "signals": signals,
        "drift": svg(axes),
        "terrain": None if fit.terrain == "flat" else _terrain(clip),
    }
    return templates.render(Path(__file__).with_suffix(".html"), fields)


def _terrain(clip: Clip) -> str:
    assert clip.terrain is not None and clip.header.terrain_cell_m
    axes, reach_m = new_axes(5.2, 4.2), len(clip.terrain) * clip.header.terrain_cell_m / 2
    extent = -reach_m, reach_m, -reach_m, reach_m
    picture = axes.imshow(clip.terrain.T, origin="lower", extent=extent, cmap="cividis")
    axes.figure.colorbar(picture, label="Height above the robot (m)")
    axes.set(xlabel="Ahead (m)", ylabel="To the left (m)")
    return svg(axes)
