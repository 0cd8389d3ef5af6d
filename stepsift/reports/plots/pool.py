"""Plots of the pool and the subset: the topic map, histograms, and ASLEC's three diagnostic views."""

from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from stepsift.reports.plots.style import ACCENT, GREY, Layout, render_svg, set_log_x_axis

_THIRD_WIDTH, _HALF_WIDTH = Layout(3.3, 2.6), Layout(4.8, 2.4)
_MAP = Layout(4.4, 3.9, left=0.05, right=0.05, bottom=0.05, top=0.05)


def draw_pool_plots(metrics: dict[str, Any], question_map: pd.DataFrame | None) -> dict[str, str]:
    """Draw each plot that has data, by name. `question_map` is from `project_questions`."""
    histograms, diagnosis = metrics["histograms"], metrics["diagnosis"]
    plots = {
        "length_histogram": render_svg(_HALF_WIDTH, _draw_length_histogram, histograms["n_tokens"]),
        "step_length": render_svg(_THIRD_WIDTH, _draw_step_length, diagnosis["step_length"]),
    }
    if histograms["value"]:
        label = f"value by {metrics['selection']['method']}"
        plots["score_histogram"] = render_svg(_HALF_WIDTH, _draw_histogram, histograms["value"], label)
    if question_map is not None:
        plots["topic_map"] = render_svg(_MAP, _draw_topic_map, question_map)
    for name, draw in (
        ("logp_by_step_length", _draw_logp_by_step_length),
        ("logp_by_position", _draw_logp_by_position),
    ):
        if diagnosis[name]:
            plots[name] = render_svg(_THIRD_WIDTH, draw, diagnosis[name])
    return plots


def get_topic_colour(cluster: int) -> str:
    """Return a topic's colour on the map, in hexadecimal. Colours repeat after 20 topics."""
    # tab20 alternates dark and light shades. The dark ones come first here.
    return matplotlib.colors.to_hex(matplotlib.colormaps["tab20"](2 * cluster % 20 + cluster // 10 % 2))


def _draw_topic_map(axes: Axes, questions: pd.DataFrame) -> None:
    for (selected, cluster), points in questions.groupby(["selected", "cluster"]):
        axes.plot(
            points["x"],
            points["y"],
            "o",
            markeredgewidth=0,
            color=get_topic_colour(int(cluster)),
            markersize=4 if selected else 2.6,
            alpha=0.95 if selected else 0.3,
        )
    axes.set_axis_off()


def _draw_fractions(axes: Axes, edges: list[float], counts: dict[str, list[int]], label: str) -> None:
    for (name, bin_counts), colour in zip(counts.items(), (GREY, ACCENT), strict=True):
        if total := sum(bin_counts):
            axes.stairs(np.array(bin_counts) / total, edges, fill=True, color=colour, alpha=0.6, label=name)
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set(xlabel=label, ylabel="fraction of traces")
    axes.margins(y=0.22)
    axes.legend(loc="upper center", ncols=2, borderaxespad=0)


def _draw_histogram(axes: Axes, histogram: dict[str, Any], label: str) -> None:
    _draw_fractions(axes, histogram["edges"], {side: histogram[side] for side in ("pool", "subset")}, label)


def _draw_length_histogram(axes: Axes, histogram: dict[str, Any]) -> None:
    _draw_histogram(axes, histogram, "response tokens")
    set_log_x_axis(axes)


def _draw_step_length(axes: Axes, histogram: dict[str, Any]) -> None:
    counts = {side: histogram[side] for side in ("unselected", "selected")}
    _draw_fractions(axes, histogram["edges"], counts, "tokens per step")
    set_log_x_axis(axes)


def _draw_logp_by_step_length(axes: Axes, bins: list[dict[str, Any]]) -> None:
    lengths, logp, step_counts = (
        np.array([row[key] for row in bins]) for key in ("step_length", "logp", "steps")
    )
    axes.plot(lengths, logp, color=ACCENT, linewidth=1)
    axes.scatter(lengths, logp, s=8 + 70 * step_counts / step_counts.max(), color=ACCENT)
    set_log_x_axis(axes)
    axes.set(xlabel="tokens in the step", ylabel="mean log-probability")


def _draw_logp_by_position(axes: Axes, bins: list[dict[str, Any]]) -> None:
    colours = [ACCENT] + [GREY] * (len(bins) - 1)
    axes.bar([row["position"] for row in bins], [row["logp"] for row in bins], color=colours)
    axes.set(xlabel="token's position in its step", ylabel="mean log-probability")
