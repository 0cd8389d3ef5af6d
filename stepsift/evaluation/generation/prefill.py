"""The forward passes over prompts that precede generation."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import Cache

from stepsift.evaluation.generation.state import GenerationState
from stepsift.modeling.backbone import build_model_inputs
from stepsift.modeling.tokenized_trace import ImageInputs

_MAX_BATCH_TOKENS = {"cpu": 768, "cuda": 8192}
_MIN_LENGTH_RATIO = 0.8


@dataclass(frozen=True)
class Prefill:
    """A processed prompt: row `index` of `cache`."""

    cache: Cache
    index: int
    length: int
    logits: torch.Tensor
    """[1, vocabulary], for the first token of the response."""
    position_shift: int
    """In some families, an image takes fewer rotary positions than tokens."""


def forward(model: Any, **inputs: Any) -> Any:
    """Call `model` with a cache, and without cuDNN's attention, which builds a plan for each new shape."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return model(**inputs, use_cache=True)


def prefill(
    model: Any,
    prompts: list[tuple[int, ...]],
    images: tuple[str, ...] = (),
    image_inputs: ImageInputs | None = None,
) -> list[Prefill]:
    """Run one forward pass over several text prompts, or over one prompt with images."""
    width = max(map(len, prompts))
    tokens = np.array([(0,) * (width - len(prompt)) + prompt for prompt in prompts])
    inputs = build_model_inputs(model, tokens, images, image_inputs)
    if not images:
        offsets = torch.tensor([[len(prompt) - width] for prompt in prompts], device=model.device)
        positions = offsets + torch.arange(width, device=model.device)
        inputs |= {"attention_mask": positions >= 0, "position_ids": positions.clamp(min=0)}
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        inputs["logits_to_keep"] = 1
    output = forward(model, **inputs)
    rope_deltas = getattr(model.base_model, "rope_deltas", None) if images else None
    position_shift = 0 if rope_deltas is None else int(rope_deltas)
    return [
        Prefill(output.cache, index, len(prompt), output.logits[index, -1:], position_shift)
        for index, prompt in enumerate(prompts)
    ]


def iterate_prefills(
    model: Any, states: list[GenerationState], image_inputs: ImageInputs
) -> Iterator[tuple[GenerationState, Prefill]]:
    """Prefill `states` lazily, longest prompt first. Equal prompts are processed once."""

    def get_sort_key(state: GenerationState) -> tuple[Any, ...]:
        return -len(state.prompt), state.images, state.prompt

    questions = [list(group) for _, group in groupby(sorted(states, key=get_sort_key), get_sort_key)]
    for batch in _batch_by_length(questions, _MAX_BATCH_TOKENS[model.device.type]):
        prefills = prefill(
            model, [question[0].prompt for question in batch], batch[0][0].images, image_inputs
        )
        for question, result in zip(batch, prefills, strict=True):
            yield from ((state, result) for state in question)


def _batch_by_length(
    questions: list[list[GenerationState]], max_tokens: int
) -> Iterator[list[list[GenerationState]]]:
    batch: list[list[GenerationState]] = []
    for question in questions:
        if batch:
            first, width = batch[0][0], len(batch[0][0].prompt)
            is_full = (len(batch) + 1) * width > max_tokens
            is_much_shorter = len(question[0].prompt) < _MIN_LENGTH_RATIO * width
            if is_full or is_much_shorter or first.images or question[0].images:
                yield batch
                batch = []
        batch.append(question)
    yield batch
