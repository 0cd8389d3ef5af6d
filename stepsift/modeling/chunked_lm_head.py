"""Per-token values and per-segment gradients from hidden states, without holding all the logits."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch.nn.functional import pad

from stepsift.modeling.kernels.dispatch import exponentiate_logits, sum_rows_by_group
from stepsift.modeling.kernels.linear import build_linear
from stepsift.modeling.lm_head import LmHead

_SEGMENT_CHUNK_SIZE = 128


@dataclass(frozen=True)
class HeadOutput:
    values: np.ndarray
    """[4, rows]: log-probability, entropy, rank and Brier score."""
    gradients: np.ndarray
    """[segments, hidden]"""


class ChunkedLmHead:
    """Applies an LM head to `chunk_size` tokens at a time, in tiles of `tile_size` vocabulary entries."""

    def __init__(self, head: LmHead, chunk_size: int, tile_size: int) -> None:
        weight = head.weight.detach()
        if head.cap is None and weight.dtype != torch.float32:
            # Softmax is invariant to a shift of all logits, but rounding is not: GPT-2's lie near -100, where
            # the spacing of bfloat16 is 0.5.
            sums = torch.stack([tile.float().sum(dim=0) for tile in weight.split(tile_size)])
            weight = weight - (sums.sum(dim=0) / len(weight)).to(weight)
        bias = None if head.bias is None else head.bias.detach()
        self._head = replace(head, weight=weight, bias=bias)
        self._chunk_size = chunk_size
        self._tile_size = tile_size
        tiles = weight.split(tile_size)
        tile_biases = [None] * len(tiles) if bias is None else bias.split(tile_size)
        self._tile_layers = list(map(build_linear, tiles, tile_biases, strict=True))

    def __call__(
        self, hidden: torch.Tensor, rows: np.ndarray, targets: np.ndarray, segment_ids: np.ndarray
    ) -> HeadOutput:
        """Score `targets` as predicted by `hidden[rows]`. `segment_ids` start at 1; 0 means no segment."""
        gradients = hidden.new_zeros(segment_ids.max() + 1, hidden.shape[1], dtype=torch.float32)
        indices = np.pad(np.stack([rows, targets, segment_ids]), [(0, 0), (0, -len(rows) % 32)])
        values, pending = [], []
        for start in range(0, len(rows), self._chunk_size):
            end = start + self._chunk_size
            chunk_values, ids, probability_sums = self._score_chunk(hidden, indices[:, start:end], gradients)
            values.append(chunk_values)
            pending.append((ids, probability_sums))
            # Summing p over a segment before multiplying by W costs one product per segment, not per token.
            if end >= len(rows) or sum(len(ids) for ids, _ in pending) >= _SEGMENT_CHUNK_SIZE:
                ids, probability_sums = (torch.cat(column) for column in zip(*pending, strict=True))
                gradients.index_put_((ids,), (probability_sums @ self._head.weight).float(), accumulate=True)
                pending = []
        return HeadOutput(torch.cat(values, dim=1)[:, : len(rows)].cpu().numpy(), gradients[1:].cpu().numpy())

    def _score_chunk(
        self, hidden: torch.Tensor, indices: np.ndarray, gradients: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Score one chunk, and add its targets' term to `gradients`.

        Returns the values [4, rows], the ids of the chunk's segments, and each segment's sum of p over the
        vocabulary with the targets' entries zeroed. The targets' term is computed separately, in float32, because
        p - 1 loses precision where p is near 1.
        """

        def to_device(array: np.ndarray) -> torch.Tensor:
            return torch.tensor(array, dtype=torch.long).to(hidden.device, non_blocking=True)

        rows, targets, segment_ids = indices
        hidden = hidden.index_select(0, to_device(rows))
        target_ids = to_device(targets)
        target_weights = self._head.weight[target_ids].float()
        # Every tile counts the logits above the target's, so that logit is needed before its own tile runs.
        thresholds = (hidden.float() * target_weights).sum(dim=1)
        if self._head.bias is not None:
            thresholds += self._head.bias[target_ids]

        raw_target_logits = hidden.new_empty(len(rows))
        exp_tiles, statistics = [], []
        for tile_index, tile_layer in enumerate(self._tile_layers):
            logits = tile_layer(hidden)
            tile_rows = np.flatnonzero(targets // self._tile_size == tile_index)
            flat_indices = to_device(tile_rows * logits.shape[1] + targets[tile_rows] % self._tile_size)
            raw_target_logits.index_copy_(0, to_device(tile_rows), logits.take(flat_indices))
            exp_logits, tile_statistics = exponentiate_logits(logits, thresholds, self._head)
            exp_logits.view(-1).index_fill_(0, flat_indices, 0)
            exp_tiles.append(exp_logits)
            statistics.append(tile_statistics)

        tile_maxima, exp_sums, moments, square_sums, counts = torch.stack(statistics, dim=1)  # [tiles, rows]
        max_logit = tile_maxima.amax(dim=0)
        log_normalizer = ((tile_maxima - max_logit).exp() * exp_sums).sum(dim=0).log()
        log_tile_scales = tile_maxima - max_logit - log_normalizer
        tile_scales = log_tile_scales.exp()  # p = tile_scale * exp_logits
        entropy = -(tile_scales * (moments + log_tile_scales * exp_sums)).sum(dim=0)
        target_logits = self._head.transform(raw_target_logits.float())
        logp = target_logits - max_logit - log_normalizer
        # Rounding can put the target's own logit above its threshold.
        rank = 1 + counts.sum(dim=0) - (raw_target_logits.float() > thresholds).float()
        brier = (1 - 2 * logp.exp() + (tile_scales.square() * square_sums).sum(dim=0)).clamp(min=0)

        unique_ids, groups = map(to_device, np.unique(segment_ids, return_inverse=True))
        # Padding limits the number of distinct shapes, since oneDNN builds a kernel for each.
        padded_ids = pad(unique_ids, (0, -len(unique_ids) % 4))
        sum_by_segment = partial(sum_rows_by_group, groups=groups, group_count=len(padded_ids))
        target_term = sum_by_segment(
            target_weights, logp.expm1() * self._head.compute_derivative(target_logits)
        )
        gradients.index_put_((padded_ids,), target_term, accumulate=True)
        return (
            torch.stack([logp, entropy, rank, brier]),
            padded_ids,
            torch.cat(list(map(sum_by_segment, exp_tiles, tile_scales, strict=True)), dim=1),
        )
