"""Generation with a model in this process."""

import copy
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import psutil
import torch
from transformers import GenerationConfig, LogitsProcessorList

from stepsift.evaluation.generation.batching import can_batch, generate_batched
from stepsift.evaluation.generation.request import Completion, Request
from stepsift.evaluation.generation.state import GenerationState, append_next_tokens
from stepsift.modeling.allocator import configure_allocator
from stepsift.modeling.attention.vision import optimize_vision_attention
from stepsift.modeling.backbone import build_model_inputs
from stepsift.modeling.capabilities import get_max_packed_length
from stepsift.modeling.kernels.linear import PackedLinear, is_packable
from stepsift.modeling.tokenized_trace import ImageInputs
from stepsift.tokenization.encoder import Encoder

logger = logging.getLogger(__name__)


def generate_locally(model: Any, encoder: Encoder, requests: Sequence[Request]) -> Iterator[Completion]:
    """Yield one completion for each request, as they finish. The model's sampling defaults do not apply."""
    stop_ids = frozenset(encoder.stop_ids)
    states = [GenerationState(request, stop_ids) for request in requests]
    for state in generate_tokens(model, states, encoder.image_inputs):
        text = encoder.decode_response(state.tokens)
        yield Completion(state.request.key, text, len(state.tokens), state.has_stopped)


def generate_tokens(
    model: Any, states: list[GenerationState], image_inputs: ImageInputs
) -> Iterator[GenerationState]:
    """Generate until each state is done, and yield the states as they finish."""
    if not states:
        return
    configure_allocator()
    optimize_vision_attention(model)
    if max(state.max_length for state in states) > get_max_packed_length(model.config.get_text_config()):
        logger.info("Not using continuous batching: the model's position encoding depends on the length.")
    else:
        for candidate in (_pack_linear_weights(model), model):
            if candidate is not None and can_batch(candidate):
                yield from generate_batched(candidate, states, image_inputs)
                return
    yield from (_generate_unbatched(model, state, image_inputs) for state in states)


def _pack_linear_weights(model: Any) -> Any:
    """Return a copy with weights in the CPU's matmul layout, or None if that is not faster or does not fit."""
    weights = list(model.parameters())
    weight_bytes = sum(weight.nbytes for weight in weights)
    if not is_packable(weights[0]) or weight_bytes > psutil.virtual_memory().total / 8:
        return None
    packed_model = copy.deepcopy(model, {id(weight): weight for weight in weights})
    for parent in [packed_model, *packed_model.get_decoder().modules()]:
        for name, layer in list(parent.named_children()):
            if type(layer) is torch.nn.Linear:
                setattr(parent, name, PackedLinear(layer.weight, layer.bias))
    return packed_model


def _generate_unbatched(model: Any, state: GenerationState, image_inputs: ImageInputs) -> GenerationState:
    """Generate with the model's own `generate`, which supports every kind of cache."""

    def force_next_token(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        forced_logits = torch.full_like(logits, -torch.inf)
        forced_logits[0, append_next_tokens([state], logits)] = 0
        return forced_logits

    inputs = build_model_inputs(model, np.array([state.prompt]), state.images, image_inputs)
    stop_ids = sorted(state.stop_ids)
    original_config = model.generation_config
    model.generation_config = GenerationConfig(eos_token_id=stop_ids, pad_token_id=stop_ids[0])
    try:
        model.generate(
            **inputs,
            attention_mask=torch.ones_like(inputs["input_ids"]),
            max_new_tokens=state.request.max_new_tokens,
            logits_processor=LogitsProcessorList([force_next_token]),
        )
    finally:
        model.generation_config = original_config
    return state
