"""Rendering an explanation: why a trace was kept, dropped or rejected, and then its steps."""

from pathlib import Path

import numpy as np
from rich.color import Color
from rich.console import Console
from rich.style import Style
from rich.table import Table
from rich.text import Text

from stepsift.analysis.explanation import Explanation, build_explanation
from stepsift.analysis.traces import QUANTILE_BANDS, TraceView, Turn
from stepsift.reports.formatting import format_number
from stepsift.reports.page import render_page
from stepsift.reports.traces import (
    abbreviate_steps,
    abbreviate_text,
    describe_decisions,
    format_status,
    load_thumbnail,
)
from stepsift.utils.console import create_console, escape_control_characters

__all__ = ["Explanation", "build_explanation", "print_explanation", "render_explanation_html"]

_BAND_STYLES = ("red", "yellow", "default", "cyan", "green")
_MAX_IMAGE_COLUMNS = 64
_MAX_STEPS, _MAX_STEP_LENGTH, _MAX_TEXT_LENGTH = 15, 400, 1200


def render_explanation_html(explanation: Explanation) -> str:
    """Render a self-contained page with the whole traces, their images and their formulas."""
    return render_page("explanation.html.jinja", explanation=explanation)


def print_explanation(explanation: Explanation, full: bool = False) -> None:
    """Print each trace and rejected row. Long ones are abbreviated unless `full` is set."""
    console, max_text_length = create_console(), None if full else _MAX_TEXT_LENGTH
    for view in explanation.traces:
        _print_decisions(console, view, explanation.saved)
        _print_turns(console, view.turns, max_text_length)
        _print_steps(console, view, full)
        _print_scores(console, view)
    for rejected in explanation.rejected:
        console.print(Text("Rejected", "bold red"), _escape(rejected.origin, "dim"))
        console.print(_escape(f"{rejected.reason}: {rejected.detail}".removesuffix(": ")))
        _print_turns(console, rejected.turns, max_text_length)
        if rejected.response is not None:
            console.print(_escape(abbreviate_text(rejected.response, max_text_length)))
        console.print()


def _escape(text: str, style: str = "") -> Text:
    return Text(escape_control_characters(text), style)


def _print_decisions(console: Console, view: TraceView, saved: bool) -> None:
    decision = view.decision
    status = Text(format_status(decision, saved), "bold green" if decision.selected else "bold yellow")
    console.print(status, _escape(f"{view.id}: {decision.why}"))
    for name, sentence in describe_decisions(view).items():
        console.print(Text(f"  {name:<12}", "dim"), _escape(sentence))
    console.print(Text(f"  {'Source':<12}", "dim"), _escape(view.origin))


def _print_turns(console: Console, turns: list[Turn], max_length: int | None) -> None:
    for turn in turns:
        console.print()
        console.print(
            _escape(f"{turn.role}:", "bold"), _escape(abbreviate_text(turn.text.strip(), max_length))
        )
        for image in turn.images:
            if console.color_system in ("256", "truecolor"):
                console.print(_render_image(image, min(console.width, _MAX_IMAGE_COLUMNS)))
            console.print(_escape(f"Image: {image}", "dim"))
    console.print()


def _print_steps(console: Console, view: TraceView, full: bool) -> None:
    attributes = {view.step_score_name: "score", "logp": "logp", "a_ans": "a_ans", "a_hist": "a_hist"}
    columns = {
        title: attribute
        for title, attribute in attributes.items()
        if not all(np.isnan(getattr(step, attribute)) for step in view.steps)
    }
    table = Table(box=None, pad_edge=False, header_style="dim")
    for title in ("step", *columns):
        table.add_column(title, justify="right", no_wrap=True)
    table.add_column("text", overflow="fold")
    items = abbreviate_steps(view.steps, *((None, None) if full else (_MAX_STEPS, _MAX_STEP_LENGTH)))
    for step in items:
        if isinstance(step, str):
            table.add_row(*[""] * (1 + len(columns)), Text(step, "dim"))
        else:
            scores = (format_number(getattr(step, attribute), ".2f") for attribute in columns.values())
            table.add_row(
                step.label, *scores, _escape(step.text, "" if step.band is None else _BAND_STYLES[step.band])
            )
    console.print(table, soft_wrap=False)
    if console.color_system and view.step_score_name in columns:
        legend = (Text(name, style) for name, style in zip(QUANTILE_BANDS, _BAND_STYLES, strict=True))
        console.print(
            Text(f"{view.step_score_name} among the pool's steps:", "dim"), Text(" · ").join(legend)
        )
    if [step if isinstance(step, str) else step.text for step in items] != [step.text for step in view.steps]:
        console.print("The trace is abbreviated. --full prints all of it.", style="dim")
    console.print()


def _print_scores(console: Console, view: TraceView) -> None:
    if view.gold is not None:
        console.print(_escape(f"Gold answer: {view.gold}"))
    if view.scores:
        console.print("Scores:", ", ".join(f"{name} {value:.3f}" for name, value in view.scores.items()))
    if view.sift_terms:
        terms = (f"{name} {value:+.2f} ({median:+.2f})" for name, (value, median) in view.sift_terms.items())
        console.print("Terms of sift (the pool's median):", ", ".join(terms))
    console.print()


def _render_image(path: Path, size: int) -> Text:
    """Draw two pixels with each character: the upper half block's colour, and its background."""
    pixels = np.asarray(load_thumbnail(path, size))
    image = Text()
    for upper_row, lower_row in zip(pixels[::2], pixels[1::2], strict=False):
        for upper, lower in zip(upper_row, lower_row, strict=True):
            image.append("▀", Style(color=Color.from_rgb(*upper), bgcolor=Color.from_rgb(*lower)))
        image.append("\n")
    return image
