"""Reading the candidate responses of a record."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from stepsift.data.layouts import names
from stepsift.data.layouts.layout import Layout, Response
from stepsift.data.markup import canonicalize_response, format_response
from stepsift.data.messages import Turn, convert_to_text, is_conversation, parse_turns
from stepsift.data.truncation import parse_truncation, read_truncation
from stepsift.data.values import Column, Record, get_value, is_blank, parse_boolean, parse_cell
from stepsift.errors import Rejection

_STEP_SEPARATOR = "\n\n"
_MESSAGE_KEYS = ("role", "reasoning", "reasoning_content", "thinking", "tool_calls", "function_call")
_SERIALIZED_MESSAGE_PREFIXES = ('[{"', "[{'", '{"from"', "{'from'")


class Candidate(NamedTuple):
    response: str
    step_starts: list[int] | None = None
    teacher: str | None = None
    truncated: bool | None = None
    context: list[Turn] | None = None
    """The turns before the response, if it is a turn of `Layout.conversation`."""


def read_candidates(record: Record, layout: Layout, all_turns: bool = False) -> list[Candidate | Rejection]:
    """Return each candidate of `record`, or the reason why it is unusable.

    A conversation gives its last assistant turn that carries loss, or with `all_turns` each such turn.
    """
    candidates: list[Candidate | Rejection] = []
    if layout.conversation:
        candidates += _read_turn_candidates(record, layout, all_turns)
    for response in layout.responses:
        value = get_value(record, response.column)
        is_plain = not (response.many or response.steps or response.reasoning or response.truncation)
        if is_plain and isinstance(value, str) and not value.startswith(_SERIALIZED_MESSAGE_PREFIXES):
            teacher = response.teacher or _convert_to_label(get_value(record, layout.teacher))
            candidates.append(_build_candidate(canonicalize_response(value), None, teacher, None))
        else:
            candidates += _read_column_candidates(record, layout, response)
    if layout.label and parse_boolean(get_value(record, layout.label)) is False:
        return [Rejection("negative_example", f"Its column {layout.label[-1]} is false.")] * len(candidates)
    return candidates


def get_candidate_values(record: Record, response: Response) -> list[Any]:
    """Return the raw value of each candidate in `response.column`."""
    value = get_value(record, response.column)
    is_serialized = response.many or response.steps
    if isinstance(value, str) and not (is_serialized or value.startswith(_SERIALIZED_MESSAGE_PREFIXES)):
        return [value]
    parsed = parse_cell(value)
    if is_conversation(parsed) or is_conversation([parsed]):
        return [parsed]
    if not isinstance(parsed, list) or not parsed or (isinstance(value, str) and not is_serialized):
        return [parsed if is_serialized else value]
    return parsed if not response.steps or isinstance(parsed[0], list) else [parsed]


def _read_turn_candidates(record: Record, layout: Layout, all_turns: bool) -> Iterator[Candidate | Rejection]:
    turns = parse_turns(get_value(record, layout.conversation))
    assistant_indices = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
    indices = [index for index in assistant_indices if turns[index].has_loss]
    if not assistant_indices:
        yield Rejection("no_response", "The conversation has no assistant turn.")
    elif not indices:
        yield Rejection("negative_example", "Every assistant turn is marked as carrying no loss.")
    # A greeting before the first question is not a response.
    first_user_index = next((index for index, turn in enumerate(turns) if turn.role == "user"), 0)
    earlier_indices = [index for index in indices[:-1] if index > first_user_index] if all_turns else []
    teacher = _convert_to_label(get_value(record, layout.teacher))
    for index in earlier_indices + indices[-1:]:
        truncated = turns[index].truncated
        if truncated is None and index == assistant_indices[-1]:
            (truncated,) = _read_truncation_flags(record, layout.truncation, 1)
        yield _build_candidate(
            turns[index].format_content(truncated), None, teacher, truncated, turns[:index]
        )


def _read_column_candidates(
    record: Record, layout: Layout, response: Response
) -> Iterator[Candidate | Rejection]:
    values = get_candidate_values(record, response)
    count = len(values)
    teachers = _broadcast(response.teacher or get_value(record, layout.teacher), count)
    reasonings = _broadcast(get_value(record, response.reasoning), count)
    flags = _read_truncation_flags(record, response.truncation, count)
    for index, value in enumerate(values):
        teacher = _convert_to_label(teachers[index])
        try:
            if response.steps and isinstance(value, list):
                reply = _broadcast(get_value(record, response.reply), count)[index]
                yield _build_candidate(*_join_steps(value, reasonings[index], reply), teacher, flags[index])
            else:
                if response.reply and is_blank(value):
                    value = get_value(record, response.reply)
                yield _read_response(value, reasonings[index], teacher, flags[index])
        except Rejection as rejection:
            yield rejection


def _broadcast(value: Any, count: int) -> list[Any]:
    """Return the items of a list with one item a candidate, and any other value `count` times."""
    items = parse_cell(value) if count > 1 else value
    return items if isinstance(items, list) and len(items) == count else [value] * count


def _read_truncation_flags(record: Record, columns: list[Column], count: int) -> list[bool | None]:
    flags: list[bool | None] = [None] * count
    for column in columns:
        for index, value in enumerate(_broadcast(parse_cell(get_value(record, column)), count)):
            if not flags[index] and (flag := parse_truncation(column[-1], value)) is not None:
                flags[index] = flag
    return flags


def _convert_to_label(value: Any) -> str | None:
    return None if is_blank(value) or isinstance(value, (dict, list)) else str(value)


def _join_steps(values: list[Any], reasoning: Any, reply_value: Any) -> tuple[str, list[int] | None]:
    """Return the response that reasoning, steps and a reply make up, and the offset of each step in it."""
    steps = [text for value in values if (text := convert_to_text(_unwrap_text(value), "step")).strip()]
    if reply := convert_to_text(reply_value, "response").strip():
        compact_steps, compact_reply = "".join("".join(steps).split()), "".join(reply.split())
        if compact_reply not in compact_steps:
            if starts := _locate_steps(steps, reply):
                return reply, [0, *starts[1:]]
            steps.append(reply)
    if steps and not steps[0].lstrip().startswith("<think>"):
        if reasoning := convert_to_text(reasoning, "reasoning").strip():
            steps.insert(0, format_response(reasoning, ""))
        elif canonicalize_response(_STEP_SEPARATOR.join(steps)).startswith(
            "<think>"
        ) and "</think>" in "".join(steps):
            steps[0] = f"<think>\n{steps[0]}"  # The chat template had opened the reasoning.
    return _STEP_SEPARATOR.join(steps), [0, *accumulate(len(step + _STEP_SEPARATOR) for step in steps[:-1])]


def _locate_steps(steps: list[str], text: str) -> list[int]:
    """Return the offset of each step in `text`, or an empty list if it does not contain them all in order."""
    starts, offset = [], 0
    for step in map(str.strip, steps):
        if (start := text.find(step, offset)) < 0:
            return []
        starts.append(start)
        offset = start + len(step)
    return starts


def _read_response(
    value: Any, reasoning: Any, teacher: str | None, truncated: bool | None
) -> Candidate | Rejection:
    if isinstance(value, dict):
        teacher = _convert_to_label(value.get("teacher") or value.get("model")) or teacher
        truncated = read_truncation(value) if truncated is None else truncated
        if isinstance(value := value.get("message", value), dict):
            if not value.keys() & {*names.TEXT_KEYS, *_MESSAGE_KEYS}:
                detail = f"The response object has the keys {list(value)}, but none such as content or text."
                return Rejection("no_response", f"{detail} Set pool.response to the dotted name of its text.")
            value = [{**value, "role": "assistant", "content": _unwrap_text(value)}]
    if isinstance(value, list) and value:
        turn = next(
            (turn for turn in reversed(parse_turns(value)) if turn.role == "assistant"), Turn("assistant")
        )
        if not turn.has_loss:
            return Rejection("negative_example", "The response is marked as carrying no loss.")
        truncated = turn.truncated if truncated is None else truncated
        if isinstance(value := turn.format_content(truncated), list):
            return _build_candidate(value, None, teacher, truncated)
    if isinstance(reasoning, list):
        reasoning = _STEP_SEPARATOR.join(convert_to_text(item, "reasoning") for item in reasoning)
    text = format_response(
        convert_to_text(reasoning, "reasoning"), convert_to_text(value, "response"), truncated
    )
    return _build_candidate(text, None, teacher, truncated)


def _unwrap_text(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return next((value[key] for key in names.TEXT_KEYS if isinstance(value.get(key), str | list)), None)


def _build_candidate(
    response: Any,
    step_starts: list[int] | None,
    teacher: str | None,
    truncated: bool | None,
    context: list[Turn] | None = None,
) -> Candidate | Rejection:
    if not isinstance(response, str):
        return Rejection("unsupported_content", "The response contains an image.")
    if not response or response.isspace():
        return Rejection("no_response", "The response is empty.")
    return Candidate(response, step_starts, teacher, truncated, context)
