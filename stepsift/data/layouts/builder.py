"""Completing a layout: given where the responses are, find every other column by its name or its setting."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from stepsift.data.layouts import names
from stepsift.data.layouts.columns import ColumnSample
from stepsift.data.layouts.gold_columns import find_gold_columns, find_label_column
from stepsift.data.layouts.layout import Layout, Response
from stepsift.data.layouts.question_columns import find_option_fields, find_question_columns
from stepsift.data.messages import get_message_text
from stepsift.data.records.candidates import Candidate, read_candidates
from stepsift.data.records.prompts import read_prompt
from stepsift.data.truncation import TRUNCATION_FIELDS
from stepsift.data.values import Column, get_value, iterate_columns, normalize_column_name, parse_cell
from stepsift.errors import Rejection

_MAX_TEACHER_SYSTEM_PROMPTS = 8


def build_layout(
    sample: ColumnSample, name: str, responses: Sequence[Response] = (), conversation: Column | None = None
) -> Layout:
    """Return the layout called `name` whose candidates are in `responses` or in `conversation`.

    Raises:
        Rejection: The question or the gold is missing or ambiguous. The message names the setting to add.
    """
    settings = sample.settings
    images = sample.find_all(settings.images) or sample.find_all(*names.IMAGES)[:1]
    layout = Layout(
        name=name,
        question=[] if conversation else find_question_columns(sample),
        conversation=conversation,
        responses=list(responses),
        system=sample.find(settings.system, *names.SYSTEM_PROMPTS),
        question_id=sample.find(settings.question_id),
        history=sample.find("history"),
        tools=sample.find("tools"),
        images=images or sample.find_all(*(f"image_{number}" for number in range(1, 10))),
        media=sample.find_all(*names.MEDIA),
        truncation=_find_truncation_columns(sample, conversation) if conversation else [],
        teacher=sample.find(settings.teacher, *names.TEACHERS),
        **find_option_fields(sample),
    )
    if not layout.question and not conversation:
        raise sample.build_rejection("No column is known to hold the question", "question")
    if any(response.column[:1] == layout.options for response in responses):
        layout.options = None  # An OpenAI completion's `choices` are responses.
    layout.gold = find_gold_columns(sample, layout)
    layout.system_in_question = _is_system_in_question(sample, layout)
    layout.label = find_label_column(sample, layout)
    return layout


def build_response(sample: ColumnSample, column: Column, **fields: Any) -> Response:
    """Return the `Response` for `column`, with its finish reason and its per-candidate lists.

    `fields` are further fields of `Response`, and override the detected ones.
    """
    detected: dict[str, Any] = {
        "companions": [] if fields.get("steps") else _find_parallel_lists(sample, column),
        "truncation": _find_truncation_columns(sample, column, fields.get("teacher")),
    }
    return Response(column=column, **(detected | fields))


def build_teacher_responses(sample: ColumnSample, columns: Sequence[Column]) -> list[Response]:
    """Return a `Response` for each of `columns`. The first key in which they differ names the teacher."""
    depths = range(min(map(len, columns)))
    depth = next((depth for depth in depths if len({column[depth] for column in columns}) > 1), 0)
    return [
        build_response(sample, column, teacher=column[depth], companions=[column[: depth + 1]])
        for column in columns
    ]


def _find_parallel_lists(sample: ColumnSample, column: Column) -> list[Column]:
    """Find the lists that are empty or as long as the list in `column`, in every record."""

    def get_lengths(list_column: Column) -> list[int]:
        values = (parse_cell(get_value(record, list_column)) for record in sample.records)
        return [len(value) if isinstance(value, list) else 0 for value in values]

    if not any(expected_lengths := get_lengths(column)):
        return []
    return [
        other
        for other in iterate_columns(sample.records[0])
        if normalize_column_name(other[-1]) not in names.NEVER_PER_CANDIDATE
        and any(lengths := get_lengths(other))
        and all(length in (0, expected) for length, expected in zip(lengths, expected_lengths, strict=True))
    ]


def _find_truncation_columns(
    sample: ColumnSample, column: Column, teacher: str | None = None
) -> list[Column]:
    """Find the finish reason nearest to `column`: beside it, in an enclosing object, or in a metadata object."""
    prefixes = [".".join(column[:length]) + "." for length in range(len(column) - 1, 0, -1)]
    prefixes += [f"{teacher or column[0]}_", "", "meta_info.", "metadata.", "meta."]
    results = (sample.find_all(*(prefix + name for name in TRUNCATION_FIELDS)) for prefix in prefixes)
    return next(filter(None, results), [])


def _is_system_in_question(sample: ColumnSample, layout: Layout) -> bool:
    """A teacher's system prompt takes few values, and a passage or question in the system turn takes many."""
    system_texts, user_texts = set(), set()
    for record in sample.records if len(sample.records) > _MAX_TEACHER_SYSTEM_PROMPTS else ():
        with suppress(Rejection):
            candidate = read_candidates(record, layout)[0] if layout.conversation else None
            context = candidate.context if isinstance(candidate, Candidate) else None
            messages = read_prompt(record, layout, context, str).messages
            system_texts.add(get_message_text(messages[0]) if messages[0]["role"] == "system" else "")
            user_texts.add(get_message_text(messages[-1]))
    return len(system_texts) > max(_MAX_TEACHER_SYSTEM_PROMPTS, len(user_texts))
