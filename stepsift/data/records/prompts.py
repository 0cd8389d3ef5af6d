"""Reading the prompt of a record."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from stepsift.data.layouts.layout import Layout
from stepsift.data.markup import is_rendered
from stepsift.data.messages import Turn, convert_to_text, is_conversation, parse_turns
from stepsift.data.records.options import append_options
from stepsift.data.values import Record, dump_json, get_value, is_blank, parse_cell, parse_list
from stepsift.errors import Rejection
from stepsift.prompt import Message, Prompt

_IMAGE_PLACEHOLDER = re.compile(r"<image(?:[ _]?(\d{1,3}))?>|<IMG_CONTEXT>")


def read_prompt(
    record: Record, layout: Layout, context: list[Turn] | None, store_image: Callable[[Any], str]
) -> Prompt:
    """Return everything that precedes a response.

    Args:
        context: `Candidate.context`. If it is None, the question is read from `layout.question`.
        store_image: Takes the record's reference to an image and returns the image's name.
    """
    for column in layout.media:
        if parse_list(get_value(record, column)):
            raise Rejection("unsupported_content", f"Its column {column[-1]} holds video or audio.")
    messages = _read_question(record, layout) if context is None else [turn.to_message() for turn in context]
    if layout.history:
        messages = [
            turn.to_message() for turn in _parse_history(get_value(record, layout.history))
        ] + messages
    system = get_value(record, layout.system)
    if isinstance(system, str) and system.strip() and not (messages and messages[0]["role"] == "system"):
        messages = [{"role": "system", "content": system}, *messages]
    images = [image for column in layout.images for image in parse_list(get_value(record, column))]
    questions = [message["content"] for message in messages if message["role"] == "user"]
    if not questions or (not images and all(map(is_blank, questions))):
        raise Rejection("no_question", "The question is empty.")
    if images or any(not isinstance(message["content"], str) for message in messages):
        messages = _insert_images(messages, images, store_image)
    return Prompt(messages, _parse_tools(get_value(record, layout.tools)) if layout.tools else None)


def _read_question(record: Record, layout: Layout) -> list[Message]:
    texts: list[str] = []
    for column in layout.question:
        value = get_value(record, column)
        if not isinstance(value, str) or value.startswith(("[{", "<|", "\n\nHuman:")):
            if is_conversation(value) or is_rendered(value):
                turns = parse_turns(value)
                while turns and turns[-1].role == "assistant":
                    turns.pop()
                return [turn.to_message() for turn in turns]
            if isinstance(value, list) and any(isinstance(part, dict) and "type" in part for part in value):
                return [turn.to_message() for turn in parse_turns([{"role": "user", "content": value}])]
            if isinstance(value, list) and all(isinstance(item, str) for item in value):
                value = "\n".join(value)
            elif isinstance(value, dict | list) and len(layout.question) > 1:
                value = dump_json(value)
        if (text := convert_to_text(value, "question")).strip() and text not in texts:
            texts.append(text)
    question = "\n".join(texts)
    if question and (layout.options or layout.option_columns):
        question = append_options(question, record, layout)
    return [{"role": "user", "content": question}]


def _parse_history(value: Any) -> list[Turn]:
    """Parse earlier turns given as messages or, as in Alpaca, as pairs of texts."""
    if is_conversation(value):
        return parse_turns(value)
    pairs = [pair for pair in parse_list(value) if isinstance(pair, list)]
    roles = ("user", "assistant")
    return parse_turns(
        [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=False)]
    )


def _parse_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = [tool for tool in map(parse_cell, parse_list(value)) if isinstance(tool, dict)]
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def _insert_images(
    messages: list[Message], references: Sequence[Any], store_image: Callable[[Any], str]
) -> list[Message]:
    """Insert each of `references` at its placeholder, or else before the first question, and store all images."""
    pending = dict(enumerate(references, 1))
    has_image_parts = any(not isinstance(message["content"], str) for message in messages)

    def pop_reference() -> Any:
        if not pending:
            raise Rejection(
                "missing_image", f"The prompt has more placeholders than its {len(references)} images."
            )
        return pending.pop(min(pending))

    def expand_part(part: Message) -> list[Message]:
        if part["type"] == "image":
            return [{"type": "image", "image": pop_reference() if part["image"] is None else part["image"]}]
        parts, start, text = [], 0, part["text"]
        for match in _IMAGE_PLACEHOLDER.finditer(text):
            if match[1] and int(match[1]) not in pending:
                continue  # The text refers to an image again, or to a panel of a combined image.
            parts.append({"type": "text", "text": text[start : match.start()]})
            start = match.end()
            # In a conversation with image parts, placeholders are redundant.
            if references and not has_image_parts:
                reference = pending.pop(int(match[1])) if match[1] else pop_reference()
                parts.append({"type": "image", "image": reference})
        return [part for part in [*parts, {"type": "text", "text": text[start:]}] if part.get("text") != ""]

    contents = []
    for message in messages:
        content = message["content"]
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        is_system = message["role"] == "system"
        contents.append(
            parts if is_system else [expanded for part in parts for expanded in expand_part(part)]
        )
    inline_references = [part["image"] for parts in contents for part in parts if part["type"] == "image"]
    first_user_index = next(index for index, message in enumerate(messages) if message["role"] == "user")
    contents[first_user_index][:0] = [
        {"type": "image", "image": reference}
        for reference in pending.values()
        if not (has_image_parts and reference in inline_references)
    ]
    return [
        message | {"content": _store_images(parts, store_image)}
        for message, parts in zip(messages, contents, strict=True)
    ]


def _store_images(parts: list[Message], store_image: Callable[[Any], str]) -> str | list[Message]:
    if all(part["type"] == "text" for part in parts):
        return "".join(part["text"] for part in parts)
    return [
        part if part["type"] == "text" else part | {"image": store_image(part["image"])} for part in parts
    ]
