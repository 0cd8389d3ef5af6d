"""The three scoring backends: packed (the fastest), padded, and the reference, which works for any model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch.nn.functional import embedding_bag

from stepsift.modeling.attention.interface import use_pack_attention
from stepsift.modeling.attention.selector import AttentionBackend
from stepsift.modeling.backbone import build_model_inputs, compute_hidden_states
from stepsift.modeling.chunked_lm_head import ChunkedLmHead
from stepsift.modeling.packing import Pack, plan_packed_batches, plan_padded_batches
from stepsift.modeling.reference import compute_reference_scores
from stepsift.modeling.tokenized_trace import ImageInputs, TokenizedTrace, TokenScores


class ScoringBackend(Protocol):
    @property
    def model(self) -> Any: ...

    @property
    def description(self) -> str: ...

    def plan_batches(
        self, traces: list[TokenizedTrace], target_tokens: int, max_tokens: int
    ) -> Iterator[list[int]]:
        """Yield the indices of the traces in each batch."""

    def score_batch(self, batch: list[TokenizedTrace]) -> list[TokenScores]: ...


@dataclass(frozen=True)
class PackedBackend:
    """No padding, and shared prefixes computed once. Tokens must interact only through attention."""

    model: Any
    image_inputs: ImageInputs | None
    head: ChunkedLmHead
    attention: AttentionBackend

    @property
    def description(self) -> str:
        return f"packed, shared prompts, {self.attention.name} attention, tiled head"

    def plan_batches(
        self, traces: list[TokenizedTrace], target_tokens: int, max_tokens: int
    ) -> Iterator[list[int]]:
        return plan_packed_batches(traces, target_tokens, max_tokens)

    @torch.no_grad()
    def score_batch(self, batch: list[TokenizedTrace]) -> list[TokenScores]:
        pack, attention = self.attention.prepare_batch(batch, self.model.device)
        inputs = build_model_inputs(self.model, pack.tokens[None], batch[0].images, self.image_inputs)
        with use_pack_attention(attention):
            position_ids = self._build_position_ids(pack, inputs)
            hidden = compute_hidden_states(self.model, **inputs, position_ids=position_ids)
        return _score_hidden_states(self.head, hidden[0], batch, pack.token_indices)

    def _build_position_ids(self, pack: Pack, inputs: dict[str, Any]) -> torch.Tensor:
        positions = torch.tensor(pack.positions, device=self.model.device)[None]
        if "image_grid_thw" not in inputs or not hasattr(self.model.base_model, "get_rope_index"):
            return positions
        # Qwen-VL gives each image token a time, a row and a column. Text continues from the largest of them.
        positions = positions.repeat(3, 1, 1)
        for indices in pack.token_indices:
            trace_inputs = {name: inputs[name][:, indices] for name in ("input_ids", "mm_token_type_ids")}
            positions[:, :, indices], _ = self.model.base_model.get_rope_index(
                **trace_inputs, image_grid_thw=inputs["image_grid_thw"]
            )
        return positions


@dataclass(frozen=True)
class PaddedBackend:
    """One row per trace. Padding is on the right, where it affects no causal layer of any kind."""

    model: Any
    image_inputs: ImageInputs | None
    head: ChunkedLmHead
    description = "padded, the model's own attention, tiled head"

    def plan_batches(
        self, traces: list[TokenizedTrace], target_tokens: int, max_tokens: int
    ) -> Iterator[list[int]]:
        return plan_padded_batches(traces, target_tokens)

    @torch.no_grad()
    def score_batch(self, batch: list[TokenizedTrace]) -> list[TokenScores]:
        width = max(len(trace.inputs) for trace in batch)
        tokens = np.stack([np.pad(trace.inputs, (0, width - len(trace.inputs))) for trace in batch])
        inputs = build_model_inputs(self.model, tokens, batch[0].images, self.image_inputs)
        hidden = compute_hidden_states(self.model, **inputs)
        token_indices = [row * width + np.arange(len(trace.inputs)) for row, trace in enumerate(batch)]
        return _score_hidden_states(self.head, hidden.flatten(0, 1), batch, token_indices)


@dataclass(frozen=True)
class ReferenceBackend:
    model: Any
    image_inputs: ImageInputs | None
    description = "reference, one trace at a time with the model's own head"

    def plan_batches(
        self, traces: list[TokenizedTrace], target_tokens: int, max_tokens: int
    ) -> Iterator[list[int]]:
        return ([index] for index in range(len(traces)))

    def score_batch(self, batch: list[TokenizedTrace]) -> list[TokenScores]:
        return [compute_reference_scores(self.model, trace, self.image_inputs) for trace in batch]


def _score_hidden_states(
    head: ChunkedLmHead, hidden: torch.Tensor, batch: list[TokenizedTrace], token_indices: list[np.ndarray]
) -> list[TokenScores]:
    """`hidden` is [tokens, hidden], and `token_indices` holds each trace's rows in it."""
    segment_offsets = np.cumsum([0, *(len(trace.segment_ends) for trace in batch)])
    prompt_rows, response_rows, segment_ids = [], [], []
    for trace, indices, offset in zip(batch, token_indices, segment_offsets, strict=False):
        prompt_rows.append(indices[: trace.n_prompt])
        response_rows.append(indices[trace.n_prompt - 1 :])
        lengths = trace.segment_ends - trace.segment_starts
        # The end-of-turn token is in no segment.
        segment_ids += [offset + 1 + np.arange(len(lengths)).repeat(lengths), [0]]
    targets = np.concatenate([trace.targets for trace in batch])
    embeddings = _average_rows(hidden, prompt_rows)
    output = head(hidden, np.concatenate(response_rows), targets, np.concatenate(segment_ids))
    row_offsets = np.cumsum([len(rows) for rows in response_rows[:-1]], dtype=int)
    return list(
        map(
            TokenScores.from_token_values,
            np.split(output.values, row_offsets, axis=1),
            np.split(output.gradients, segment_offsets[1:-1]),
            embeddings.float().cpu().numpy(),
            strict=True,
        )
    )


def _average_rows(hidden: torch.Tensor, row_groups: list[np.ndarray]) -> torch.Tensor:
    rows, offsets = (
        torch.tensor(array, dtype=torch.long).to(hidden.device, non_blocking=True)
        for array in (np.concatenate(row_groups), np.cumsum([0, *map(len, row_groups[:-1])]))
    )
    return embedding_bag(rows, hidden, offsets, mode="mean")
