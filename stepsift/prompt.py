"""Everything that precedes a response, in one canonical form for all layouts."""

from dataclasses import dataclass
from typing import Any

import orjson

Message = dict[str, Any]
"""`role` and `content`. The content is a string, unless the turn has images: then it is a list of
`{"type": "text", "text": ...}` and `{"type": "image", "image": name}`, where `name` is a file in the images
directory, named by its digest. An assistant turn that carries no loss also has `"weight": 0`."""


@dataclass(frozen=True, slots=True)
class Prompt:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None

    @classmethod
    def from_question(cls, question: str) -> Prompt:
        return cls([{"role": "user", "content": question}])

    @classmethod
    def from_json(cls, text: str) -> Prompt:
        return cls(**orjson.loads(text))

    def to_json(self) -> str:
        return orjson.dumps(self).decode()

    @property
    def images(self) -> list[str]:
        """Image names, in order of appearance."""
        return [
            part["image"]
            for message in self.messages
            if not isinstance(message["content"], str)
            for part in message["content"]
            if part["type"] == "image"
        ]

    @property
    def question(self) -> str:
        """The text of the last user turn."""
        content = next((turn["content"] for turn in reversed(self.messages) if turn["role"] == "user"), "")
        return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
