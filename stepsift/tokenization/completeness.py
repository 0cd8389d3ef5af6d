"""Rejecting a conversation of which a chat template would silently drop a part."""

from functools import lru_cache
from typing import Any

import orjson

from stepsift.errors import Rejection
from stepsift.prompt import Message
from stepsift.tokenization.jinja_template import JinjaTemplate


def require_complete_rendering(
    template: JinjaTemplate, messages: list[Message], tools: list[dict[str, Any]] | None, *, generation: bool
) -> None:
    """Raise `Rejection` if the template leaves out a message's text, a tool call or the tool definitions.

    Templates escape and reformat text, so the check renders a skeleton: the same conversation with a placeholder
    for each text. Reasoning is not checked, since reasoning models drop that of earlier turns by design.
    """
    descriptions: dict[str, str] = {}

    def add_placeholder(description: str) -> str:
        placeholder = f"stepsift{len(descriptions)}x7f3a9c"
        descriptions[placeholder] = description
        return placeholder

    def replace_text(text: str, description: str) -> str:
        return add_placeholder(description) if text.strip() else text

    skeleton = []
    for message in messages:
        role, content = message["role"], message["content"]
        description = (
            "the text beside a tool call" if "tool_calls" in message else f"a message with the role {role}"
        )
        entry: dict[str, Any] = dict.fromkeys(message, "x") | {
            key: message[key] for key in ("role", "tool_call_id") if key in message
        }
        if isinstance(content, str):
            entry["content"] = replace_text(content, description)
        else:
            entry["content"] = [
                part | {"text": replace_text(part["text"], description)}
                if "text" in part
                else part | {"image": "x"}
                for part in content
            ]
        if "tool_calls" in message:
            entry["tool_calls"] = []
            for call in message["tool_calls"]:
                arguments: Any = {"key": add_placeholder("a tool call")}
                if isinstance(call["function"]["arguments"], str):
                    arguments = orjson.dumps(arguments).decode()
                entry["tool_calls"].append(call | {"function": {"name": "x", "arguments": arguments}})
        skeleton.append(entry)
    skeleton_tools = None
    if tools:
        parameters = {"type": "object", "properties": {}, "required": []}
        function = {
            "name": add_placeholder("the tool definitions"),
            "description": "x",
            "parameters": parameters,
        }
        skeleton_tools = [{"type": "function", "function": function}]

    rendered = _render_skeleton(template, orjson.dumps([skeleton, skeleton_tools]), generation)
    for placeholder, description in descriptions.items():
        if placeholder not in rendered:
            raise Rejection("template_drops_text", f"The chat template leaves out {description}.")


@lru_cache(1024)
def _render_skeleton(template: JinjaTemplate, skeleton: bytes, generation: bool) -> str:
    return template.render(*orjson.loads(skeleton), generation=generation)
