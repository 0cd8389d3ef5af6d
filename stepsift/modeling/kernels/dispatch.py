"""The operations between the matrix products, dispatched to each device's kernel. They may overwrite their input."""

import logging
from functools import cache
from importlib import import_module
from typing import Any

import torch

from stepsift.modeling.kernels import cpu
from stepsift.modeling.kernels.cpu import view_bits
from stepsift.modeling.lm_head import LmHead
from stepsift.modeling.self_check import require_close, run_self_check

_GPU_MODULE = "stepsift.modeling.kernels.gpu"
_STATISTICS = ("max logit", "sum of exponentials", "first moment", "sum of squares", "count above threshold")


def has_kernels(tensor: torch.Tensor) -> bool:
    """Return whether the bfloat16 kernels can run on the device and the dtype of `tensor`."""
    return cpu.is_supported(tensor) or (
        tensor.is_cuda and tensor.dtype == torch.bfloat16 and bool(load_gpu_kernels())
    )


@cache
def load_gpu_kernels() -> Any:
    """Return the module of Triton kernels, or None if they fail their self-check.

    Triton needs a C compiler, and PyTorch includes it only on Linux. `layer_replacement` checks the other kernels.
    """

    def check_kernels() -> None:
        logits = (3 * torch.randn(8, 100, generator=torch.Generator().manual_seed(0))).to(
            "cuda", torch.bfloat16
        )
        thresholds = logits[:, 0].float()
        expected_exponentials, expected = exponentiate_with_torch(logits, thresholds, LmHead(logits, None))
        actual = import_module(_GPU_MODULE).exponentiate_logits(logits, thresholds)
        require_close("exponentials", logits, expected_exponentials, 0.01)
        for name, actual_row, expected_row in zip(_STATISTICS, actual, expected, strict=True):
            require_close(name, actual_row, expected_row, 1e-3, scale=1.0)

    return (
        import_module(_GPU_MODULE)
        if run_self_check("Triton kernels", check_kernels, logging.WARNING)
        else None
    )


def apply_rms_norm(rows: torch.Tensor, gain: torch.Tensor, epsilon: float) -> torch.Tensor:
    """Return the RMS norm of contiguous `rows`, times the float32 `gain`. Requires `has_kernels(rows)`."""
    output = torch.empty_like(rows)
    if rows.is_cuda:
        load_gpu_kernels().apply_rms_norm(rows, gain, epsilon, output)
    else:
        cpu.apply_rms_norm(view_bits(rows), gain.numpy(), epsilon, view_bits(output))
    return output


def apply_rotary(states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Apply rotary embeddings to `states` [tokens, heads, dim], pairing entry i with entry i + dim / 2.

    Requires `has_kernels(states)`.
    """
    inputs = [tensor.contiguous() for tensor in (states, cos, sin)]
    output = torch.empty_like(inputs[0])
    if states.is_cuda:
        load_gpu_kernels().apply_rotary(*inputs, output)
    else:
        cpu.apply_rotary(*map(view_bits, inputs), view_bits(output))
    return output


def exponentiate_logits(
    logits: torch.Tensor, thresholds: torch.Tensor, head: LmHead
) -> tuple[torch.Tensor, torch.Tensor]:
    """Exponentiate a tile of `logits` [rows, columns], and reduce each row to its softmax statistics.

    With z = head.transform(logits) and e = exp(z - max z), this returns e · dz/dlogits, and a float32 tensor
    [5, rows]: max z, Σe, Σe·(z - max z), Σe², and the number of `logits` above the row's float32 threshold.
    """
    if head.is_plain and logits.is_cpu:
        statistics = torch.empty(len(logits), len(_STATISTICS))
        if logits.dtype == torch.bfloat16:
            cpu.exponentiate_bf16(view_bits(logits), thresholds.numpy(), statistics.numpy())
        else:
            cpu.exponentiate_fp32(logits.numpy(), thresholds.numpy(), statistics.numpy())
        return logits, statistics.T
    if head.is_plain and has_kernels(logits):
        return logits, load_gpu_kernels().exponentiate_logits(logits, thresholds)
    return exponentiate_with_torch(logits, thresholds, head)


def exponentiate_with_torch(
    logits: torch.Tensor, thresholds: torch.Tensor, head: LmHead
) -> tuple[torch.Tensor, torch.Tensor]:
    """Compute `exponentiate_logits` with PyTorch operations, for any head and device. `logits` is not modified."""
    raw_logits = logits.float()
    count = (raw_logits > thresholds[:, None]).sum(dim=1, dtype=torch.float32)
    z = head.transform(raw_logits)
    max_logit = z.amax(dim=1)
    shifted = z - max_logit[:, None]
    e = shifted.exp()
    square_sum = torch.linalg.vector_norm(e, dim=1).square()
    statistics = torch.stack([max_logit, e.sum(dim=1), shifted.mul_(e).sum(dim=1), square_sum, count])
    return (e if head.is_plain else e * head.compute_derivative(z)).to(logits.dtype), statistics


def sum_rows_by_group(
    rows: torch.Tensor, weights: torch.Tensor, groups: torch.Tensor, group_count: int
) -> torch.Tensor:
    """Return the weighted sum of the `rows` in each group, as [group_count, columns]."""
    if cpu.is_supported(rows):
        sums = rows.new_empty(group_count, rows.shape[1])
        cpu.sum_rows_by_group(view_bits(rows), weights.numpy(), groups.numpy(), view_bits(sums))
        return sums
    is_member = torch.arange(group_count, device=rows.device)[:, None] == groups
    return (is_member * weights).to(rows.dtype) @ rows


def apply_masked_softmax(scores: torch.Tensor, is_masked: torch.Tensor, scale: float) -> None:
    """Replace `scores` [heads, queries, group, keys] by their softmax.

    `is_masked` [queries, n] covers the last n keys.
    """
    if cpu.is_supported(scores):
        cpu.apply_masked_softmax(view_bits(scores), is_masked.numpy(), scale)
    else:
        scores[..., scores.shape[-1] - is_masked.shape[1] :].masked_fill_(is_masked[:, None], -torch.inf)
        torch.softmax(scores.mul_(scale), dim=-1, out=scores)
