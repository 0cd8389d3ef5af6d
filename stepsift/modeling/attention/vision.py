"""Faster attention for vision encoders, on CPUs where PyTorch's own takes most of their time."""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from stepsift.modeling.attention import sdpa
from stepsift.modeling.kernels import cpu
from stepsift.modeling.kernels.dispatch import apply_masked_softmax

_IMPLEMENTATION_NAME = "stepsift_vision"
_MAX_BLOCK_SCORES = 2**19


def optimize_vision_attention(model: Any) -> None:
    """Switch the vision encoder of `model`, if it has one, to blocked attention where SDPA is slow."""
    config = getattr(model.config, "vision_config", None)
    is_slow = model.device.type == "cpu" and not sdpa.is_fast(model.dtype)
    if config is not None and is_slow and config._attn_implementation == "sdpa":
        config._attn_implementation = _IMPLEMENTATION_NAME


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    is_unmasked = attention_mask is None and not options.get("is_causal", getattr(module, "is_causal", True))
    if not (is_unmasked and cpu.is_supported(query) and query.shape == key.shape) or torch.is_grad_enabled():
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    block_size = max(64, _MAX_BLOCK_SCORES // key.shape[2])
    output = value.new_empty(value.shape)
    for queries, keys, values, outputs in zip(
        *(tensor.flatten(0, 1) for tensor in (query, key, value, output)), strict=True
    ):
        for block, result in zip(queries.split(block_size), outputs.split(block_size), strict=True):
            scores = block @ keys.T
            apply_masked_softmax(scores[None, :, None], torch.empty(len(block), 0, dtype=torch.bool), scale)
            torch.mm(scores, values, out=result)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(_IMPLEMENTATION_NAME, _attend)
AttentionMaskInterface.register(_IMPLEMENTATION_NAME, AttentionMaskInterface()["sdpa"])
