"""Tokenizing a conversation as one text, with special tokens only where the chat template wrote them.

A tokenizer cannot distinguish the template's `<|im_end|>` from one in a row's text. So the template's special
tokens are replaced by aliases, and a copy of the tokenizer recognizes the aliases instead of the originals.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Encoding, Tokenizer

RESERVED = "\ufdd0\U0010fffe"
"""Two noncharacters, which Unicode reserves for internal use. A row that holds the pair is rejected."""
SEPARATOR = f"{RESERVED}|"
"""A token that keeps the texts on its two sides from being merged. The caller removes it from the ids."""

_ESCAPE = f"{RESERVED}!"
# Reasoning tags are structure wherever they occur, so they keep their ids even if they are special tokens.
_SPECIAL_THINK_TAG = re.compile(r'("content":"</?think>"[^}]*"special":)true')


class AliasTokenizer:
    """A copy of a tokenizer that recognizes special tokens only by their aliases."""

    def __init__(self, backend: Tokenizer) -> None:
        self._backend = Tokenizer.from_str(_SPECIAL_THINK_TAG.sub(r"\1false", backend.to_str()))
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.post_processor = None  # It would trim whitespace from the offsets.
        self._backend.encode_special_tokens = True

        added_tokens = self._backend.get_added_tokens_decoder()
        special_tokens = {token_id: token for token_id, token in added_tokens.items() if token.special}
        self._aliases = {
            token.content: f"{RESERVED}{token_id};" for token_id, token in special_tokens.items()
        }
        self._backend.add_tokens(
            [*map(self._build_alias_token, special_tokens.values()), AddedToken(SEPARATOR, normalized=False)]
        )

        alias_ids = {
            token.content: token_id for token_id, token in self._backend.get_added_tokens_decoder().items()
        }
        self.separator_id: int = alias_ids[SEPARATOR]
        self._original_ids = np.arange(
            max(self._backend.get_vocab_size(), *alias_ids.values()) + 1, dtype=np.int32
        )
        for token_id, token in special_tokens.items():
            self._original_ids[alias_ids[self._aliases[token.content]]] = token_id

        contents = sorted(self._aliases, key=len, reverse=True)
        self._special_token = re.compile("|".join(map(re.escape, contents)) or "(?!)")

    def _build_alias_token(self, token: AddedToken) -> AddedToken:
        return AddedToken(
            self._aliases[token.content],
            lstrip=token.lstrip,
            rstrip=token.rstrip,
            normalized=token.normalized,
        )

    def escape(self, value: Any) -> Any:
        """Escape the special tokens in the strings of a JSON-like value, so that `alias` leaves them as text."""
        if isinstance(value, str):
            return self._special_token.sub(lambda match: _ESCAPE.join(match[0]), value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value

    def alias(self, rendered: str) -> str:
        """Replace the special tokens in `rendered` by their aliases, and undo `escape`."""
        return self._special_token.sub(lambda match: self._aliases[match[0]], rendered).replace(_ESCAPE, "")

    def encode(self, texts: Sequence[str]) -> list[Encoding]:
        """Tokenize aliased texts, without adding special tokens."""
        encodings: list[Encoding] = self._backend.encode_batch(texts, add_special_tokens=False)
        return encodings

    def get_ids(self, encoding: Encoding) -> NDArray[np.int32]:
        """Return the model's token ids for a result of `encode`."""
        return self._original_ids.take(np.fromiter(encoding.ids, np.intp))

    def tokenize(self, text: str) -> NDArray[np.int32]:
        """Return the model's token ids for one aliased text."""
        return self.get_ids(self._backend.encode(text, add_special_tokens=False))
