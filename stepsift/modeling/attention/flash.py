"""Attention over a pack with PyTorch's variable-length FlashAttention, for CUDA."""

import numpy as np
import torch
from torch.nn.attention.varlen import varlen_attn

from stepsift.modeling.packing import Pack


class FlashAttention:
    """Each run of the pack is one sequence of queries. Its keys include the prefix that it shares.

    FlashAttention aligns the causal mask to the last key, which is where a run's queries are. cuDNN's
    kernel does not, and PyTorch picks it only if the queries and keys are given the same tensor of offsets.
    """

    def __init__(self, pack: Pack, device: torch.device) -> None:
        key_indices, query_ends = pack.get_runs()
        key_lengths = [len(indices) for indices in key_indices]
        self._key_indices = torch.tensor(np.concatenate(key_indices), device=device)
        self._offsets = [
            torch.tensor([0, *ends], dtype=torch.int32, device=device)
            for ends in (query_ends, np.cumsum(key_lengths))
        ]
        self._max_lengths = int(np.diff([0, *query_ends]).max()), max(key_lengths)

    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> torch.Tensor:
        if softcap is not None:
            raise NotImplementedError("varlen_attn does not support soft-capped attention scores")
        output = varlen_attn(
            query,
            key.index_select(0, self._key_indices),
            value.index_select(0, self._key_indices),
            self._offsets[0],
            self._offsets[1],
            *self._max_lengths,
            scale=scale,
            window_size=(-1 if window is None else window - 1, 0),
            enable_gqa=query.shape[1] != key.shape[1],
        )
        assert isinstance(output, torch.Tensor)
        return output
