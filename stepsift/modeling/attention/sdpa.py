"""Attention over a pack of long traces with PyTorch's fused CPU kernel, one trace at a time."""

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from stepsift.modeling.attention.interface import PackAttention
from stepsift.modeling.packing import Pack

# Below this length, blocked attention is as fast.
_MIN_LENGTH = 1024
# The kernel cannot skip the queries of a shared prefix. They may take at most this fraction of its work.
_MAX_REPEATED_FRACTION = 0.25


def is_fast(dtype: torch.dtype) -> bool:
    """Return whether the CPU kernel is fast in `dtype`. In bfloat16 it uses AMX, but not AVX-512's dot products."""
    return dtype == torch.float32 or bool(torch.cpu._is_amx_tile_supported())


def is_faster_than_blocked(pack: Pack) -> bool:
    """Return whether the traces of `pack` are long, and share only short prefixes."""
    key_indices, ends = pack.get_runs()
    lengths = np.array(list(map(len, key_indices)), float)
    shared = lengths - np.diff([0, *ends])
    pair_count = lengths @ lengths
    return bool(
        pair_count >= _MIN_LENGTH * lengths.sum() and shared @ shared <= _MAX_REPEATED_FRACTION * pair_count
    )


class SdpaAttention:
    """`fallback` handles the layers that would need a mask, or that the kernel would run unfused."""

    def __init__(self, pack: Pack, fallback: PackAttention) -> None:
        key_indices, ends = pack.get_runs()
        # A slice gives a view, which spares the longest traces a copy of their queries, keys and values.
        self._runs = [
            (slice(start, end) if len(indices) == end - start else torch.tensor(indices), start, end)
            for indices, start, end in zip(key_indices, [0, *ends], ends, strict=False)
        ]
        self._max_length = max(map(len, key_indices))
        self._fallback = fallback

    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> torch.Tensor:
        if softcap is not None or (window or self._max_length) < self._max_length or value.shape != key.shape:
            return self._fallback(query, key, value, scale, window, softcap)
        output = query.new_zeros(query.shape)
        for indices, start, end in self._runs:
            queries, keys, values = (tensor[indices].transpose(0, 1)[None] for tensor in (query, key, value))
            attended = scaled_dot_product_attention(
                queries, keys, values, is_causal=True, scale=scale, enable_gqa=True
            )
            output[start:end] = attended[0, :, start - end :].transpose(0, 1)
        return output
