"""One look for the lab's plots, drawn without a display."""

import io

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

GREY, BLUE, ORANGE, RED = "#9aa3ad", "#1667a8", "#d9822b", "#b8332c"


def new_axes(width: float, height: float) -> Axes:
    """Sizes are in inches."""
    axes = Figure((width, height), layout="constrained").add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def svg(axes: Axes) -> str:
    """An <svg> element, with its text left as text."""
    sink, figure = io.StringIO(), axes.get_figure(root=True)
    assert figure is not None
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "covey"}):
        figure.savefig(
            sink, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    text = sink.getvalue()
    return text[text.index("<svg") :]
