"""One look for all plots, drawn without a display."""

import io
import threading

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

GREY, BLUE, ORANGE, RED = "#9aa3ad", "#1667a8", "#d9822b", "#b8332c"
_settings_lock = threading.Lock()  # all threads share matplotlib's settings


def new_axes(width: float, height: float) -> Axes:
    """Sizes are in inches."""
    axes = Figure((width, height), layout="constrained").add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def svg(axes: Axes) -> str:
    """An <svg> element, with its text left as text."""
    sink, figure = io.StringIO(), axes.get_figure(root=True)
    assert figure is not None
    with _settings_lock, rc_context({"svg.fonttype": "none", "svg.hashsalt": "covey"}):
        figure.savefig(
            sink, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    text = sink.getvalue()
    return text[text.index("<svg") :]
