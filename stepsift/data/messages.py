"""Parsing conversations in the OpenAI, ShareGPT, Anthropic and harmony dialects."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from stepsift.data.markup import format_response, is_rendered, parse_rendered
from stepsift.data.truncation import read_truncation
from stepsift.data.values import is_blank, parse_boolean, parse_cell
from stepsift.errors import Rejection
from stepsift.prompt import Message

_TOOL_CALL_ROLES = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", *_TOOL_CALL_ROLES), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "tool_response", "tool_result", "observation", "ipython"), "tool"),
    **dict.fromkeys(("function", "function_response"), "tool"),
}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_LOSS_KEYS = (
    "weight",
    "loss",
    "loss_mask",
    "step_loss_mask",
    "loss_weight",
    "loss_scale",
    "train",
    "training",
)
_IMAGE_TYPES = ("image", "image_url", "input_image")
_TEXT_TYPES = ("text", "input_text", "output_text")


@dataclass(slots=True)
class Turn:
    """One parsed message. Its image parts still hold the record's own reference: a path, bytes or None."""

    role: str
    reasoning: list[str] = field(default_factory=list)
    parts: list[Message] = field(default_factory=list)
    has_loss: bool = True
    truncated: bool | None = None

    def format_content(self, truncated: bool | None = False) -> str | list[Message]:
        """Return the canonical text, or the parts if there is an image. See `format_response` for `truncated`."""
        if any(part["type"] == "image" for part in self.parts):
            return self.parts
        text = "".join(part["text"] for part in self.parts)
        if self.role != "assistant":
            return text
        return format_response("\n\n".join(self.reasoning), text, truncated)

    def to_message(self) -> Message:
        """Return the turn as a message of a `Prompt`."""
        message: Message = {"role": self.role, "content": self.format_content()}
        return message if self.has_loss else message | {"weight": 0}


def get_role(message: Any) -> str | None:
    """Return the canonical role of a message in any dialect, or None if it has no known role."""
    return _ROLES.get(_get_native_role(message)) if isinstance(message, dict) else None


def is_conversation(value: Any) -> bool:
    """Return whether `value` is a list of messages, possibly serialized in a string."""
    messages = parse_cell(value)
    return isinstance(messages, list) and any(
        isinstance(message, dict) and ("role" in message or "from" in message)
        for message in map(parse_cell, messages[:8])
    )


def get_message_text(message: Message, image_placeholder: str = "") -> str:
    """Return the text of a `Prompt` message, with `image_placeholder` for each image."""
    content = message["content"]
    if isinstance(content, str):
        return content
    return "".join(part.get("text", image_placeholder) for part in content)


def convert_to_text(value: Any, description: str) -> str:
    """Return a scalar as text. Reject any other value, naming it by `description`."""
    if isinstance(value, str):
        return value
    if is_blank(value):
        return ""
    if isinstance(value, int | float):
        return str(value)
    raise Rejection("malformed_record", f"The {description} is a {type(value).__name__}, not text.")


def parse_turns(value: Any) -> list[Turn]:
    """Parse a list of messages, a serialized list or a rendered conversation."""
    messages = parse_rendered(value) if is_rendered(value) else parse_cell(value)
    if is_blank(messages):
        return []
    if not isinstance(messages, list):
        raise Rejection("malformed_record", "The conversation is not a list of messages.")
    turns: list[Turn] = []
    for message in map(parse_cell, messages):
        for turn in _parse_message(message):
            previous = turns[-1] if turns and turns[-1].role == turn.role == "assistant" else None
            # Harmony has one message for each channel of a turn, and ms-swift one for each tool call.
            if previous and (not previous.parts or _get_native_role(message) == "tool_call"):
                separator = [_build_text_part("\n")] if previous.parts else []
                turn.reasoning[:0], turn.parts[:0] = previous.reasoning, previous.parts + separator
                turn.has_loss &= turns.pop().has_loss
            turns.append(turn)
    return turns


def _get_native_role(message: dict[str, Any]) -> str:
    return str(message.get("role") or message.get("from")).lower()


def _build_text_part(text: str) -> Message:
    return {"type": "text", "text": text}


def _parse_message(message: Any) -> Iterator[Turn]:
    """Yield a `tool` turn for each tool result among the parts of `message`, then the message's own turn."""
    if (role := get_role(message)) is None:
        raise Rejection("malformed_record", f"A message has no known role: {str(message)[:80]!a}.")
    turn = Turn(role, [message[key] for key in _REASONING_KEYS if isinstance(message.get(key), str)][:1])
    if role == "assistant" and len(message) > 2:
        is_masked = any(parse_boolean(message.get(key)) is False for key in _LOSS_KEYS)
        turn.has_loss = not (is_masked or parse_boolean(message.get("masked")))
        turn.truncated = read_truncation(message)
    content = message.get("value") if message.get("content") is None else message["content"]
    tool_calls = _ensure_list(parse_cell(message.get("tool_calls") or message.get("function_call") or []))
    if _get_native_role(message) in _TOOL_CALL_ROLES:
        tool_calls, content = [*tool_calls, *filter(None, _ensure_list(parse_cell(content)))], None
    elif message.get("channel") == "analysis" and isinstance(content, str):
        turn.reasoning, content = [content], None
    has_tool_results = False
    for part in _ensure_list(content):
        if not isinstance(part, dict):
            part = {"text": part}
        elif role == "tool" and "type" not in part:
            part = {"text": json.dumps(part, ensure_ascii=False, default=str)}
        part_type = str(part.get("type") or ("image" if part.get("image") else "text"))
        payload = next((part[key] for key in (part_type, "text", "value", "content") if part.get(key)), None)
        if part_type in _IMAGE_TYPES:
            references = (payload, *map(part.get, ("image_url", "url", "path", "source")))
            turn.parts.append({"type": "image", "image": next(filter(None, references), None)})
        elif part_type in ("tool_call", "tool_use"):
            tool_calls = [*tool_calls, payload or part]
        elif part_type == "tool_result":
            has_tool_results = True
            yield from _parse_message({"role": "tool", "content": payload})
        elif part_type in _REASONING_KEYS:
            turn.reasoning.append(convert_to_text(payload, "reasoning"))
        elif part_type not in _TEXT_TYPES:
            raise Rejection("unsupported_content", f"A message has a part of type {part_type!a}.")
        elif text := convert_to_text(part.get("text") if payload is None else payload, "message content"):
            turn.parts.append(_build_text_part(text))
    for tool_call in tool_calls:
        turn.parts.append(_build_text_part("\n" * bool(turn.parts) + _format_tool_call(tool_call)))
    if turn.parts or not has_tool_results:
        yield turn


def _ensure_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _format_tool_call(tool_call: Any) -> str:
    if isinstance(tool_call := parse_cell(tool_call), dict):
        function = tool_call["function"] if isinstance(tool_call.get("function"), dict) else tool_call
        arguments = parse_cell(function.get("arguments", function.get("input", function.get("parameters"))))
        tool_call = json.dumps(
            {"name": function.get("name"), "arguments": arguments}, ensure_ascii=False, default=str
        )
    return f"<tool_call>\n{tool_call}\n</tool_call>"
