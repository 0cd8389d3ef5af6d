"""Attention over a pack, with gradients."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from stepsift.modeling.attention.flash import FlashAttention
from stepsift.modeling.capabilities import list_layer_configs
from stepsift.modeling.packing import Pack, round_up
from stepsift.modeling.self_check import require_close, run_self_check
from stepsift.modeling.tokenized_trace import build_tokenized_trace

SHAPE_STEP = 32
"""Sizes on a CPU are multiples of this, since oneDNN builds a kernel for every shape."""
_QUERY_CHUNK_SIZE = 256
_MAX_KEYS_WITHOUT_RECOMPUTE = 512


@dataclass(frozen=True)
class _Layout:
    """The token indices of the pack's runs, concatenated, with every run padded to a multiple of `SHAPE_STEP`."""

    queries: torch.Tensor
    query_counts: list[int]
    keys: torch.Tensor
    key_counts: list[int]
    positions: list[np.ndarray]
    """The positions of every run's queries. The positions of its keys count from 0."""
    output_indices: torch.Tensor


class TrainingAttention:
    """FlashAttention on a GPU. Elsewhere plain matrix products, which outperform the CPU's fused kernel in bfloat16."""

    def __init__(self, pack: Pack, device: torch.device, flash: bool) -> None:
        self._pack = pack
        self._device = device
        self._allows_flash = flash

    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> torch.Tensor:
        # Under autocast, rotary positions turn queries and keys to float32.
        query, key = query.to(value.dtype), key.to(value.dtype)
        if self._allows_flash and query.is_cuda and value.dtype == torch.bfloat16 and softcap is None:
            return self._flash(query, key, value, scale, window, softcap)
        layout = self._layout
        key_heads = key.shape[1]
        queries = (
            query.index_select(0, layout.queries).unflatten(1, (key_heads, -1)).split(layout.query_counts)
        )
        keys, values = (
            tensor.index_select(0, layout.keys).split(layout.key_counts) for tensor in (key * scale, value)
        )
        outputs = []
        for *tensors, positions in zip(queries, keys, values, layout.positions, strict=True):
            run_queries, run_keys, run_values = (tensor.transpose(0, 1).contiguous() for tensor in tensors)
            for chunk_index, block in enumerate(run_queries.split(_QUERY_CHUNK_SIZE, dim=1)):
                chunk_positions = positions[chunk_index * _QUERY_CHUNK_SIZE :][:_QUERY_CHUNK_SIZE]
                arguments = (block, run_keys, run_values, chunk_positions, window, softcap)
                # Keeping the weights of all blocks for the backward pass would take memory quadratic in length.
                is_long = chunk_positions[-1] >= _MAX_KEYS_WITHOUT_RECOMPUTE
                outputs.append(
                    checkpoint(_attend, *arguments, use_reentrant=False) if is_long else _attend(*arguments)
                )
        return torch.cat(outputs).flatten(1, 2).index_select(0, layout.output_indices)

    @cached_property
    def _flash(self) -> FlashAttention:
        return FlashAttention(self._pack, self._device)

    @cached_property
    def _layout(self) -> _Layout:
        key_indices, ends = self._pack.get_runs()
        keys = [_pad_indices(indices) for indices in key_indices]
        query_indices = [np.arange(start, end) for start, end in zip([0, *ends], ends, strict=False)]
        queries = [_pad_indices(indices) for indices in query_indices]
        all_queries = np.concatenate(queries)
        first_occurrences = np.unique(all_queries, return_index=True)[1]
        output_indices = np.pad(first_occurrences, (0, len(self._pack.tokens) - len(first_occurrences)))
        return _Layout(
            torch.tensor(all_queries, device=self._device),
            [len(indices) for indices in queries],
            torch.tensor(np.concatenate(keys), device=self._device),
            [len(indices) for indices in keys],
            [self._pack.positions[indices] for indices in queries],
            torch.tensor(output_indices, device=self._device),
        )


def check_flash_gradients(config: Any, device: torch.device) -> bool:
    """Return whether FlashAttention gives the gradients of the plain products, for the head shape of `config`."""
    if device.type != "cuda":
        return False
    pack = Pack.from_traces([build_tokenized_trace(np.array([0, 1, *[token] * 20]), 1) for token in (2, 3)])

    def compute_gradients(shapes: tuple[tuple[int, int], ...], flash: bool) -> torch.Tensor:
        generator = torch.Generator().manual_seed(0)
        inputs = [
            torch.randn(len(pack.tokens), *shape, generator=generator)
            .to(device, torch.bfloat16)
            .requires_grad_()
            for shape in shapes
        ]
        query, key, value = inputs
        output = TrainingAttention(pack, device, flash)(
            query, key, value, query.shape[-1] ** -0.5, None, None
        )
        gradients = torch.autograd.grad(output.float().square().sum(), inputs)
        return torch.cat([gradient.flatten() for gradient in gradients])

    @torch.enable_grad()
    def check_gradients() -> None:
        for shapes in {tuple(get_attention_shapes(layer)) for layer in list_layer_configs(config)}:
            require_close(
                "the gradient", compute_gradients(shapes, True), compute_gradients(shapes, False), 0.05
            )

    return run_self_check("FlashAttention for training", check_gradients)


def get_attention_shapes(config: Any) -> list[tuple[int, int]]:
    """Return the head count and the head size of the queries, the keys and the values of a layer's `config`."""
    head_count = config.num_attention_heads
    if getattr(config, "qk_nope_head_dim", None):
        # In multi-head latent attention (DeepSeek-V2 and V3), `head_dim` is only the rotary part of a head.
        key_size = config.qk_nope_head_dim + config.qk_rope_head_dim
        return [(head_count, key_size), (head_count, key_size), (head_count, config.v_head_dim)]
    key_head_count = getattr(config, "num_key_value_heads", None) or head_count
    head_size = getattr(config, "head_dim", None) or config.hidden_size // head_count
    return [(head_count, head_size), (key_head_count, head_size), (key_head_count, head_size)]


def _pad_indices(indices: np.ndarray) -> np.ndarray:
    return np.pad(indices, (0, round_up(len(indices), SHAPE_STEP) - len(indices)), mode="edge")


def _attend(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    positions: np.ndarray,
    window: int | None,
    softcap: float | None,
) -> torch.Tensor:
    """Map queries [key heads, n, group, dim] at `positions` of a sequence to [n, key heads, group, dim]."""
    start = 0 if window is None else max(0, positions[0] - window + 1) // SHAPE_STEP * SHAPE_STEP
    end = round_up(positions[-1] + 1, SHAPE_STEP)
    scores = queries.flatten(1, 2) @ keys[:, start:end].mT
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    distance = torch.tensor(positions).to(keys.device)[:, None] - torch.arange(start, end, device=keys.device)
    is_masked = distance < 0 if window is None else (distance < 0) | (distance >= window)
    bias = scores.new_zeros(is_masked.shape).masked_fill_(is_masked, -torch.inf)
    weights = (scores.unflatten(1, queries.shape[1:3]) + bias[:, None]).softmax(dim=-1).flatten(1, 2)
    return (weights @ values[:, start:end]).unflatten(1, queries.shape[1:3]).transpose(0, 1)
