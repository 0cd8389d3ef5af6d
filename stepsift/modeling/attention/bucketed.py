"""Differentiable attention over a pack with PyTorch's fused CPU kernel, batched over traces of similar length."""

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from stepsift.modeling.attention.interface import PackAttention
from stepsift.modeling.packing import Pack

_MIN_LENGTH_RATIO = 0.8
"""A trace joins a bucket if it has at least this fraction of the length of the bucket's longest."""


class BucketedAttention:
    """Pads traces on the right, where the causal mask hides the padding, and makes one kernel call per bucket.

    `fallback` takes the layers that need a mask or a soft cap, and bfloat16, in which it is faster.
    """

    def __init__(self, pack: Pack, fallback: PackAttention) -> None:
        buckets: list[list[np.ndarray]] = []
        for indices in sorted(pack.get_runs()[0], key=len, reverse=True):
            if not buckets or len(indices) < _MIN_LENGTH_RATIO * len(buckets[-1][0]):
                buckets.append([])
            buckets[-1].append(indices)
        self._shapes = [(len(bucket), len(bucket[0])) for bucket in buckets]
        padded_indices = np.concatenate(
            [indices.take(np.arange(len(bucket[0])), mode="clip") for bucket in buckets for indices in bucket]
        )
        # Padding repeats a trace's last token, so the first occurrence of a token is never padding.
        first_indices = np.unique(padded_indices, return_index=True)[1]
        self._gather_indices = torch.from_numpy(padded_indices)
        self._scatter_indices = torch.from_numpy(
            np.pad(first_indices, (0, len(pack.tokens) - len(first_indices)))
        )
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
        needs_mask = window is not None and window < self._shapes[0][1]
        if needs_mask or softcap is not None or value.dtype != torch.float32 or value.shape != key.shape:
            return self._fallback(query, key, value, scale, window, softcap)
        sizes = [trace_count * length for trace_count, length in self._shapes]
        gathered = (
            tensor.index_select(0, self._gather_indices).split(sizes) for tensor in (query, key, value)
        )
        outputs = []
        for shape, *tensors in zip(self._shapes, *gathered, strict=True):
            queries, keys, values = (tensor.unflatten(0, shape).transpose(1, 2) for tensor in tensors)
            output = scaled_dot_product_attention(
                queries, keys, values, is_causal=True, scale=scale, enable_gqa=True
            )
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._scatter_indices)
