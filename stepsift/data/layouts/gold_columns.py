"""Choosing the gold among columns that may hold it, a model's own answer, or a label."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any

from stepsift.data.layouts import names
from stepsift.data.layouts.columns import ColumnSample, format_column, is_prose
from stepsift.data.layouts.layout import Layout
from stepsift.data.records.candidates import Candidate, read_candidates
from stepsift.data.records.golds import format_answer, is_placeholder
from stepsift.data.values import Column, Record, get_value, is_blank, parse_boolean, parse_list
from stepsift.errors import Rejection
from stepsift.grading.statements import extract_stated_answer
from stepsift.grading.values import parse_value

_OPTION_KEY = re.compile(r"[A-J]{1,5}|[a-j]|-?\d{1,2}(?:\.0)?|\([A-J]\)")
_SIMPLE_ANSWERS = (re.compile(r"-?\d+(?:[./]\d+)?"), re.compile(r"[a-j]"))
_MAX_TEXT_DISAGREEMENT = 0.2
"""Two columns of the same golds may spell this fraction of their expressions and texts differently."""
_MIN_LABEL_MATCHES = 0.25


def find_gold_columns(sample: ColumnSample, layout: Layout) -> list[Column]:
    """Return the gold column, followed by the columns to use for records in which it is blank.

    Raises:
        Rejection: Two columns of equal priority disagree, and neither is the responses' own answer.
    """
    used = {column for response in layout.responses for column in (response.column, response.reasoning)}
    if configured := sample.find(sample.settings.gold):
        return [] if configured in used else [configured]
    used |= {column for response in layout.responses for column in response.companions}

    def find_unused(*column_names: str) -> list[Column]:
        return [column for column in sample.find_all(*column_names) if column not in used]

    explicit, answers = find_unused(*names.EXPLICIT_GOLDS), find_unused(*names.ANSWERS)
    keys = [column for column in find_unused(*names.OPTION_KEYS) if _is_answer_key(sample, layout, column)]
    solutions = find_unused(*names.REFERENCE_SOLUTIONS)
    columns = [*explicit, *answers, *keys, *solutions]
    # A bare answer is more reliable than one extracted from a solution.
    tiers = (explicit, answers, keys)
    filled_tiers = [[column for column in tier if sample.get_values(column)] for tier in tiers]
    rivals = next(filter(None, filled_tiers), [])
    if rivals == filled_tiers[1] and filled_tiers[2]:
        rivals = rivals + filled_tiers[2][:1]
    rivals = [column for column in rivals if not sample.is_mostly(column, _is_worked_solution)] or rivals[:1]
    if not rivals:
        return columns
    gold = _choose_gold(sample, layout, rivals)
    fallbacks = [
        column
        for column in columns
        if column != gold and (column in solutions or not sample.get_value_pairs(gold, column))
    ]
    return [gold, *fallbacks]


def find_label_column(sample: ColumnSample, layout: Layout) -> Column | None:
    """Return the column of a KTO-style preference label, which marks a response as desirable or not."""
    if len(layout.responses) > 1 or not (layout.responses or layout.conversation):
        return None
    if column := sample.find("kto_tag", "desirable"):
        return column
    if (column := sample.find("label")) is None or column in layout.gold or not sample.get_values(column):
        return None
    values = sample.get_values(column)
    if not all(parse_boolean(value) is not None for value in values):
        return None
    # 0 and 1 are also class indices, so they count only in TRL's own layout.
    is_trl_layout = sample.find("prompt") and sample.find("completion")
    is_boolean = all(str(value).lower() in ("true", "false") for value in values)
    return column if is_trl_layout or is_boolean else None


def _choose_gold(sample: ColumnSample, layout: Layout, rivals: Sequence[Column]) -> Column:
    if not any(_disagree(sample, *pair) for pair in combinations(rivals, 2)):
        return rivals[0]
    # A column that always repeats the response's answer, while another does not, is the model's own.
    match_rates = {column: _compute_match_rate(sample, layout, column) for column in rivals}
    remaining = [column for column in rivals if match_rates[column] < 0.98] or rivals
    for first, second in combinations(remaining, 2):
        if _disagree(sample, first, second):
            cause = f"The gold could be in {format_column(first)} or {format_column(second)}, which disagree"
            raise sample.build_rejection(cause, "gold", format_column(first))
    return remaining[0]


def _disagree(sample: ColumnSample, first: Column, second: Column) -> bool:
    pairs = [(_normalize_value(a), _normalize_value(b)) for a, b in sample.get_value_pairs(first, second)]
    text_count = 0
    for first_text, second_text in pairs:
        if first_text == second_text or not (first_text and second_text):
            continue
        if any(
            pattern.fullmatch(first_text) and pattern.fullmatch(second_text) for pattern in _SIMPLE_ANSWERS
        ):
            return True
        # An option's letter in one column may be its text or its index in the other.
        is_letter = any(map(_SIMPLE_ANSWERS[1].fullmatch, (first_text, second_text)))
        text_count += not (is_letter or first_text in second_text or second_text in first_text)
    return text_count > _MAX_TEXT_DISAGREEMENT * len(pairs)


def _is_answer_key(sample: ColumnSample, layout: Layout, column: Column) -> bool:
    """`label` and `correct` hold the gold in some datasets, and a class or a verdict in most."""
    if column not in sample.find_all("label", "correct"):
        return True
    values = sample.get_values(column)
    has_responses = bool(layout.responses or layout.conversation)
    is_binary = all(parse_boolean(value) is not None for value in values)
    if layout.options or layout.option_columns:
        is_key = sample.is_mostly(
            column, lambda v: all(_OPTION_KEY.fullmatch(str(item)) for item in parse_list(v))
        )
        return is_key and not (is_binary and has_responses)
    if column != sample.find("label"):
        return False
    if not has_responses:
        return True
    is_numeric_flag = is_binary and all(str(value).lower() not in ("true", "false") for value in values)
    has_other_gold = sample.find(*names.EXPLICIT_GOLDS, *names.ANSWERS) is not None
    return (
        not (is_numeric_flag or has_other_gold)
        and _compute_match_rate(sample, layout, column) >= _MIN_LABEL_MATCHES
    )


def _compute_match_rate(sample: ColumnSample, layout: Layout, column: Column) -> float:
    """Return the fraction of the sample's stated answers that equal the value of `column`."""
    matches = [
        {"yes": "true", "no": "false"}.get(answer, answer) == expected or answer == expected
        for record in sample.records
        if (expected := _normalize_value(get_value(record, column)))
        for answer in _extract_answers(record, layout)
    ]
    return sum(matches) / max(len(matches), 1)


def _extract_answers(record: Record, layout: Layout) -> list[str]:
    with suppress(Rejection):
        responses = [
            item.response for item in read_candidates(record, layout)[:8] if isinstance(item, Candidate)
        ]
        return [_normalize_value(answer) for answer in map(extract_stated_answer, responses) if answer]
    return []


def _normalize_value(value: Any) -> str:
    if is_blank(value) or isinstance(value, dict | list) or is_placeholder(text := format_answer(value)):
        return ""
    return (parse_value(text).key or text).lower()


def _is_worked_solution(value: Any) -> bool:
    return is_prose(value) and ("\n" in value.strip() or extract_stated_answer(value) is not None)
