"""Attention over a pack as one bfloat16 CPU kernel, which gathers no keys and builds no mask.

A pack is a prefix tree in depth-first order. So keys are stored by position, and each trace overwrites only
those after the prefix that it shares with the preceding trace.
"""

from typing import Any

import numpy as np
import torch

from stepsift.modeling.kernels.cpu import LOG2_E, exp2, fp32_to_bf16, intrinsic, kernel, view_bits
from stepsift.modeling.kernels.dot_product import COLUMNS, ROWS, multiply_tile
from stepsift.modeling.packing import Pack

# Queries that use a tile of keys while it is in the L1 cache.
_QUERY_BLOCK_SIZE = 4 * ROWS
_VALUE_CHUNK_SIZE = 2 * COLUMNS
_MASKED_SCORE = np.float32(-3e38)


class StreamedAttention:
    def __init__(self, pack: Pack) -> None:
        key_indices, ends = pack.get_runs()
        self._runs = np.column_stack([[0, *ends[:-1]], ends, list(map(len, key_indices))])

    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> torch.Tensor:
        if softcap is not None or key.shape[-1] % COLUMNS or value.shape != key.shape:
            raise NotImplementedError(
                f"the kernel needs a head size that is a multiple of {COLUMNS}, and no soft cap"
            )
        output = query.new_zeros(query.shape)
        inputs = (view_bits(tensor.contiguous()) for tensor in (query, key, value))
        _attend(*inputs, self._runs, np.float32(scale) * LOG2_E, window or len(key), view_bits(output))
        return output


@kernel
def _attend(query: Any, key: Any, value: Any, runs: Any, factor: Any, window: int, output: Any) -> None:
    """`runs` has a row for each run of the pack: its start, its end, and the length of its trace."""
    dim, group_size = key.shape[2], query.shape[1] // key.shape[1]
    capacity = (runs[:, 2].max() // COLUMNS + 1) * COLUMNS
    # One transposed tile for every COLUMNS positions.
    keys = _allocate_aligned(capacity // COLUMNS * dim // 2, 2 * COLUMNS)
    values = _allocate_aligned(capacity // 2, 2 * dim)
    queries = _allocate_aligned(_QUERY_BLOCK_SIZE, dim)
    sums = _allocate_aligned(_QUERY_BLOCK_SIZE, 2 * dim).view(np.float32)
    # A little wider than needed, so that rows do not compete for the same cache lines.
    weights = _allocate_aligned(_QUERY_BLOCK_SIZE, capacity + 32)
    scores = _allocate_aligned(_QUERY_BLOCK_SIZE, 2 * capacity + 32).view(np.float32)
    inverse_totals = np.empty(_QUERY_BLOCK_SIZE, np.float32)
    # A head is too short for a vectorized loop of 16-bit steps.
    query_words, query_block = query.view(np.uint64), queries.view(np.uint64)
    for head in range(key.shape[1]):
        for begin, end, length in runs:
            shift = length - end  # position = token + shift
            _store_keys_and_values(key, value, head, begin, end, shift, keys, values)
            # The query heads that share a key head are consecutive rows.
            for start in range(begin * group_size, end * group_size, _QUERY_BLOCK_SIZE):
                count = min(_QUERY_BLOCK_SIZE, end * group_size - start)
                for row in range(count):
                    token, member = divmod(start + row, group_size)
                    for word in range(np.uint64(dim // 4)):
                        query_block[row, word] = query_words[token, head * group_size + member, word]
                first = max(0, start // group_size + shift + 1 - window) // COLUMNS * COLUMNS
                key_end = (start + count - 1) // group_size + shift + 1
                last = (key_end + COLUMNS - 1) // COLUMNS * COLUMNS
                _compute_scores(queries, keys, count, first, key_end, scores)
                for row in range(count):
                    visible_end = (start + row) // group_size + shift + 1
                    inverse_totals[row] = _softmax(
                        scores, weights, row, first, last, visible_end - window, visible_end, factor
                    )
                _sum_values(weights, values, count, first, key_end, sums)
                for row in range(count):
                    token, member = divmod(start + row, group_size)
                    for column in range(dim):
                        output[token, head * group_size + member, column] = fp32_to_bf16(
                            sums[row, column] * inverse_totals[row]
                        )


@kernel
def _store_keys_and_values(
    key: Any, value: Any, head: int, begin: int, end: int, shift: int, keys: Any, values: Any
) -> None:
    """Copy one head of a range of tokens to their positions, laid out as `multiply_tile` reads its right operand."""
    dim = key.shape[2]
    key_pairs, tile_pairs, value_pairs = key.view(np.uint32), keys.view(np.uint32), values.view(np.uint32)
    for token in range(begin, end):
        position = token + shift
        tile = position // COLUMNS * dim // 2
        for pair in range(np.uint64(dim // 2)):
            tile_pairs[np.uint64(tile) + pair, position % COLUMNS] = key_pairs[token, head, pair]
        if position % 2:
            for column in range(np.uint64(dim)):
                even_value = value_pairs[position // 2, column] & np.uint32(0xFFFF)
                value_pairs[position // 2, column] = even_value | np.uint32(
                    value[token, head, column]
                ) << np.uint32(16)
        else:
            for column in range(np.uint64(dim)):
                value_pairs[position // 2, column] = value[token, head, column]


@kernel
def _compute_scores(queries: Any, keys: Any, count: int, first: int, key_end: int, scores: Any) -> None:
    """scores = queries @ keys, for `count` rows and the positions from `first` to `key_end`."""
    pairs = queries.shape[1] // 2
    for tile in range(first, key_end, COLUMNS):
        for row in range(0, count, ROWS):
            multiply_tile(
                queries, keys, scores, (row, 0, tile // COLUMNS * pairs, 0, row, tile), pairs, False
            )


@kernel
def _sum_values(weights: Any, values: Any, count: int, first: int, key_end: int, sums: Any) -> None:
    """sums = weights @ values, for `count` rows and the positions from `first` to `key_end`."""
    for chunk in range(first, key_end, _VALUE_CHUNK_SIZE):
        pairs = (min(_VALUE_CHUNK_SIZE, key_end - chunk) + 1) // 2
        for row in range(0, count, ROWS):
            for column in range(0, sums.shape[1], COLUMNS):
                origins = row, chunk, chunk // 2, 2 * column, row, column
                multiply_tile(weights, values, sums, origins, pairs, chunk > first)


@kernel
def _softmax(
    scores: Any, weights: Any, row: int, first: int, last: int, low: int, high: int, factor: Any
) -> Any:
    """Exponentiate a row's columns from `first` to `last`, masking those outside low:high. Return 1 / sum.

    Indices are unsigned, or Numba would check each for wrapping around, and the loops would not vectorize.
    """
    max_score, total = _MASKED_SCORE, np.float32(0)
    for column in range(np.uint64(first), np.uint64(last)):
        is_visible = (np.int32(low) <= np.int32(column)) & (np.int32(column) < np.int32(high))
        score = scores[row, column]
        scores[row, column] = score = score if is_visible else _MASKED_SCORE
        max_score = _maximum(max_score, score)
    for column in range(np.uint64(first), np.uint64(last)):
        weight = exp2((scores[row, column] - max_score) * factor)
        total += weight
        weights[row, column] = fp32_to_bf16(weight)
    return np.float32(1) / total


@intrinsic
def _maximum(_: Any, left: Any, right: Any) -> Any:
    """A maximum that vectorizes. It may ignore NaN, which the exponentials then propagate."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        greater = builder.fcmp_ordered(">", *arguments, flags=("nnan", "nsz"))
        return builder.select(greater, *arguments, flags=("nnan", "nsz"))

    return left(left, right), generate_code


@kernel
def _allocate_aligned(rows: int, columns: int) -> Any:
    """Zeroed 16-bit words that start on a cache line, so that no vector straddles two."""
    words = np.zeros(rows * columns + 32, np.uint16)
    start = -np.int64(words.ctypes.data) % 64 // 2
    return words[start : start + rows * columns].reshape(rows, columns)
