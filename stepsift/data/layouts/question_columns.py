"""Detecting the columns that make up a question: its text, the parts around it and its options."""

import re
from string import ascii_lowercase
from typing import Any

from stepsift.data.layouts import names
from stepsift.data.layouts.columns import ColumnSample, format_column, is_prose
from stepsift.data.messages import is_conversation
from stepsift.data.values import Column, normalize_column_name

_MAX_OPTIONS = 10
_OPTION_PREFIXES = ("option_", "option", "choice_", "choice", "answer_", "op")
_DISTRACTOR = re.compile(r"(?:incorrect_answer|wrong_answer|distractor)_?\d")
_MIN_WORD_OVERLAP = 0.6
_WORD = re.compile(r"[\u3400-\u9fff]|\w+")


def find_question_columns(sample: ColumnSample) -> list[Column]:
    """Return the columns that are joined into the question, in order, or one column that holds a conversation.

    Raises:
        Rejection: Another column may be part of the question, and how to join it is unclear.
    """
    if configured := sample.find_all(*sample.settings.question):
        return configured
    main = (
        sample.find(*names.QUESTIONS, where=lambda value: isinstance(value, str) or is_conversation(value))
        or sample.find(*names.CONVERSATIONS, where=is_conversation)
        or sample.find(*names.NESTED_QUESTIONS, *names.QUESTIONS)
    )
    if main is None or any(map(is_conversation, sample.get_values(main))):
        return [main] if main else []

    def find_parts(*column_names: str) -> list[Column]:
        # A rendered `prompt` already contains its instruction.
        columns = sample.find_all(*column_names)
        return [column for column in columns if column != main and not _is_contained(sample, column, main)]

    prefixes = find_parts(*names.QUESTION_PREFIXES)
    prefixes += [
        column
        for column in find_parts(*names.QUESTION_BODIES)
        if sample.is_mostly(column, lambda value: is_prose(str(value)))
        and not _restates(sample, main, column)
    ]
    if normalize_column_name(main[0]) == "instruction":
        suffixes = sample.find_all(*names.QUESTION_SUFFIXES)
    else:
        suffixes = [
            part for part in find_parts(*names.QUESTION_SUFFIXES) if not _restates(sample, main, part)
        ]
    columns = [*prefixes, main, *suffixes]
    unclear = [
        column for column in columns if column != main and not all(map(_is_text, sample.get_values(column)))
    ]
    unclear += [
        column
        for column in find_parts(*names.QUESTIONS, "sub_question", "subquestion")
        if column not in columns
        and sample.is_mostly(column, is_prose)
        and len(set(map(str, sample.get_values(column)))) > (len(sample.records) > 1)
        and not (_overlaps(sample, main, column) or _overlaps(sample, column, main))
    ]
    if unclear:
        name, main_name = format_column(unclear[0]), format_column(main)
        cause = (
            f"The column {name} may be part of the question in {main_name} (if not, add it to pool.ignore)"
        )
        raise sample.build_rejection(cause, "question", f"{main_name},{name}")
    return columns


def find_option_fields(sample: ColumnSample) -> dict[str, Any]:
    """Return the fields of `Layout` that locate the options of a multiple-choice question."""
    if configured := sample.find_all(*sample.settings.options):
        return {"options": configured[0]} if len(configured) == 1 else {"option_columns": configured}
    if column := sample.find(*names.OPTIONS):
        return {"options": column}
    distractors = [(name,) for name in sample.names if _DISTRACTOR.fullmatch(normalize_column_name(name))]
    if distractors and (answer := sample.find("correct_answer", "answer")):
        return {"option_columns": [answer, *distractors], "shuffle_options": True}
    letters, digits = ascii_lowercase[:_MAX_OPTIONS], "0123456789"
    for prefix in _OPTION_PREFIXES:
        # `answer_1` and `answer_a` are also common names for two responses under comparison.
        for suffixes in (letters, digits, digits[1:]):
            if len(columns := _find_series(sample, prefix, suffixes)) >= (3 if prefix == "answer_" else 2):
                return {"option_columns": columns}
    columns = _find_series(sample, "", letters)
    # Columns named a, b and c may instead be the operands of a generated question.
    has_letter_gold = sample.find(
        *names.GOLDS, *names.OPTION_KEYS, where=lambda v: str(v).lower() in set(letters)
    )
    if len(columns) >= 2 and (has_letter_gold or (len(columns) >= 3 and columns[0][0].isupper())):
        return {"option_columns": columns}
    return {}


def _find_series(sample: ColumnSample, prefix: str, suffixes: str) -> list[Column]:
    columns = []
    for suffix in suffixes:
        if (column := sample.find(prefix + suffix)) is None:
            break
        columns.append(column)
    return columns


def _is_text(value: Any) -> bool:
    return isinstance(value, str | int | float) or (
        isinstance(value, list) and all(isinstance(item, str) for item in value)
    )


def _is_contained(sample: ColumnSample, part: Column, whole: Column) -> bool:
    """Return whether the text of `part` occurs in that of `whole` in most records."""
    pairs = sample.get_value_pairs(part, whole)
    count = sum(str(part_value) in str(whole_value) for part_value, whole_value in pairs)
    return 2 * count >= max(len(pairs), 1)


def _restates(sample: ColumnSample, question: Column, column: Column) -> bool:
    """Return whether `column` is `question` inside a prompt template in most records."""
    pairs = sample.get_value_pairs(question, column)
    count = sum(
        " ".join(_WORD.findall(str(text))[:20]) in " ".join(_WORD.findall(str(value).replace("\\n", " ")))
        for text, value in pairs
    )
    return 2 * count >= max(len(pairs), 1)


def _overlaps(sample: ColumnSample, part: Column, whole: Column) -> bool:
    """Return whether `whole` has most of the words of `part` in most records."""
    pairs = sample.get_value_pairs(part, whole)
    count = 0
    for pair in pairs:
        part_words, whole_words = (set(_WORD.findall(str(value).lower())) for value in pair)
        count += len(part_words & whole_words) >= _MIN_WORD_OVERLAP * len(part_words)
    return 2 * count >= max(len(pairs), 1)
