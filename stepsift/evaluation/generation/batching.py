"""Continuous batching: a finished sequence leaves the batch at once, and a pending one replaces it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil
import torch

from stepsift.evaluation.generation.kv_cache import KvCache, estimate_row_bytes
from stepsift.evaluation.generation.prefill import Prefill, forward, iterate_prefills, prefill
from stepsift.evaluation.generation.state import GenerationState, append_next_tokens
from stepsift.modeling.self_check import require_close, run_self_check
from stepsift.modeling.tokenized_trace import ImageInputs

# Rows are nearly free while a step mostly waits for Python: on a GPU, or for a very small model.
_MAX_BATCH_SIZE = 1024
_MIN_CPU_BATCH_SIZE = 64
_CPU_MULTIPLICATIONS_PER_STEP = 500_000_000


class _Batch:
    def __init__(self, model: Any, template: Prefill, capacity: int) -> None:
        self._model = model
        self._cache = KvCache(template.cache, capacity)
        self._position_shifts: list[int] = []

    def add_row(self, prompt: Prefill) -> None:
        self._cache.add_row(prompt)
        self._position_shifts.append(prompt.position_shift)

    def remove_row(self, row: int) -> None:
        """Remove `row`, and move the last row to its index."""
        self._cache.remove_row(row)
        self._position_shifts[row] = self._position_shifts[-1]
        self._position_shifts.pop()

    def decode(self, tokens: list[int]) -> torch.Tensor:
        """Feed each row one token, and return the logits [rows, vocabulary] of the next."""
        device = self._model.device
        positions = np.add(self._cache.lengths, self._position_shifts)
        input_ids, position_ids = torch.tensor(np.stack([tokens, positions]), device=device)[:, :, None]
        output = forward(
            self._model,
            input_ids=input_ids,
            attention_mask=self._cache.extend_mask(device),
            position_ids=position_ids,
            cache=self._cache,
        )
        logits: torch.Tensor = output.logits[:, 0]
        return logits


@torch.inference_mode()
def can_batch(model: Any) -> bool:
    """Return whether a short sequence, batched with a long one, gets the logits that it gets alone."""

    def check() -> None:
        tokens = tuple(np.random.default_rng(0).integers(8, 64, 10).tolist())
        long_prompt, short_prompt = prefill(model, [tokens[3:], tokens[:3]])
        batch = _Batch(model, short_prompt, 2)
        batch.add_row(long_prompt)
        batch.add_row(short_prompt)
        actual = batch.decode([tokens[0], tokens[3]])[1].float()
        expected = model(torch.tensor([tokens[:4]], device=model.device)).logits[0, -1].float()
        tolerance = 1e-3 if model.dtype == torch.float32 else 0.15
        require_close("logits", actual - actual.mean(), expected - expected.mean(), tolerance)

    return run_self_check("continuous batching", check)


@torch.inference_mode()
def generate_batched(
    model: Any, states: list[GenerationState], image_inputs: ImageInputs
) -> Iterator[GenerationState]:
    """Generate until each state is done, and yield the states as they finish."""
    (template,) = prefill(model, [(0, 0)])
    row_bytes = estimate_row_bytes(template.cache, max(state.max_length for state in states))
    max_batch_size = min(len(states), _get_max_batch_size(model))
    capacity = int(np.clip(_get_cache_budget(model.device) // row_bytes, 1, max_batch_size))
    batch = _Batch(model, template, capacity)
    active: list[GenerationState] = []

    def decode_step() -> Iterator[GenerationState]:
        append_next_tokens(active, batch.decode([state.tokens[-1] for state in active]))
        for index in reversed(range(len(active))):
            if active[index].is_done:
                yield active[index]
                batch.remove_row(index)
                active[index] = active[-1]
                active.pop()

    for state, prompt in iterate_prefills(model, states, image_inputs):
        append_next_tokens([state], prompt.logits)
        if state.is_done:
            yield state
            continue
        batch.add_row(prompt)
        active.append(state)
        while len(active) == capacity:
            yield from decode_step()
    while active:
        yield from decode_step()


def _get_max_batch_size(model: Any) -> int:
    if model.device.type == "cuda":
        return _MAX_BATCH_SIZE
    config = model.config.get_text_config()
    # The parameters are estimated, because `parameters()` omits packed weights.
    parameter_count = config.hidden_size * (
        12 * config.num_hidden_layers * config.hidden_size + config.vocab_size
    )
    return min(_MAX_BATCH_SIZE, max(_MIN_CPU_BATCH_SIZE, _CPU_MULTIPLICATIONS_PER_STEP // parameter_count))


def _get_cache_budget(device: torch.device) -> float:
    """Return the bytes that the KV cache may use."""
    if device.type == "cuda":
        return 0.7 * torch.cuda.mem_get_info(device)[0]
    # Free memory varies, and one machine should batch, and therefore round, the same way in every run.
    return 0.25 * psutil.virtual_memory().total
