"""Parsing the pool's canonical `<think>` and `<tool_call>` text into structure."""

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from stepsift.settings.steps import ChatSettings

THINK_START, THINK_END = "<think>", "</think>"

_CALL_START, _CALL_END = "<tool_call>", "</tool_call>"
_LEADING_THINK_START = re.compile(rf"\s*+{THINK_START}\s*+")
_WHITESPACE = re.compile(r"\s*+")
_JSON_DECODER = json.JSONDecoder()


class ParsedResponse(NamedTuple):
    """An assistant turn. `reasoning` and `reply` are slices of its text, without surrounding whitespace."""

    reasoning: slice | None
    reply: slice | None
    """None if the reasoning is never closed."""
    tool_calls: list[dict[str, Any]]
    """The `name` and `arguments` of each call."""


def parse_response(text: str, *, reasoning: bool = True, tool_calls: bool = True) -> ParsedResponse:
    """Parse an assistant turn. A kind of markup that is switched off, or is malformed, stays in the reply."""
    reasoning_span, reply_start = None, 0
    if reasoning and (opening := _LEADING_THINK_START.match(text)):
        closing = text.find(THINK_END, opening.end())
        if closing < 0:
            return ParsedResponse(_strip_span(text, opening.end(), len(text)), None, [])
        reasoning_span, reply_start = _strip_span(text, opening.end(), closing), closing + len(THINK_END)
    calls_start = text.find(_CALL_START, reply_start) if tool_calls else -1
    calls = _parse_tool_calls(text, calls_start) if calls_start >= 0 else []
    return ParsedResponse(
        reasoning_span, _strip_span(text, reply_start, calls_start if calls else len(text)), calls
    )


def _strip_span(text: str, start: int, end: int) -> slice:
    start = end - len(text[start:end].lstrip())
    return slice(start, start + len(text[start:end].rstrip()))


def _parse_tool_calls(text: str, offset: int) -> list[dict[str, Any]]:
    """Return the calls from `offset` on, or none unless the rest of `text` consists of well-formed calls."""
    calls = []
    while offset < len(text):
        if not text.startswith(_CALL_START, offset):
            return []
        try:
            call, offset = _JSON_DECODER.raw_decode(text, _skip_whitespace(text, offset + len(_CALL_START)))
        except ValueError, RecursionError:
            return []
        offset = _skip_whitespace(text, offset)
        is_call = (
            isinstance(call, dict)
            and call.keys() <= {"name", "arguments"}
            and isinstance(call.get("name"), str)
        )
        if not (is_call and text.startswith(_CALL_END, offset)):
            return []
        calls.append({"name": call["name"], "arguments": call.get("arguments") or {}})
        offset = _skip_whitespace(text, offset + len(_CALL_END))
    return calls


def _skip_whitespace(text: str, offset: int) -> int:
    match = _WHITESPACE.match(text, offset)
    assert match is not None
    return match.end()


def resolve_thinking(chat: ChatSettings, traces: Iterable[pa.Table]) -> ChatSettings:
    """Return `chat` with a null `thinking` replaced by whether any `response` in `traces` has reasoning.

    A trace without reasoning can be trained in thinking mode, with an empty block, but not the reverse.
    """
    if chat.thinking is not None:
        return chat
    has_reasoning = any(
        pc.any(pc.match_substring_regex(table["response"], rf"^\s*{THINK_START}\s*([^\s<]|<[^/])")).as_py()
        for table in traces
    )
    return chat.model_copy(update={"thinking": has_reasoning})
