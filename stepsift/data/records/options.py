"""Reading the options of a multiple-choice question."""

import re
from string import ascii_uppercase
from typing import Any, NamedTuple

from stepsift.data.layouts.layout import Layout
from stepsift.data.values import Record, get_value, is_blank, parse_cell
from stepsift.utils.storage import compute_digest

_LETTER_PREFIX = re.compile(r"\(?[A-Z][).:]")
_LABEL = re.compile(r"(?<![^\s,;|])[(\[]?([A-Za-z]|\d{1,2})(?: ?[)\]]|[.:](?!\d)|、)")
_LABEL_SEQUENCES = (ascii_uppercase, ascii_uppercase.lower(), [str(number) for number in range(1, 27)])


class Option(NamedTuple):
    label: str
    """The record's own label, such as `b` or `2`. The prompt always labels options A, B, C."""
    value: Any

    @property
    def text(self) -> str:
        return str(self.value)


class LabelledOptions(NamedTuple):
    """Options found in a text, and the offsets of the span that holds them."""

    options: list[Option]
    start: int
    end: int


def read_options(record: Record, layout: Layout) -> list[Option]:
    """Return the options of `record` in the order of the prompt, or an empty list."""
    if layout.option_columns:
        values = [get_value(record, column) for column in layout.option_columns]
        if layout.shuffle_options:
            values = [str(value).strip() for value in values if not is_blank(value)]
            seed = ascii(values)
            values = sorted(values, key=lambda value: compute_digest(seed, ascii(value)))
        while values and is_blank(values[-1]):
            values.pop()
        # pandas reads the option "None" as null.
        return _label_by_position(["None" if is_blank(value) else value for value in values])
    if layout.options is None:
        return []
    cell = parse_cell(get_value(record, layout.options))
    if isinstance(cell, str):
        return _parse_option_text(cell)
    labels: Any = None
    if isinstance(cell, dict) and "text" in cell:
        labels, cell = cell.get("label"), cell["text"]
    elif isinstance(cell, dict) and all(
        len(str(key).removeprefix("option").strip("_()")) <= 2 for key in cell
    ):
        labels, cell = list(cell), [value for value in cell.values() if value is not None]
    elif isinstance(cell, list) and all(isinstance(item, dict) for item in cell):
        labels = [item.get("label", item.get("key")) for item in cell]
        cell = [item.get("text", item.get("value")) for item in cell] if None not in labels else None
    if not isinstance(cell, list) or not all(isinstance(value, str | int | float) for value in cell):
        return []
    if all(_LETTER_PREFIX.match(str(value)) for value in cell):
        cell = [_LETTER_PREFIX.sub("", value, count=1).strip() for value in cell]
    if isinstance(labels, list) and len(labels) == len(cell) <= len(ascii_uppercase):
        return list(map(Option, map(str, labels), cell, strict=False))
    return _label_by_position(cell)


def append_options(question: str, record: Record, layout: Layout) -> str:
    """Return `question` followed by a line `A. text` for each option, unless it already lists them."""
    options = read_options(record, layout)
    lines = [f"{letter}. {option.text}" for letter, option in zip(ascii_uppercase, options, strict=False)]
    cell = parse_cell(get_value(record, layout.options))
    if not options and isinstance(cell, str) and len(cell.split()) > 1:
        lines = [cell.strip()]
    if all(line in question for line in lines):
        return question
    listed = None if isinstance(cell, list | dict) else find_labelled_options(question)
    if listed and options and all(option.text.strip() in question[listed.start :] for option in options):
        return question
    return "\n".join([question, *lines])


def find_labelled_options(text: str) -> LabelledOptions | None:
    """Find the last run of at least two options labelled A, B, C or a, b, c or 1, 2, 3, on lines or inline."""
    matches = [match for match in _LABEL.finditer(text) if not _closes_parenthesis(text, match)]
    runs = []
    for sequence in _LABEL_SEQUENCES if len(matches) > 1 else ():
        run: list[re.Match[str]] = []
        for match in matches:
            is_line_start = text[match.start() - 1 : match.start()] in ("", "\n")
            if match[1] == sequence[0] and (len(run) < 2 or is_line_start or match[0] == run[0][0]):
                runs.append(run := [match])
            elif (
                run
                and len(run) < len(sequence)
                and match[0] == run[0][0].replace(run[0][1], sequence[len(run)])
            ):
                run.append(match)
    if not (runs := [run for run in runs if len(run) > 1]):
        return None

    def find_line_end(run: list[re.Match[str]]) -> int:
        return end if (end := text.find("\n", run[-1].end() + 1)) >= 0 else len(text)

    # Of runs that end on one line, the outer one holds the options, and the others are parts of an option.
    run = max(runs, key=lambda run: (find_line_end(run), -run[0].start()))
    ends = [*(match.start() for match in run[1:]), find_line_end(run)]
    options = [
        Option(match[1], text[match.end() : end].strip().rstrip(",;| "))
        for match, end in zip(run, ends, strict=True)
    ]
    return LabelledOptions(options, run[0].start(), ends[-1])


def _closes_parenthesis(text: str, label: re.Match[str]) -> bool:
    """Detect a false label, such as the `b)` of `(x - b)`."""
    preceding = text[max(label.start() - 80, 0) : label.start()].rpartition("\n")[2]
    return label[0][0] != "(" and label[0][-1] == ")" and preceding.rfind("(") > preceding.rfind(")")


def _parse_option_text(text: str) -> list[Option]:
    text = text.strip()
    if (labelled := find_labelled_options(text)) and (labelled.start, labelled.end) == (0, len(text)):
        return labelled.options
    separator = next((separator for separator in ("\n", "|", ";", ",") if separator in text), None)
    values = [value.strip() for value in text.split(separator) if value.strip()] if separator else []
    return [] if labelled else _label_by_position(values)


def _label_by_position(values: list[Any]) -> list[Option]:
    return list(map(Option, ascii_uppercase, values, strict=False))
