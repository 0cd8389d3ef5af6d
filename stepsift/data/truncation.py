"""Reading whether a generation was truncated from the fields that servers and datasets store."""

from typing import Any

from stepsift.data.values import normalize_column_name, parse_boolean, parse_cell

_REASON_FIELDS = ("finish_reason", "finish_reasons", "stop_reason", "done_reason", "finishreason")
_TRUNCATED_FIELDS = ("truncated", "is_truncated")
_FINISHED_FIELDS = ("is_reasoning_complete",)
TRUNCATION_FIELDS = (*_REASON_FIELDS, *_TRUNCATED_FIELDS, *_FINISHED_FIELDS)

_IS_TRUNCATED_BY_REASON = {
    **dict.fromkeys(("length", "max_tokens", "max_length", "max_new_tokens", "max_output_tokens"), True),
    **dict.fromkeys(("model_length", "model_context_window_exceeded", "abort", "content_filter"), True),
    **dict.fromkeys(("stop", "stop_sequence", "eos", "eos_token", "end_turn", "complete"), False),
    **dict.fromkeys(("tool_calls", "tool_use", "function_call"), False),
}


def parse_truncation(field_name: str, value: Any) -> bool | None:
    """Return whether `value` of a field in `TRUNCATION_FIELDS` marks truncation, or None if it is unknown."""
    field_name = normalize_column_name(field_name)
    if field_name.endswith(_REASON_FIELDS):
        if isinstance(value := parse_cell(value), dict):
            value = value.get("type")  # SGLang's native API
        return _IS_TRUNCATED_BY_REASON.get(value.strip().lower()) if isinstance(value, str) else None
    flag = parse_boolean(value)
    return None if flag is None else flag == field_name.endswith(_TRUNCATED_FIELDS)


def read_truncation(fields: dict[str, Any]) -> bool | None:
    """Return whether a message or candidate object is marked as truncated, or None if it is unknown."""
    flags = (parse_truncation(name, fields[name]) for name in TRUNCATION_FIELDS if name in fields)
    return next((flag for flag in flags if flag is not None), None)
