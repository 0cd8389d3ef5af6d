"""One detector for each supported layout.

To add a layout, write a function like `detect_generation_list` and add it to `DETECTORS`. A detector looks for
its response columns in a `ColumnSample`. It returns None if they are absent, and otherwise the result of
`build_layout`, which finds the question, gold and other columns. To accept a new name for a column of an existing
layout, add it to `names.py` instead. Test either with a row in `SAME_TRACE` of `tests/data/test_layouts.py`.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from stepsift.data.layouts import names
from stepsift.data.layouts.builder import build_layout, build_response, build_teacher_responses
from stepsift.data.layouts.columns import ColumnSample, format_column, is_prose
from stepsift.data.layouts.layout import Layout
from stepsift.data.layouts.question_columns import find_question_columns
from stepsift.data.markup import is_rendered
from stepsift.data.messages import get_role, is_conversation
from stepsift.data.values import Column, normalize_column_name, parse_cell, parse_list
from stepsift.errors import Rejection

_REASONING_COLUMN = re.compile(
    r"(?:(.+)_)??(?:thinking_trajector(?:y|ies)|reasoning(?:_content|_trace)?|thinking|thoughts?|"
    r"complex_cot|chain_of_thought|cot)"
)
_REPLIES = ("attempt", *names.RESPONSES, "content", "solution", "answer", "final_answer")


def detect_configured(sample: ColumnSample) -> Layout | None:
    """Detect the columns that `pool.steps` and `pool.response` name."""
    reasoning = sample.find(sample.settings.reasoning)
    columns = sample.find_all(*sample.settings.response)
    if steps := sample.find(sample.settings.steps):
        reply = next(iter(columns), None) or _find_reply_to_steps(sample, steps)
        response = build_response(sample, steps, steps=True, reasoning=reasoning, reply=reply)
        return build_layout(sample, "mapped steps", [response])
    if len(columns) != 1:
        return (
            build_layout(sample, "mapped columns", build_teacher_responses(sample, columns))
            if columns
            else None
        )
    values = sample.get_values(columns[0])
    if any(map(is_conversation, values)) and find_question_columns(sample) in ([], columns):
        return build_layout(sample, "conversation", conversation=columns[0])
    many = bool(values) and all(isinstance(value, str) and _is_list_of_texts(value) for value in values)
    response = build_response(sample, columns[0], reasoning=reasoning, many=many)
    return build_layout(sample, "mapped columns", [response])


def detect_step_list(sample: ColumnSample) -> Layout | None:
    """Detect a response given as a list of steps, as in ProcessBench and TRL's stepwise supervision."""
    trl_steps = "completions" if sample.find("labels") and sample.find("prompt") else None
    if not (column := sample.find("steps", "reasoning_steps", "solution_steps", trl_steps, where=_is_list)):
        return None
    response = build_response(sample, column, steps=True, reply=_find_reply_to_steps(sample, column))
    return build_layout(sample, "list of steps", [response])


def detect_generation_list(sample: ColumnSample) -> Layout | None:
    """Detect a list of candidates in each record, as in OpenR1."""
    if not (column := sample.find(*names.RESPONSE_LISTS, where=_is_list)):
        return None
    return build_layout(sample, "list of generations", [build_response(sample, column, many=True)])


def detect_preference_pair(sample: ColumnSample) -> Layout | None:
    """Detect `chosen` and `rejected`, as in DPO data. Only `chosen` is a candidate."""
    column = sample.find(
        "chosen", "chosen_response", where=lambda value: isinstance(value, str | list | dict)
    )
    if not column or not sample.find("rejected", "rejected_response") or sample.find(*names.RESPONSES):
        return None
    if sample.is_mostly(
        column, lambda value: is_rendered(value) or "user" in map(get_role, parse_list(value))
    ):
        return build_layout(sample, "preference pair", conversation=column)
    return build_layout(sample, "preference pair", [build_response(sample, column)])


def detect_conversation(sample: ColumnSample) -> Layout | None:
    """Detect a whole conversation in one column, as OpenAI messages or in ShareGPT's format."""
    if not (column := sample.find(*sample.settings.question, *names.CONVERSATIONS, where=is_conversation)):
        return None
    is_answered = any(
        is_conversation(value) and get_role(parse_cell(parse_cell(value)[-1])) == "assistant"
        for value in sample.get_values(column)
    )
    # A conversation that ends in a question is the prompt of a response in another column.
    if not is_answered and sample.find(*names.RESPONSES):
        return None
    return build_layout(sample, "conversation", conversation=column)


def detect_reasoning_and_reply(sample: ColumnSample) -> Layout | None:
    """Detect reasoning and reply in separate columns, as in s1K. A prefix such as `deepseek_` names the teacher."""
    if (reasoning := sample.find(sample.settings.reasoning)) and (reply := sample.find(*_REPLIES)):
        return build_layout(
            sample, "reasoning and reply", [build_response(sample, reply, reasoning=reasoning)]
        )
    has_response = sample.find(*names.RESPONSES) is not None
    responses = []
    for name in sample.names:
        match = _REASONING_COLUMN.fullmatch(normalize_column_name(name))
        # Beside a plain `response`, a column such as `judge_reasoning` is about the response, not part of it.
        if not match or (match[1] and has_response) or sample.is_mostly((name,), _is_reasoning_flag):
            continue
        prefix = f"{match[1]}_" if match[1] else ""
        reply = sample.find(*(prefix + reply_name for reply_name in _REPLIES))
        if reply and (has_response or sample.get_values((name,))):
            prefixed = [
                (key,) for key in sample.names if prefix and normalize_column_name(key).startswith(prefix)
            ]
            companions = prefixed or [(name,)]
            responses.append(
                build_response(sample, reply, reasoning=(name,), teacher=match[1], companions=companions)
            )
    return build_layout(sample, "reasoning and reply", responses) if responses else None


def detect_question_and_response(sample: ColumnSample) -> Layout | None:
    """Detect a question and one response, as in Alpaca, MMathCoT and TRL's prompt and completion."""
    if not (columns := sample.find_all(*names.RESPONSES)):
        return None
    # A bare `model_answer` or an empty `output` beside the response is not a second response.
    prose_columns = [column for column in columns if sample.is_mostly(column, is_prose)]
    if any(sample.get_values(column) != sample.get_values(prose_columns[0]) for column in prose_columns):
        column_names = list(map(format_column, prose_columns))
        cause = f"The response could be in {' or '.join(column_names)}"
        raise sample.build_rejection(cause, "response", column_names[0])
    column = (prose_columns or list(filter(sample.get_values, columns)) or columns)[0]
    return build_layout(sample, "question and response", [build_response(sample, column)])


def detect_rendered_conversation(sample: ColumnSample) -> Layout | None:
    """Detect a conversation rendered as one text, in harmony or ChatML markup."""
    column = sample.find("text", "conversation", "harmony", where=is_rendered)
    return build_layout(sample, "rendered conversation", conversation=column) if column else None


def detect_teacher_columns(sample: ColumnSample) -> Layout | None:
    """Detect one nested object for each teacher, as in GSM8K's model solutions."""
    columns = [
        column
        for name in sample.names
        if any(isinstance(value, dict) for value in sample.get_values((name,)))
        and (
            column := sample.find(
                *(f"{name}.{key}" for key in (*names.RESPONSES, "solution")), where=is_prose
            )
        )
    ]
    if len(columns) < 2:
        return None
    return build_layout(sample, "a column for each teacher", build_teacher_responses(sample, columns))


def detect_question_and_solution(sample: ColumnSample) -> Layout | None:
    """Detect a question and its worked solution, as in GSM8K, MATH and AQuA."""
    columns = [
        column
        for column in sample.find_all(*names.SOLUTIONS)
        if sample.is_mostly(column, lambda value: is_prose(value[0] if isinstance(value, list) else value))
    ]
    if not columns:
        return None
    layout = build_layout(sample, "question and solution", [build_response(sample, columns[0])])
    # Such a file often has a model's responses beside the reference, in a column named after the model.
    used = {
        *columns,
        *layout.question,
        *layout.gold,
        layout.system,
        layout.tools,
        layout.options,
        *layout.images,
    }
    max_length = max(_compute_mean_prose_length(sample, column) for column in [columns[0], *layout.question])
    for name in sample.names:
        if (name,) not in used and _compute_mean_prose_length(sample, (name,)) > max(200, 1.5 * max_length):
            raise sample.build_rejection(
                f"The response could be in {name} or {columns[0][0]}", "response", name
            )
    return layout


DETECTORS: tuple[Callable[[ColumnSample], Layout | None], ...] = (
    detect_configured,
    detect_step_list,
    detect_generation_list,
    detect_preference_pair,
    detect_conversation,
    detect_reasoning_and_reply,
    detect_question_and_response,
    detect_rendered_conversation,
    detect_teacher_columns,
    detect_question_and_solution,
)
"""In order of priority: the first that returns a layout applies."""


def detect_pool_layout(sample: ColumnSample) -> Layout:
    """Return the layout of a pool's records, or raise a `Rejection` that names the setting to add."""
    for detect in DETECTORS:
        if layout := detect(sample):
            return layout
    raise sample.build_rejection(
        "No column is known to hold a response, as opposed to a bare answer", "response"
    )


def detect_benchmark_layout(sample: ColumnSample) -> Layout:
    """Return the layout of a benchmark's records, in which responses are optional and a solution gives the gold."""
    with suppress(Rejection):
        layout = detect_pool_layout(sample)
        solutions = sample.find_all(*names.SOLUTIONS)
        if layout.conversation or not any(response.column in solutions for response in layout.responses):
            return layout
    return build_layout(sample, "question and reference")


def _find_reply_to_steps(sample: ColumnSample, steps: Column) -> Column | None:
    columns = sample.find_all(*names.RESPONSES, where=lambda value: isinstance(value, str))
    columns.sort(key=lambda column: not sample.is_mostly(column, is_prose))
    return next((column for column in columns if column != steps), None)


def _is_list(value: Any) -> bool:
    return isinstance(parse_cell(value), list)


def _is_list_of_texts(value: Any) -> bool:
    return _is_list(value) and any(map(is_prose, parse_list(value)))


def _is_reasoning_flag(value: Any) -> bool:
    """Some datasets store only whether the teacher reasoned: true, "on" or "high"."""
    if isinstance(value, str):
        return re.fullmatch(r"[A-Za-z_]+|[\d.]+", value) is not None
    return not isinstance(value, list)


def _compute_mean_prose_length(sample: ColumnSample, column: Column) -> float:
    lengths = [len(value) if is_prose(value) else 0 for value in sample.get_values(column)]
    return sum(lengths) / max(len(lengths), 1)
