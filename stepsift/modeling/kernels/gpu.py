"""Fused GPU kernels for contiguous bfloat16 rows, compiled by Triton.

Each replaces several PyTorch operations that would each make a pass over memory, most of them in float32.
`dispatch` documents their arguments.
"""

from typing import Any

import torch
import triton
import triton.language as tl

_VALUES_PER_PROGRAM = 4096
_VALUES_PER_WARP = 1024


def exponentiate_logits(logits: torch.Tensor, thresholds: torch.Tensor) -> torch.Tensor:
    """Overwrite `logits` with their exponentials, and return the statistics [5, rows]."""
    row_count, width = logits.shape
    statistics = logits.new_empty(row_count, 5, dtype=torch.float32)
    _launch(_exponentiate_kernel, row_count, (1, width), logits, thresholds.contiguous(), statistics, width)
    return statistics.T


def apply_rms_norm(rows: torch.Tensor, gain: torch.Tensor, epsilon: float, output: torch.Tensor) -> None:
    row_count, width = rows.shape
    block_rows = max(1, _VALUES_PER_PROGRAM // triton.next_power_of_2(width))
    program_count = triton.cdiv(row_count, block_rows)
    _launch(
        _rms_norm_kernel, program_count, (block_rows, width), rows, gain, epsilon, output, row_count, width
    )


def apply_rotary(states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, output: torch.Tensor) -> None:
    token_count, head_count, dim = states.shape
    _launch(
        _rotary_kernel, token_count, (head_count, dim // 2), states, cos, sin, output, head_count, dim // 2
    )


def apply_silu_gate(gates: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Multiply `values` by silu(`gates`), in place."""
    count = values.numel()
    program_count = triton.cdiv(count, _VALUES_PER_PROGRAM)
    _launch(_silu_gate_kernel, program_count, (1, _VALUES_PER_PROGRAM), gates, values, count)
    return values


def _launch(kernel: Any, program_count: int, block_shape: tuple[int, int], *arguments: Any) -> None:
    block_rows, block_columns = map(triton.next_power_of_2, block_shape)
    warp_count = min(max(block_rows * block_columns // _VALUES_PER_WARP, 4), 16)
    # Triton launches on the current device, whichever device holds the tensors.
    with torch.cuda.device(arguments[0].device):
        kernel[program_count,](*arguments, block_rows, block_columns, num_warps=warp_count)


@triton.jit
def _exponentiate_kernel(
    logits: tl.tensor,
    thresholds: tl.tensor,
    statistics: tl.tensor,
    width: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, block_columns)
    mask = column < width
    z = tl.load(logits + row * width + column, mask, -float("inf")).to(tl.float32)
    max_logit = tl.max(z)
    e = tl.exp(z - max_logit)
    tl.store(logits + row * width + column, e, mask)
    tl.store(statistics + 5 * row, max_logit)
    tl.store(statistics + 5 * row + 1, tl.sum(e))
    tl.store(statistics + 5 * row + 2, tl.sum(tl.where(mask, e * (z - max_logit), 0)))
    tl.store(statistics + 5 * row + 3, tl.sum(e * e))
    tl.store(statistics + 5 * row + 4, tl.sum((z > tl.load(thresholds + row)).to(tl.float32)))


@triton.jit(do_not_specialize=["row_count"])
def _rms_norm_kernel(
    states: tl.tensor,
    gain: tl.tensor,
    epsilon: tl.tensor,
    output: tl.tensor,
    row_count: tl.tensor,
    width: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * block_rows + tl.arange(0, block_rows)[:, None]
    column = tl.arange(0, block_columns)[None, :]
    mask = (row < row_count) & (column < width)
    x = tl.load(states + row * width + column, mask, 0).to(tl.float32)
    factor = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / width + epsilon)
    tl.store(output + row * width + column, x * factor * tl.load(gain + column, column < width), mask)


@triton.jit
def _rotary_kernel(
    states: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    output: tl.tensor,
    head_count: tl.constexpr,
    half: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head, column = tl.arange(0, block_rows)[:, None], tl.arange(0, block_columns)[None, :]
    mask = (head < head_count) & (column < half)
    offset, angle = (token * head_count + head) * 2 * half + column, token * 2 * half + column
    first = tl.load(states + offset, mask).to(tl.float32)
    second = tl.load(states + offset + half, mask).to(tl.float32)
    angle_mask = column < half
    rotated = first * tl.load(cos + angle, angle_mask) - second * tl.load(sin + angle, angle_mask)
    tl.store(output + offset, rotated, mask)
    rotated = second * tl.load(cos + angle + half, angle_mask) + first * tl.load(
        sin + angle + half, angle_mask
    )
    tl.store(output + offset + half, rotated, mask)


@triton.jit
def _silu_gate_kernel(
    gates: tl.tensor,
    values: tl.tensor,
    count: tl.tensor,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
) -> None:
    offset = tl.program_id(0).to(tl.int64) * block_columns + tl.arange(0, block_columns)
    mask = offset < count
    x = tl.load(gates + offset, mask).to(tl.float32)
    tl.store(values + offset, x * tl.sigmoid(x) * tl.load(values + offset, mask), mask)
