"""Attention over a pack as plain matrix products, a block of queries at a time.

Unlike PyTorch's fused CPU attention, it skips shared prefixes and uses any available bfloat16 instructions.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch

from stepsift.modeling.kernels.dispatch import apply_masked_softmax
from stepsift.modeling.packing import Pack, round_up

# Query-key pairs in one product: their scores, for all heads, should stay in a core's cache.
_MAX_PAIRS_PER_PRODUCT = 80_000


def choose_block_size(max_length: int) -> int:
    """Return the number of queries per block. Small blocks compute fewer masked scores; large ones run faster."""
    return 32 if max_length < 768 else 64 if max_length < 3072 else 128


@dataclass(frozen=True)
class _Product:
    """Query blocks with the same number of keys, computed as one batched product."""

    keys: torch.Tensor  # [blocks * width], indices in the pack
    is_masked: torch.Tensor  # [blocks * block, n]


@dataclass(frozen=True)
class _Plan:
    products: list[_Product]
    order: torch.Tensor
    """Permutes rows from (token, key head) order to (product, key head, token) order."""
    inverse: torch.Tensor


class BlockedAttention:
    def __init__(self, pack: Pack, block_size: int) -> None:
        self._pack = pack
        self._block_size = block_size
        self._plans: dict[tuple[int | None, int], _Plan] = {}

    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> torch.Tensor:
        token_count, head_count, dim = key.shape
        group_size = query.shape[1] // head_count
        if (window, head_count) not in self._plans:
            self._plans[window, head_count] = self._build_plan(window, head_count, query.device)
        plan = self._plans[window, head_count]
        # The query heads that share a key head become extra rows of one product.
        queries = (
            query.reshape(token_count * head_count, -1)
            .index_select(0, plan.order)
            .view(-1, self._block_size * group_size, dim)
        )
        key, value = key.transpose(0, 1).contiguous(), value.transpose(0, 1).contiguous()
        output = queries.new_empty(*queries.shape[:2], value.shape[-1])
        end = 0
        for product in plan.products:
            count = head_count * len(product.is_masked) // self._block_size
            start, end = end, end + count
            keys, values = (
                tensor.index_select(1, product.keys).view(count, -1, tensor.shape[-1])
                for tensor in (key, value)
            )
            scores = torch.bmm(queries[start:end], keys.mT)
            if softcap is not None:
                scores.mul_(scale / softcap).tanh_()
            apply_masked_softmax(
                scores.view(head_count, -1, group_size, scores.shape[-1]), product.is_masked, softcap or scale
            )
            torch.bmm(scores, values, out=output[start:end])
        return (
            output.view(token_count * head_count, -1)
            .index_select(0, plan.inverse)
            .view(token_count, head_count * group_size, -1)
        )

    def _build_plan(self, window: int | None, head_count: int, device: torch.device) -> _Plan:
        by_shape = defaultdict(list)
        for block in np.arange(len(self._pack.tokens)).reshape(-1, self._block_size):
            keys, is_masked = self._find_visible_keys(block, window)
            by_shape[len(keys), is_masked.shape[1]].append((block, keys, is_masked))
        products, order = [], []
        for (width, _), blocks in by_shape.items():
            step = max(1, _MAX_PAIRS_PER_PRODUCT // (width * self._block_size))
            for start in range(0, len(blocks), step):
                queries, keys, is_masked = map(
                    np.concatenate, zip(*blocks[start : start + step], strict=True)
                )
                products.append(
                    _Product(torch.tensor(keys, device=device), torch.tensor(is_masked, device=device))
                )
                order.append((queries * head_count + np.arange(head_count)[:, None]).ravel())
        rows = torch.tensor(np.concatenate(order), device=device)
        return _Plan(products, rows, rows.argsort())

    def _find_visible_keys(self, block: np.ndarray, window: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the keys visible to any query of `block`, those visible to all first, and the mask of the others."""
        subtree_ends, positions = self._pack.subtree_ends, self._pack.positions
        start, end = block[0], block[-1] + 1
        window_size = window or len(subtree_ends)
        keys = np.flatnonzero(
            (subtree_ends[:end] > start) & (positions[:end] > positions[block].min() - window_size)
        )
        is_common = (
            (keys < start)
            & (subtree_ends[keys] >= end)
            & (positions[keys] > positions[block].max() - window_size)
        )
        # At most eight widths for each doubling, since oneDNN keeps a kernel of megabytes for each shape.
        width = round_up(len(keys), 32 if len(keys) <= 512 else max(128, 2 ** (len(keys).bit_length() - 4)))
        unmasked_count = 0 if width <= 512 else is_common.sum() // 128 * 128
        padded = np.pad(
            np.concatenate([keys[is_common], keys[~is_common]]), (0, width - len(keys)), mode="edge"
        )
        maskable_keys, queries = padded[unmasked_count:], block[:, None]
        is_masked = (
            (maskable_keys > queries)
            | (subtree_ends[maskable_keys] <= queries)
            | (positions[queries] - positions[maskable_keys] >= window_size)
        )
        is_masked[:, len(keys) - unmasked_count :] = True
        return padded, is_masked
