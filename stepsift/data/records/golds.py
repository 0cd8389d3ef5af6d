"""Reading a record's gold, and detecting the format of a gold column."""

import logging
import re
from collections import Counter
from collections.abc import Iterable
from string import ascii_uppercase
from typing import Any, NamedTuple

from stepsift.data.layouts.columns import format_column, is_prose
from stepsift.data.layouts.layout import GoldFormat, Layout
from stepsift.data.records.options import Option, read_options
from stepsift.data.values import Record, get_value, is_blank, parse_cell
from stepsift.errors import Rejection
from stepsift.grading.golds import join_golds
from stepsift.grading.statements import extract_stated_answer
from stepsift.settings.pool import PoolSettings

logger = logging.getLogger(__name__)

_MAX_GOLD_LENGTH = 200
_PLACEHOLDER = re.compile(
    r"(?i:proof|not ?_?found|n/a|#n/a|none|null|nan|<na>|tbd|no[ _]answer|not available)\.?|NA|-+|—|\?+"
)
_INTEGER = re.compile(r"-?[0-9]{1,9}")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_PYTHON_LITERAL = re.compile(r"""['"].*['"]|\[.*\]|\{.*\}|True|False""", re.DOTALL)
_COMMA_DECIMAL = re.compile(r"[-−]?(?:\d+|\d{1,3}(?:[. \u00a0\u202f]\d{3})+),\d+ ?[%€]?")
_DOT_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(?:\.\d{3})+")
_COMMA_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")
_FIRST_INDEX = {"index0": 0, "index1": 1}


class Gold(NamedTuple):
    answer: str | None
    solution: str | None = None
    """The worked solution from which `answer` was extracted, if any."""


def read_gold(record: Record, layout: Layout) -> Gold:
    """Return the gold of `record`, decoded as `layout.gold_format` directs."""
    for column in layout.gold:
        if not (items := _read_items(get_value(record, column), layout.gold_format.serialized_lists)):
            continue
        options = read_options(record, layout)
        if answers := [answer for item in items if (answer := _decode_item(item, options, layout))]:
            if len(answers) > 1:
                return Gold(join_golds(answers))
            answer = answers[0]
            if isinstance(get_value(record, column), list) or not is_prose(answer):
                return Gold(answer)
            if stated_answer := extract_stated_answer(answer):
                return Gold(stated_answer, answer)
            if len(answer) > _MAX_GOLD_LENGTH or "\n" in answer:
                continue
        return Gold(next(iter(answers), None))
    return Gold(None)


def format_answer(value: Any) -> str:
    """Return a scalar as text. pandas stores an integer column with nulls as floats, so 27.0 gives `27`."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value).strip()


def is_placeholder(text: str) -> bool:
    """Return whether `text` stands for a missing gold, as `N/A` and `proof` do."""
    return _PLACEHOLDER.fullmatch(text) is not None


def needs_whole_column(records: Iterable[Record], layout: Layout, delimiter: str | None) -> bool:
    """Return whether records beyond the sample `records` can change the result of `detect_gold_format`."""
    return delimiter == ";" or any(
        read_options(record, layout)
        and any(_parse_index(item) is not None for item in _read_raw_items(record, layout))
        for record in records
    )


def detect_gold_format(
    records: Iterable[Record], layout: Layout, settings: PoolSettings, delimiter: str | None
) -> GoldFormat:
    """Decide how to decode the first gold column of `layout`. `delimiter` is that of a CSV or TSV file.

    Raises:
        Rejection: The column fits two formats that give different golds, and `settings` chooses neither.
    """
    counts: Counter[str] = Counter()
    for record in records:
        if is_blank(value := get_value(record, layout.gold[0])):
            continue
        items, options = _read_raw_items(record, layout), read_options(record, layout)
        counts["values"] += 1
        if isinstance(value, str):
            counts["serialized_lists"] += items != [value] and (bool(options) or str in map(type, items))
            counts["python_literals"] += _PYTHON_LITERAL.fullmatch(value) is not None
            counts.update(_classify_separators(value.strip()))
        for item in items if options else ():
            counts.update(_classify_option_reference(item, options))
    serialized_lists = delimiter is not None and 0 < counts["values"] == counts["serialized_lists"]
    name = format_column(layout.gold[0])
    return GoldFormat(
        option_reference=_choose_option_reference(counts, settings, name),
        decimal_comma=_choose_decimal_comma(counts, settings, name, delimiter),
        serialized_lists=serialized_lists,
        python_literals=not serialized_lists and 5 * counts["python_literals"] > counts["values"],
    )


def _read_raw_items(record: Record, layout: Layout) -> list[Any]:
    return _read_items(get_value(record, layout.gold[0]), parse_strings=True)


def _read_items(value: Any, parse_strings: bool) -> list[Any]:
    if parse_strings and isinstance(parsed := parse_cell(value), list):
        value = parsed
    if isinstance(value, dict):  # TriviaQA, SQuAD and verl's search tasks
        fields = (value.get(key) for key in ("value", "aliases", "text", "target"))
        value = [item for field in fields for item in (field if isinstance(field, list) else [field])]
    return [item for item in (value if isinstance(value, list) else [value]) if not is_blank(item)]


def _parse_index(item: Any) -> int | None:
    text = format_answer(item).removesuffix(".0")
    return int(text) if _INTEGER.fullmatch(text) else None


def _decode_item(item: Any, options: list[Option], layout: Layout) -> str | None:
    """Return one gold value as text, an option as its letter, and a placeholder as None."""
    text, gold_format = format_answer(item), layout.gold_format
    if options:
        labels, texts = [option.label for option in options], [option.text.strip() for option in options]
        if layout.shuffle_options and text in texts:
            # A teacher saw the options in an order of its own, so only the text identifies the right one.
            return text if layout.responses else ascii_uppercase[texts.index(text)]
        if text in labels and (not text.isdecimal() or gold_format.option_reference == "text"):
            return ascii_uppercase[labels.index(text)]
        if gold_format.option_reference != "text" and (index := _parse_index(item)) is not None:
            index -= _FIRST_INDEX[gold_format.option_reference]
            return ascii_uppercase[index] if 0 <= index < len(options) else None
        if text in texts:
            return text
    if is_placeholder(text):
        return text if gold_format.python_literals and text == "None" else None
    if gold_format.decimal_comma and (_COMMA_DECIMAL.fullmatch(text) or _DOT_THOUSANDS.fullmatch(text)):
        return re.sub(r"[. \u00a0\u202f]", "", text).replace(",", ".")
    return text


def _classify_option_reference(item: Any, options: list[Option]) -> list[str]:
    """Return the readings that one gold value fits, and the evidence that breaks a tie between them."""
    text, index = format_answer(item), _parse_index(item)
    labels, texts = [option.label for option in options], [option.text.strip() for option in options]
    if index is None:
        return ["text"] if text in texts and text not in labels else []
    if index < 0 and text not in texts:  # A test split hides its labels as -1.
        return ["index0"]
    if text in labels:
        return ["integer", "label"]
    facts = ["integer"]
    for reading, first_index in _FIRST_INDEX.items():
        if 0 <= index - first_index < len(options):
            facts += [reading] if texts[index - first_index] == text else [reading, f"{reading} differs"]
    if text in texts:
        facts.append("text")
    if not isinstance(item, str) and all(isinstance(option.value, str) for option in options):
        facts.append("typed")
    return facts


def _choose_option_reference(counts: Counter[str], settings: PoolSettings, name: str) -> Any:
    best_count = max(counts[reading] for reading in ("text", *_FIRST_INDEX))
    if counts["label"] >= best_count or 2 * best_count < counts["integer"]:
        return "text"
    readings = [reading for reading in ("text", *_FIRST_INDEX) if counts[reading] == best_count]
    if settings.option_reference in readings:
        return settings.option_reference
    if settings.option_reference and counts["integer"]:
        logger.warning(
            f"The gold column {name} does not fit pool.option_reference={settings.option_reference}."
        )
    if "text" not in readings or not any(counts[f"{reading} differs"] for reading in readings):
        return readings[0]
    if "index0" in readings and counts["typed"] == counts["integer"]:
        return "index0"
    raise Rejection(
        "unknown_layout",
        f"The gold column {name} may hold each option's text or its index. "
        "Set pool.option_reference to text, index0 (from 0) or index1 (from 1).",
    )


def _classify_separators(text: str) -> list[str]:
    if _COMMA_THOUSANDS.fullmatch(text):
        return ["either separator" if _COMMA_DECIMAL.fullmatch(text) else "decimal point"]
    if _COMMA_DECIMAL.fullmatch(text):
        return ["decimal comma", *(["grouped digits"] if re.search(r"[.\u00a0\u202f]", text) else [])]
    return (
        ["decimal point"]
        if "." in text and _NUMBER.fullmatch(text) and not _DOT_THOUSANDS.fullmatch(text)
        else []
    )


def _choose_decimal_comma(
    counts: Counter[str], settings: PoolSettings, name: str, delimiter: str | None
) -> bool:
    """Elsewhere than in a semicolon-separated file, `3,5` is more often a list, unless there is a `1.234,5` too."""
    if settings.decimal_comma is not None:
        return settings.decimal_comma
    if counts["decimal point"] or not (delimiter == ";" or (delimiter and counts["grouped digits"])):
        return False
    if counts["either separator"] and not counts["decimal comma"]:
        raise Rejection(
            "unknown_layout",
            f"In the gold column {name}, a comma as in 1,250 may mark decimals or thousands. "
            "Set pool.decimal_comma to true or false.",
        )
    return counts["decimal comma"] > 0
