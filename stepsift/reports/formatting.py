"""Formatting of numbers, text tables and Markdown."""

import re
from collections.abc import Sequence
from typing import Any

from stepsift.utils.console import escape_control_characters

MISSING = "–"

_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


def format_percent(fraction: float | None, decimals: int = 1) -> str:
    return MISSING if fraction is None else f"{fraction:.{decimals}%}"


def format_number(value: float | None, specification: str = ".3f") -> str:
    """Format `value`, or return a dash for None or NaN."""
    return MISSING if value is None or value != value else format(value, specification)


def format_interval(comparison: dict[str, Any]) -> str:
    """Format a difference in accuracy, and its interval if it has one, in percentage points."""
    difference = f"{100 * comparison['difference']:+.1f}"
    if comparison["low"] is None:
        return difference
    return f"{difference} ({100 * comparison['low']:+.1f} to {100 * comparison['high']:+.1f})"


def escape_markdown(text: object) -> str:
    """Escape `text` so that Markdown shows it literally, on one line and without control characters."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", escape_control_characters(" ".join(str(text).split())))


def format_markdown_table(rows: Sequence[Sequence[object]]) -> str:
    """Format `rows`, of which the first is the header, with every cell escaped."""
    header, *body = ([escape_markdown(cell) for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))


def align_columns(rows: list[list[str]], omitted: Sequence[str] = ()) -> list[str]:
    """Return a table's lines, without the `omitted` columns. Rich's tables would truncate numbers to fit."""
    labels, *values = (column for column in zip(*rows, strict=True) if column[0] not in omitted)
    columns = [[label.ljust(max(map(len, labels))) for label in labels]]
    columns += [[cell.rjust(max(map(len, column))) for cell in column] for column in values]
    return ["  ".join(row) for row in zip(*columns, strict=True)]
