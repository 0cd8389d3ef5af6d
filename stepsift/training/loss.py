"""A model's loss on responses and their end-of-turn tokens, without padding and without logits for prompts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from stepsift.modeling.attention.interface import (
    PACKED_ATTENTION,
    PackAttention,
    set_attention_implementation,
    use_pack_attention,
)
from stepsift.modeling.attention.selector import select_training_attention
from stepsift.modeling.attention.training import SHAPE_STEP
from stepsift.modeling.attention.vision import optimize_vision_attention
from stepsift.modeling.backbone import build_model_inputs, compute_hidden_states
from stepsift.modeling.capabilities import get_max_packed_length, supports_packing
from stepsift.modeling.lm_head import LmHead
from stepsift.modeling.loading import get_default_device
from stepsift.modeling.packing import Pack
from stepsift.modeling.self_check import require_close, run_self_check
from stepsift.modeling.tokenized_trace import ImageInputs, TokenizedTrace, build_tokenized_trace
from stepsift.tokenization.encoder import Encoded, Encoder
from stepsift.training.cross_entropy import compute_token_losses, compute_weighted_loss
from stepsift.training.vision import iterate_vision_parameters

_EVALUATION_PACK_TOKENS = 2048


def compute_response_losses(model: Any, encoder: Encoder, encoded: Sequence[Encoded]) -> list[float]:
    """Return each conversation's mean loss over its response and end-of-turn token."""
    traces = [build_tokenized_trace(trace.tokens, trace.n_prompt, trace.images) for trace in encoded]
    loss = ResponseLoss(model, encoder.image_inputs)
    mean_losses = np.zeros(len(traces))
    for indices in loss.plan_passes(traces, _EVALUATION_PACK_TOKENS):
        token_losses = loss.compute_token_losses([traces[index] for index in indices])
        mean_losses[indices] = [float(losses.mean()) for losses in token_losses]
    return list(mean_losses.tolist())


class ResponseLoss(torch.nn.Module):
    """Computes the loss with a chunked head and with packing, each only if it passes a self-check.

    Without the chunked head, the model computes its own logits. Without packing, each trace takes its own pass.
    """

    _keys_to_ignore_on_save = None  # Trainer reads this when a checkpoint omits the frozen weights.

    def __init__(self, model: Any, image_inputs: ImageInputs | None = None) -> None:
        super().__init__()
        self.model = model
        optimize_vision_attention(model)
        text_config = model.config.get_text_config()
        self._image_inputs = image_inputs
        self._attention: PackAttention | None = None
        self._build_attention = select_training_attention(text_config, get_default_device())
        self._native_attention = text_config._attn_implementation
        self._is_checkpointing = False
        self._head = LmHead.from_model(model, model.device)
        self._max_packed_length = 0.0
        if not run_self_check("the chunked loss", partial(self._check_fast_losses, packed=False)):
            self._head = None
        elif run_self_check("packed training", partial(self._check_fast_losses, packed=True)):
            self._max_packed_length = get_max_packed_length(text_config)

    def plan_passes(self, traces: Sequence[TokenizedTrace], pack_tokens: int) -> list[list[int]]:
        """Group the indices of `traces` into forward passes of up to `pack_tokens`, by first-fit decreasing."""
        unpacked, packs = [], []
        capacities: list[int] = []
        for index in sorted(range(len(traces)), key=lambda i: -len(traces[i].tokens)):
            length = len(traces[index].inputs)
            if not self._is_packable(traces[index]):
                unpacked.append([index])
            elif (
                pack_index := next((i for i, free in enumerate(capacities) if free >= length), None)
            ) is None:
                packs.append([index])
                capacities.append(pack_tokens - length)
            else:
                packs[pack_index].append(index)
                capacities[pack_index] -= length
        # Adjacent traces share their common prefix, such as a system prompt.
        return unpacked + [sorted(pack, key=lambda i: traces[i].tokens.tobytes()) for pack in packs]

    def forward(self, traces: list[TokenizedTrace], weight: float) -> torch.Tensor:
        """Return the sum of the token losses of one pass from `plan_passes`, multiplied by `weight`."""
        # Under FSDP all processes must have gradients for the same parameters, whether or not they saw an image.
        vision_parameters = (
            parameter for parameter in iterate_vision_parameters(self.model) if parameter.requires_grad
        )
        zero = 0 * sum(parameter.flatten()[0] for parameter in vision_parameters)
        if self._head is None:
            return self._compute_reference_losses(traces[0]).sum() * weight + zero
        hidden, targets = self._compute_target_states(traces, self._is_packable(traces[0]))
        target_count = sum(len(trace.targets) for trace in traces)
        token_weights = (torch.arange(len(targets), device=targets.device) < target_count) * weight
        return compute_weighted_loss(hidden, targets, token_weights, self._get_current_head()) + zero

    @torch.no_grad()
    def compute_token_losses(self, traces: list[TokenizedTrace]) -> Sequence[torch.Tensor]:
        """Return the token losses of each trace of one pass from `plan_passes`."""
        if self._head is None:
            return [self._compute_reference_losses(traces[0])]
        return self._compute_fast_losses(traces, self._is_packable(traces[0]))

    def set_activation_checkpointing(self, enabled: bool) -> None:
        """Set whether only each layer's input is saved for the backward pass, which takes a third more time."""
        if enabled == self._is_checkpointing or not self.model.supports_gradient_checkpointing:
            return
        self._is_checkpointing = enabled
        recompute = partial(
            checkpoint, use_reentrant=False, context_fn=lambda: (nullcontext(), self._use_attention())
        )
        # The public method would also make the embeddings require gradients, which only reentrant checkpoints need.
        self.model._set_gradient_checkpointing(enabled, recompute)

    def _is_packable(self, trace: TokenizedTrace) -> bool:
        """Many families give images positions and masks of their own, so a trace with images is not packed."""
        return not trace.images and len(trace.inputs) <= self._max_packed_length

    @contextmanager
    def _use_attention(self) -> Iterator[None]:
        if self._attention is None:
            yield
            return
        set_attention_implementation(self.model, PACKED_ATTENTION)
        try:
            with use_pack_attention(self._attention):
                yield
        finally:
            set_attention_implementation(self.model, self._native_attention)

    def _compute_target_states(
        self, traces: list[TokenizedTrace], packed: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the hidden states that predict a target, and the targets. Both are padded by repeating the last."""
        device = self.model.device
        multiple = SHAPE_STEP if device.type == "cpu" else 1
        pack = Pack.from_traces(traces, multiple if packed else 1)
        self._attention = self._build_attention(pack, device) if packed else None
        inputs = build_model_inputs(self.model, pack.tokens[None], traces[0].images, self._image_inputs)
        if packed:
            inputs["position_ids"] = torch.tensor(pack.positions[None], device=device)
        with self._use_attention():
            hidden = compute_hidden_states(self.model, **inputs)[0]
        pairs = np.hstack(
            [
                (indices[trace.n_prompt - 1 :], trace.targets)
                for indices, trace in zip(pack.token_indices, traces, strict=True)
            ]
        )
        rows, targets = torch.tensor(
            np.pad(pairs, ((0, 0), (0, -pairs.shape[1] % multiple)), "edge"), device=device
        )
        return hidden.index_select(0, rows), targets

    def _get_current_head(self) -> LmHead:
        """FSDP replaces a layer's tensors on each pass, and PEFT wraps a layer whose rows it trains."""
        assert self._head is not None
        layer = self.model.get_output_embeddings()
        return replace(self._head, weight=layer.weight, bias=getattr(layer, "original_module", layer).bias)

    def _compute_fast_losses(self, traces: list[TokenizedTrace], packed: bool) -> Sequence[torch.Tensor]:
        target_counts = [len(trace.targets) for trace in traces]
        losses = compute_token_losses(*self._compute_target_states(traces, packed), self._get_current_head())
        return losses[: sum(target_counts)].split(target_counts)

    def _compute_reference_losses(self, trace: TokenizedTrace) -> torch.Tensor:
        self._attention = None
        inputs = build_model_inputs(self.model, trace.inputs[None], trace.images, self._image_inputs)
        logits = self.model(**inputs, use_cache=False).logits[0, trace.n_prompt - 1 :]
        targets = torch.tensor(trace.targets, dtype=torch.long, device=logits.device)
        return torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")

    @torch.no_grad()
    def _check_fast_losses(self, packed: bool) -> None:
        if self._head is None:
            raise NotImplementedError("the head is not a scaled or soft-capped linear layer")
        if packed and not supports_packing(self.model):
            raise NotImplementedError("the model has layers other than full and sliding-window attention")
        tokens = np.random.default_rng(0).integers(8, 64, (2, 17))
        tokens[1, :3] = tokens[0, :3]
        probe = [build_tokenized_trace(row, 2) for row in tokens[: 2 if packed else 1]]
        actual, expected = (
            self._compute_fast_losses(probe, packed)[-1],
            self._compute_reference_losses(probe[-1]),
        )
        require_close("the loss", actual, expected, 1.25e-3 if self.model.dtype == torch.float32 else 0.125)
