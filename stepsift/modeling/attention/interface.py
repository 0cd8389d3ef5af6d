"""Attention over a pack, registered with transformers so that its model classes run unchanged."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from transformers import AttentionInterface, AttentionMaskInterface

PACKED_ATTENTION = "stepsift_packed"


class PackAttention(Protocol):
    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> torch.Tensor:
        """Map query [tokens, heads, dim], and key and value [tokens, key heads, dim], to [tokens, heads, dim]."""


current_attention: ContextVar[PackAttention] = ContextVar("current_attention")
"""The attention of this thread's pack. Not every model passes keyword arguments down to its attention layers."""


@contextmanager
def use_pack_attention(attention: PackAttention) -> Iterator[None]:
    """Make `attention` the implementation of `PACKED_ATTENTION` in this thread, for the duration of the block."""
    token = current_attention.set(attention)
    try:
        yield
    finally:
        current_attention.reset(token)


@dataclass(frozen=True)
class _WindowMask:
    """Replaces a layer's attention mask. Every family builds a mask, but only some pass their window size."""

    size: int | None


def _build_mask(*_: Any, local_size: int | None = None, **__: Any) -> _WindowMask:
    return _WindowMask(local_size)


def _compute_packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: _WindowMask,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    if s_aux is not None:
        raise NotImplementedError("packed attention does not support attention sinks (`s_aux`)")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return current_attention.get()(query, key, value, scale, attention_mask.size, softcap)[None], None


def set_attention_implementation(model: Any, name: str) -> None:
    """Set the attention of the language model, but not that of a vision encoder."""
    model.config.get_text_config()._attn_implementation = name


AttentionInterface.register(PACKED_ATTENTION, _compute_packed_attention)
AttentionMaskInterface.register(PACKED_ATTENTION, _build_mask)
