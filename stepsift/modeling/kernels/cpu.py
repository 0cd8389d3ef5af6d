"""Fused CPU kernels, compiled by Numba.

Between the matrix products PyTorch makes one pass over memory for each operation, which on a CPU adds up to a
third of the time. Numba has no bfloat16, so kernels take its bits, as uint16: the upper half of a float32.
"""

from typing import Any

import numpy as np
import torch
from numba import extending, njit

kernel: Any = njit(
    nogil=True, cache=True, error_model="numpy", fastmath={"reassoc", "contract", "nsz", "arcp"}
)
# Callers omit an intrinsic's first parameter, which its annotations do not express.
intrinsic: Any = extending.intrinsic

LOG2_E = np.float32(np.log2(np.e))
_MIN_BFLOAT16 = np.uint16(0xFF7F)
_ZERO, _ONE = np.float32(0), np.float32(1)
_SHIFT = np.uint32(16)


def is_supported(tensor: torch.Tensor) -> bool:
    """Return whether the bfloat16 kernels accept `tensor`."""
    return tensor.is_cpu and tensor.dtype == torch.bfloat16


def view_bits(tensor: torch.Tensor) -> np.ndarray:
    """Return a uint16 view of a bfloat16 tensor."""
    return tensor.view(torch.uint16).numpy()


@kernel
def _bf16_to_fp32(value: Any) -> Any:
    return np.uint32(np.uint32(value) << _SHIFT).view(np.float32)


@kernel
def fp32_to_bf16(value: Any) -> Any:
    return np.uint16(np.uint32(np.float32(value).view(np.uint32) + np.uint32(0x8000)) >> _SHIFT)


@kernel
def exp2(x: Any) -> Any:
    """Return 2**x for x <= 0, with a relative error below 6e-5, in operations that vectorize. NaN stays NaN."""
    x = np.float32(-100) if x < np.float32(-100) else x
    exponent = np.rint(x)
    f = x - exponent
    c = np.float32
    mantissa = _ONE + f * (c(0.6931472) + f * (c(0.2402265) + f * (c(0.0555041) + f * c(0.0096181))))
    # Adding 2**23 leaves a small integer in the low bits, which the shift moves into the exponent field.
    return mantissa * np.uint32(c(exponent + c(2**23 + 127)).view(np.uint32) << np.uint32(23)).view(
        np.float32
    )


@kernel
def _exp2_fp32(x: Any) -> Any:
    """Like `exp2`, with a relative error below 3e-7."""
    x = np.float32(-100) if x < np.float32(-100) else x
    exponent = np.rint(x)
    f = x - exponent
    c = np.float32
    high_terms = c(0.055504109) + f * (c(0.0096181291) + f * (c(0.0013333558) + f * c(0.0001540353)))
    mantissa = _ONE + f * (c(0.69314718) + f * (c(0.24022651) + f * high_terms))
    return mantissa * np.uint32(c(exponent + c(2**23 + 127)).view(np.uint32) << np.uint32(23)).view(
        np.float32
    )


@kernel
def _to_ordered_int16(value: Any) -> Any:
    """Map a float's bits to an integer with the same order, or back. Integer maxima vectorize."""
    signed = np.int16(value)
    return np.int16(signed ^ np.int16(np.int16(signed >> np.int16(15)) & np.int16(0x7FFF)))


@kernel
def _find_max_bf16(row: np.ndarray) -> Any:
    maximum = np.int16(-32768)
    for column in range(len(row)):
        maximum = max(maximum, _to_ordered_int16(row[column]))
    return _bf16_to_fp32(np.uint16(_to_ordered_int16(maximum)))


@kernel
def _to_ordered_int32(value: Any) -> Any:
    return np.int32(value ^ np.int32(np.int32(value >> np.int32(31)) & np.int32(0x7FFFFFFF)))


@kernel
def _find_max_fp32(row: np.ndarray) -> Any:
    maximum = np.int32(-(2**31))
    for column in range(len(row)):
        maximum = max(maximum, _to_ordered_int32(np.float32(row[column]).view(np.int32)))
    return np.int32(_to_ordered_int32(maximum)).view(np.float32)


@kernel
def exponentiate_bf16(logits: np.ndarray, thresholds: np.ndarray, statistics: np.ndarray) -> None:
    """The kernel of `dispatch.exponentiate_logits`. It overwrites `logits` and fills `statistics` [rows, 5]."""
    for index in range(len(logits)):
        row, threshold = logits[index], thresholds[index]
        max_logit, exp_sum, moment, square_sum, count = _find_max_bf16(row), _ZERO, _ZERO, _ZERO, _ZERO
        for column in range(len(row)):
            logit = _bf16_to_fp32(row[column])
            shifted = logit - max_logit
            e = exp2(shifted * LOG2_E)
            exp_sum += e
            moment += e * shifted
            square_sum += e * e
            count += _ONE if logit > threshold else _ZERO
            row[column] = fp32_to_bf16(e)
        for column, value in enumerate((max_logit, exp_sum, moment, square_sum, count)):
            statistics[index, column] = value


@kernel
def exponentiate_fp32(logits: np.ndarray, thresholds: np.ndarray, statistics: np.ndarray) -> None:
    """Like `exponentiate_bf16`, for float32 logits."""
    for index in range(len(logits)):
        row, threshold = logits[index], thresholds[index]
        max_logit, exp_sum, moment, square_sum, count = _find_max_fp32(row), _ZERO, _ZERO, _ZERO, _ZERO
        for column in range(len(row)):
            logit = row[column]
            shifted = logit - max_logit
            e = _exp2_fp32(shifted * LOG2_E)
            exp_sum += e
            moment += e * shifted
            square_sum += e * e
            count += _ONE if logit > threshold else _ZERO
            row[column] = e
        for column, value in enumerate((max_logit, exp_sum, moment, square_sum, count)):
            statistics[index, column] = value


@kernel
def sum_rows_by_group(rows: np.ndarray, weights: np.ndarray, groups: np.ndarray, sums: np.ndarray) -> None:
    """Set sums[group] = Σ weight · row, over the rows of each group."""
    totals = np.zeros(sums.shape, np.float32)
    for index in range(len(rows)):
        group, weight = groups[index], weights[index]
        for column in range(rows.shape[1]):
            totals[group, column] += weight * _bf16_to_fp32(rows[index, column])
    for group in range(len(sums)):
        for column in range(sums.shape[1]):
            sums[group, column] = fp32_to_bf16(totals[group, column])


@kernel
def apply_masked_softmax(scores: np.ndarray, is_masked: np.ndarray, scale: float) -> None:
    """The kernel of `dispatch.apply_masked_softmax`."""
    head_count, query_count, group_size, key_count = scores.shape
    factor = np.float32(scale) * LOG2_E
    weights = np.empty(key_count, np.float32)
    for head in range(head_count):
        for query in range(query_count):
            mask = is_masked[query]
            for member in range(group_size):
                row = scores[head, query, member]
                tail = row[key_count - len(mask) :]
                for column in range(len(mask)):
                    tail[column] = _MIN_BFLOAT16 if mask[column] else tail[column]
                max_score, total = _find_max_bf16(row), _ZERO
                for column in range(key_count):
                    weights[column] = exp2((_bf16_to_fp32(row[column]) - max_score) * factor)
                    total += weights[column]
                inverse_total = _ONE / total
                for column in range(key_count):
                    row[column] = fp32_to_bf16(weights[column] * inverse_total)


@kernel
def apply_rms_norm(rows: np.ndarray, gain: np.ndarray, epsilon: float, output: np.ndarray) -> None:
    width = len(gain)
    for index in range(len(rows)):
        square_sum = _ZERO
        for column in range(width):
            square_sum += _bf16_to_fp32(rows[index, column]) ** 2
        factor = np.float32(1 / np.sqrt(square_sum / width + epsilon))
        for column in range(width):
            output[index, column] = fp32_to_bf16(_bf16_to_fp32(rows[index, column]) * factor * gain[column])


@kernel
def apply_rotary(states: np.ndarray, cos: np.ndarray, sin: np.ndarray, output: np.ndarray) -> None:
    """The kernel of `dispatch.apply_rotary`."""
    token_count, head_count, dim = states.shape
    half = dim // 2
    rotated = np.empty(dim, np.uint16)
    for token in range(token_count):
        for head in range(head_count):
            for column in range(half):
                rotated[column] = states[token, head, half + column] ^ np.uint16(0x8000)
                rotated[half + column] = states[token, head, column]
            for column in range(dim):
                output[token, head, column] = fp32_to_bf16(
                    _bf16_to_fp32(states[token, head, column]) * _bf16_to_fp32(cos[token, column])
                    + _bf16_to_fp32(rotated[column]) * _bf16_to_fp32(sin[token, column])
                )
