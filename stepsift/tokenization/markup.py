"""How a chat template marks up reasoning and tool calls, found by rendering probe conversations."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

from stepsift.prompt import Message
from stepsift.tokenization.jinja_template import PROBE_QUESTION, JinjaTemplate
from stepsift.tokenization.responses import THINK_END, THINK_START, parse_response

REASONING_PLACEHOLDER = "StepsiftReasoning7f3a9c"
REPLY_PLACEHOLDER = "StepsiftResponse7f3a9c"
PROBE_REPLY: Message = {"role": "assistant", "content": REPLY_PLACEHOLDER}
PROBE_CALL = {"name": "stepsift_function", "arguments": {"key": "StepsiftArgument7f3a9c"}}

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_DOCUMENTED_MARKUPS = (
    ("<|channel>", "<|channel>thought\n", "\n<channel|>"),
    ("[THINK]", "[THINK]", "[/THINK]"),
    ("<seed:think>", "<seed:think>", "</seed:think>"),
    ("think>", f"{THINK_START}\n", f"\n{THINK_END}\n\n"),
)
"""For templates that do not render a final turn's reasoning: a string in the source, the opening and the closing."""
_TRAILING_TAG = re.compile(r"<[^<>]*think[^<>]*>\s*\Z|\[THINK\]\s*\Z")


@dataclass(frozen=True)
class ReasoningMarkup:
    opening: str
    closing: str
    """All that lies between the reasoning and the reply."""
    field: str | None
    """The key of an assistant message from which the template renders the reasoning, if it has one."""

    @classmethod
    def from_template(cls, template: JinjaTemplate) -> ReasoningMarkup | None:
        """Find the markup of a template that is in thinking mode. Return None if it knows no reasoning."""
        prompt = template.try_render([PROBE_QUESTION], generation=True)
        open_tag = match[0] if (match := _TRAILING_TAG.search(prompt)) else ""
        for field in _REASONING_FIELDS:
            rendered = template.try_render([PROBE_QUESTION, PROBE_REPLY | {field: REASONING_PLACEHOLDER}])
            before, _, after = rendered.partition(REASONING_PLACEHOLDER)
            if REPLY_PLACEHOLDER in after and before.startswith(prompt):
                opening = before.removeprefix(prompt)
                return cls(
                    opening if opening.strip() else open_tag + opening,
                    after.partition(REPLY_PLACEHOLDER)[0],
                    field,
                )
        for signature, opening, closing in _DOCUMENTED_MARKUPS:
            if signature in template.source:
                # Think tags stay in the content of earlier turns, where such templates look for them.
                return cls(opening, closing, None if THINK_START in opening else _REASONING_FIELDS[0])
        return None


@dataclass(frozen=True)
class MessageFormat:
    """The structure in which a template expects assistant turns."""

    reasoning_field: str | None
    argument_type: type | None
    """The type of a tool call's arguments: dict or str. None if the template does not render tool calls."""

    @classmethod
    def from_template(cls, template: JinjaTemplate, markup: ReasoningMarkup | None) -> MessageFormat:
        """Find the format by rendering a tool call with each type of arguments."""
        field = markup.field if markup else None
        for argument_type in (dict, str):
            message_format = cls(field, argument_type)
            turn = message_format.build_assistant_message("", "", [PROBE_CALL], count())
            if "StepsiftArgument7f3a9c" in template.try_render([PROBE_QUESTION, turn]):
                return message_format
        return cls(field, None)

    def build_assistant_message(
        self, reasoning: str, reply: str, calls: list[dict[str, Any]], call_numbers: Iterator[int]
    ) -> Message:
        """Build a structured assistant message. Each tool call takes its id from `call_numbers`."""
        message: Message = {"role": "assistant", "content": reply}
        if reasoning and self.reasoning_field:
            message[self.reasoning_field] = reasoning
        for call in calls:
            if self.argument_type is str and not isinstance(call["arguments"], str):
                call = call | {"arguments": json.dumps(call["arguments"], ensure_ascii=False)}
            # Mistral's templates require ids of nine alphanumeric characters.
            message.setdefault("tool_calls", []).append(
                {"id": f"call{next(call_numbers):05d}", "type": "function", "function": call}
            )
        return message

    def structure_messages(self, messages: Iterable[Message]) -> list[Message]:
        """Convert canonical messages to this format. Tool results answer the preceding calls in order."""
        structured: list[Message] = []
        unanswered_calls: list[dict[str, Any]] = []
        call_numbers = count()
        for message in messages:
            role, content = message["role"], message["content"]
            message = {"role": role, "content": content}
            if role == "assistant" and isinstance(content, str):
                reasoning, reply, calls = parse_response(
                    content,
                    reasoning=self.reasoning_field is not None,
                    tool_calls=self.argument_type is not None,
                )
                if reasoning or calls:
                    texts = (content[span] if span else "" for span in (reasoning, reply))
                    message = self.build_assistant_message(next(texts), next(texts), calls, call_numbers)
                unanswered_calls = list(message.get("tool_calls", ()))
            elif role == "tool" and unanswered_calls:
                call = unanswered_calls.pop(0)
                message |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
            structured.append(message)
        return structured
