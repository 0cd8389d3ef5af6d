"""The plots' common style, and their conversion to SVG."""

import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter

TEXT, MUTED, GRID, ACCENT, GREY = "#22292f", "#66707a", "#e6e8ea", "#16697a", "#aab3bb"

_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "stepsift",
    "text.parse_math": False,
    "font.size": 9,
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "text.color": TEXT,
    "axes.labelcolor": MUTED,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": GRID,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "ytick.major.size": 0,
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Layout:
    """A figure's size and margins, in inches. An automatic layout would draw each figure twice."""

    width: float
    height: float
    left: float = 0.65
    right: float = 0.1
    bottom: float = 0.45
    top: float = 0.1


def render_svg(layout: Layout, draw: Callable[..., None], *arguments: Any) -> str:
    """Call `draw(axes, *arguments)` on a new figure, and return it as an `<svg>` element."""
    buffer = io.StringIO()
    with matplotlib.rc_context(matplotlib.rcParamsDefault | _STYLE), warnings.catch_warnings():
        # The browser draws the text, with fonts that matplotlib may lack.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(layout.width, layout.height))
        figure.subplots_adjust(
            layout.left / layout.width,
            layout.bottom / layout.height,
            1 - layout.right / layout.width,
            1 - layout.top / layout.height,
        )
        draw(figure.add_subplot(), *arguments)
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    document = buffer.getvalue()
    return document[document.index("<svg") :]


def set_log_x_axis(axes: Axes, label_format: str = "{x:,g}") -> None:
    """Make the x axis logarithmic, with plain numbers as labels."""
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,)))
    axes.xaxis.set_major_formatter(StrMethodFormatter(label_format))
    axes.xaxis.set_minor_locator(NullLocator())
