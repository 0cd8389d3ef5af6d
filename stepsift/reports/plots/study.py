"""Plots of a study's accuracies."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from stepsift.reports.plots.style import ACCENT, MUTED, Layout, render_svg, set_log_x_axis
from stepsift.settings.selection import split_arm

_CONTROL_COLOURS = {
    "base": "#d5d9dd",
    "full": "#3d4852",
    "random": "#98a3ad",
    "random_tokens": "#b8a58c",
    "random_candidate": "#9fb3a0",
}
_METHOD_COLOURS = ("#c8722c", "#7a5ea8", "#4f8f45", "#b5485d", "#3f7cc4", "#9a8a1f")
_FULL_WIDTH = Layout(9.6, 3.3, right=1.9)
_MAX_LABELLED_BARS = 24


def draw_study_plots(metrics: dict[str, Any]) -> dict[str, str]:
    """Draw accuracy by budget and by benchmark, or nothing before any training."""
    if metrics["headline"] is None:
        return {}
    return {
        "accuracy_by_budget": render_svg(_FULL_WIDTH, _draw_accuracy_by_budget, metrics),
        "benchmarks": render_svg(_FULL_WIDTH, _draw_benchmarks, metrics),
    }


def _get_arm_families(metrics: dict[str, Any]) -> dict[str, str]:
    """Return each arm's method or control, without its budget."""
    names = {arm: arm if arm == "base" else split_arm(arm)[0] for arm in metrics["arms"]}
    return {
        arm: metrics["selection"]["method"] if name == "selected" else name for arm, name in names.items()
    }


def _assign_colours(metrics: dict[str, Any]) -> dict[str, str]:
    families = _get_arm_families(metrics)
    colours = _CONTROL_COLOURS | {families[metrics["headline"]]: ACCENT}
    others = [family for family in dict.fromkeys(families.values()) if family not in colours]
    return colours | {
        family: _METHOD_COLOURS[index % len(_METHOD_COLOURS)] for index, family in enumerate(others)
    }


def _set_accuracy_axis(axes: Axes) -> None:
    axes.set(ylabel="accuracy", ylim=(0, max(axes.get_ylim()[1], 0.05)))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1))


def _draw_accuracy_by_budget(axes: Axes, metrics: dict[str, Any]) -> None:
    arms, colours = metrics["arms"], _assign_colours(metrics)
    lines = defaultdict(list)
    for name, family in _get_arm_families(metrics).items():
        if name != "base":
            lines[family].append((100 * arms[name]["traces"] / metrics["pool"]["valid"], name))
    for family, points in lines.items():
        percents, names = zip(*sorted(points), strict=True)
        accuracies = [arms[name]["accuracy"] for name in names]
        zorder = 4 if colours[family] == ACCENT else 3
        axes.plot(
            percents, accuracies, "o-", color=colours[family], markersize=7, label=family, zorder=zorder
        )
        for percent, name in points:
            by_seed = arms[name]["accuracy_by_seed"]
            axes.scatter([percent] * len(by_seed), by_seed, marker="_", color=colours[family], alpha=0.7)
    for name, line_style, colour, label in (
        ("full", "--", colours["full"], None),
        ("base", ":", MUTED, "base model"),
    ):
        if name in arms:
            axes.axhline(arms[name]["accuracy"], linestyle=line_style, linewidth=1, color=colour, label=label)
    axes.margins(y=0.12)
    min_percent = min(percent for points in lines.values() for percent, _ in points)
    axes.set(xlabel="fraction of the pool's traces trained on", xlim=(min(min_percent * 0.7, 8), 125))
    set_log_x_axis(axes, "{x:g}%")
    _set_accuracy_axis(axes)


def _draw_benchmarks(axes: Axes, metrics: dict[str, Any]) -> None:
    arms, colours = metrics["arms"], _assign_colours(metrics)
    benchmarks = list(arms[metrics["headline"]]["benchmarks"])
    width = min(0.8 / len(arms), 0.14)
    drawn_counts: Counter[str] = Counter()
    for index, (arm, family) in enumerate(_get_arm_families(metrics).items()):
        positions = np.arange(len(benchmarks)) + (index - (len(arms) - 1) / 2) * width
        accuracies = [arms[arm]["benchmarks"][name]["accuracy"] for name in benchmarks]
        opacity = 0.6 ** drawn_counts[family]
        bars = axes.bar(positions, accuracies, width * 0.9, color=colours[family], alpha=opacity, label=arm)
        drawn_counts[family] += 1
        if len(arms) * len(benchmarks) <= _MAX_LABELLED_BARS:
            axes.bar_label(bars, fmt="{:.0%}", padding=2, color=MUTED)
    axes.set_xticks(range(len(benchmarks)), benchmarks)
    axes.set_xlim(-0.5, len(benchmarks) - 0.5)
    axes.margins(y=0.1)
    _set_accuracy_axis(axes)
