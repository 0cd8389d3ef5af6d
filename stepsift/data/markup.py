"""Converting reasoning markup to the canonical form, so that a trace has the same text in every layout.

The canonical form is `<think>\\nREASONING\\n</think>\\n\\nREPLY`, or `<think>\\nREASONING` if truncated.
"""

import re
from typing import Any

_NATIVE_TAGS = {
    "<|begin_of_thought|>": "<|end_of_thought|>",  # OpenThoughts
    "<|im_start|>think": "<|im_start|>answer",  # s1
    "[THINK]": "[/THINK]",  # Mistral
    "<seed:think>": "</seed:think>",  # Seed-OSS
    "◁think▷": "◁/think▷",  # Kimi
    "<|channel>thought": "<channel|>",  # Gemma
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command
}
_NATIVE_OPENING = re.compile(rf"\s*+({'|'.join(map(re.escape, _NATIVE_TAGS))})")
_NATIVE_REPLY_TAG = re.compile(r"<\|(?:(?:begin|end)_of_solution|(?:START|END)_RESPONSE)\|>")
_GENERIC_OPENING = re.compile(r"\s*+<(thinking|thought|reasoning)>", re.IGNORECASE)
_THINK_OPENING = re.compile(r"(?:\s*+<think>)++")
_THINK_CLOSING = re.compile(r"</think>(?:\s*+</think>)*+")
_QUOTED_TAG = re.compile(r"""([`"'])</think>\1|`</think>| </think>(?: [a-z]|[.,;:)])""")
_HARMONY_MESSAGE = re.compile(
    r"(?:<\|start\|>|\A)((?:(?!<\|start\|>).){0,300}?)<\|message\|>(.*?)(?:<\|(?:end|return|call)\|>|\Z)",
    re.DOTALL,
)
_CHATML_MESSAGE = re.compile(r"<\|im_start\|>(\w+)\n(.*?)(?:<\|im_end\|>|\Z)", re.DOTALL)
_TRANSCRIPT_ROLE = re.compile(r"\n\n(Human|Assistant): ?")


def format_response(reasoning: str, reply: str, truncated: bool | None = False) -> str:
    """Return the canonical text of a response whose reasoning may be stored apart from its reply.

    Unless `truncated` is False, reasoning without a reply gets no closing tag that it did not have.
    """
    reply = canonicalize_response(reply)
    if not reasoning or reply.startswith("<think>"):
        return reply
    reasoning = reasoning.strip().removeprefix("<think>")
    is_closed = truncated is False or reasoning.endswith("</think>") or bool(reply.strip())
    return _join_reasoning(reasoning.removesuffix("</think>"), reply, is_closed)


def canonicalize_response(text: str) -> str:
    """Convert the reasoning in `text` to think tags. Text without reasoning markup is unchanged."""
    if opening := _NATIVE_OPENING.match(text):
        reasoning, closing_tag, reply = text[opening.end() :].partition(_NATIVE_TAGS[opening[1]])
        return _join_reasoning(reasoning, _NATIVE_REPLY_TAG.sub("", reply).strip(), bool(closing_tag))
    if "<" not in text:
        return text
    if text.startswith(("<|channel|>", "<|start|>assistant")) and (messages := parse_rendered(text)):
        reasoning, reply = (
            "\n\n".join(message[key] for message in messages if key in message)
            for key in ("reasoning", "content")
        )
        return _join_reasoning(reasoning, reply, bool(reply))
    opening = _THINK_OPENING.match(text)
    start = opening.end() if opening else 0
    closing = _find_closing_tag(text, start)
    if closing is None or "<think>" in text[start : closing.start()]:
        return "<think>" + text[start:] if opening and opening[0].count("<") > 1 else text
    return _join_reasoning(text[start : closing.start()], text[closing.end() :].strip())


def canonicalize_generic_tags(response: str, prompt_text: str) -> str:
    """Convert a leading `<thinking>`, `<thought>` or `<reasoning>` block, unless the prompt asks for that tag."""
    opening = _GENERIC_OPENING.match(response)
    if opening is None or f"<{opening[1]}>" in prompt_text:
        return response
    reasoning, closing_tag, reply = response[opening.end() :].partition(f"</{opening[1]}>")
    return _join_reasoning(reasoning, reply, bool(closing_tag)) or response


def has_unclosed_reasoning(response: str) -> bool:
    """Return whether a canonical response ends inside its reasoning."""
    return response.startswith("<think>") and "</think>" not in response


def _join_reasoning(reasoning: str, reply: str, is_closed: bool = True) -> str:
    if not (reasoning := reasoning.strip()):
        return reply
    if not is_closed:
        return f"<think>\n{reasoning}"
    return f"<think>\n{reasoning}\n</think>\n\n{reply.strip()}".rstrip()


def _find_closing_tag(text: str, start: int) -> re.Match[str] | None:
    """Find the `</think>` that ends the reasoning, skipping mentions of the tag in prose or in a code block."""
    is_opened = start > 0
    for closing in _THINK_CLOSING.finditer(text, start):
        if not _QUOTED_TAG.match(text, max(closing.start() - 1, 0)):
            # Reasoning may leave a fence open, so the tag is in a code block only if that block also closes.
            fence_counts = text.count("```", 0, closing.start()), text.count("```", closing.end())
            return closing if is_opened or not all(count % 2 for count in fence_counts) else None
    return _THINK_CLOSING.search(text, start) if is_opened and text.count("</think>") == 1 else None


def is_rendered(value: Any) -> bool:
    """Return whether `value` is a conversation rendered as one string."""
    return isinstance(value, str) and (
        value.startswith("\n\nHuman:") or value.lstrip().startswith(("<|start|>", "<|im_start|>"))
    )


def parse_rendered(text: str) -> list[dict[str, Any]]:
    """Parse a conversation in harmony, ChatML or `Human:`/`Assistant:` markup into messages."""
    if text.startswith("\n\nHuman:"):
        fields = _TRANSCRIPT_ROLE.split(text)
        return [
            {"role": role, "content": body} for role, body in zip(fields[1::2], fields[2::2], strict=True)
        ]
    if text.lstrip().startswith("<|im_start|>"):
        return [{"role": role, "content": content} for role, content in _CHATML_MESSAGE.findall(text)]
    messages: list[dict[str, Any]] = []
    for header, content in _HARMONY_MESSAGE.findall(text.lstrip()):
        role = re.split(r"[\s<]", header)[0] or "assistant"
        if role not in ("system", "developer", "user", "assistant"):
            messages.append({"role": "tool", "content": content})
        elif role == "assistant" and (recipient := re.search(r"to=(?:functions\.)?([^\s<]+)", header)):
            messages.append({"role": role, "tool_calls": [{"name": recipient[1], "arguments": content}]})
        else:
            key = "reasoning" if "<|channel|>analysis" in header else "content"
            messages.append({"role": role, key: content})
    return messages
