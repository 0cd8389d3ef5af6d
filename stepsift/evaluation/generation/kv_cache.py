"""A KV cache to which rows are added, and from which they are removed, during generation.

All rows end in the same column, as in a left-padded batch. So the model's own attention, masks and sliding
windows apply unchanged.
"""

from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

from stepsift.evaluation.generation.prefill import Prefill

_SPARE_COLUMNS = 64


class _AttentionRows(DynamicLayer):
    """Keys and values [rows, heads, columns, dim] with spare columns, so that a step copies nothing."""

    def __init__(self, template: Any, capacity: int) -> None:
        super().__init__()
        self.is_initialized = True
        self._buffers = [
            states.new_zeros(capacity, states.shape[1], 0, states.shape[3])
            for states in (template.keys, template.values)
        ]
        self._row_count = self._start = self._end = 0

    def copy_row(self, row: int, layer: Any, index: int, length: int) -> None:
        self._row_count = row + 1
        if length > self._end:
            self._reallocate(length)
        self._start = min(self._start, self._end - length)
        for buffer, states in zip(self._buffers, (layer.keys, layer.values), strict=True):
            # A sliding layer stores only its window, and the mask hides the columns before it.
            window = states[index, :, -length:]
            buffer[row, :, self._end - window.shape[1] : self._end] = window

    def remove_row(self, row: int, max_length: int) -> None:
        self._row_count -= 1
        self._start = self._end - max_length
        for buffer in self._buffers:
            buffer[row, :, self._start : self._end] = buffer[self._row_count, :, self._start : self._end]

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any) -> Any:
        if self._end == self._buffers[0].shape[2]:
            self._reallocate(self._end - self._start)
        for buffer, states in zip(self._buffers, (key_states, value_states), strict=True):
            buffer[: self._row_count, :, self._end] = states[:, :, 0]
        self._end += 1
        return tuple(buffer[: self._row_count, :, self._start : self._end] for buffer in self._buffers)

    def get_seq_length(self) -> int:
        return self._end - self._start

    def _reallocate(self, end: int) -> None:
        used_columns = self._end - self._start
        for index, old in enumerate(self._buffers):
            new = old.new_zeros(*old.shape[:2], end + _SPARE_COLUMNS, old.shape[3])
            new[: self._row_count, :, end - used_columns : end] = old[
                : self._row_count, :, self._start : self._end
            ]
            self._buffers[index] = new
        self._start, self._end = end - used_columns, end


class _RecurrentRows(LinearAttentionLayer):
    """The states of a linear-attention or convolution layer, which have one size at any length."""

    def __init__(self, template: Any, capacity: int) -> None:
        vars(self).update({name: _remove_all_rows(value) for name, value in vars(template).items()})
        self.cumulative_length_linear = template.cumulative_length_linear.clone()

    def copy_row(self, row: int, layer: Any, index: int, length: int) -> None:
        for kind in ("conv_states", "recurrent_states"):
            states = getattr(self, kind)
            for name, state in getattr(layer, kind).items():
                if state is not None:
                    states[name] = torch.cat([states[name], state[index, None]])

    def remove_row(self, row: int, max_length: int) -> None:
        for states in (self.conv_states, self.recurrent_states):
            for name, state in states.items():
                if state is not None:
                    state[row] = state[-1]
                    states[name] = state[:-1]


def _remove_all_rows(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {name: state[:0] if isinstance(state, torch.Tensor) else state for name, state in value.items()}


_LAYER_TYPES: dict[type, type[_AttentionRows] | type[_RecurrentRows]] = {
    DynamicLayer: _AttentionRows,
    DynamicSlidingWindowLayer: _AttentionRows,
    LinearAttentionLayer: _RecurrentRows,
}


class KvCache(Cache):
    """Raises KeyError for a model with another kind of layer."""

    layers: Any

    def __init__(self, template: Cache, capacity: int) -> None:
        super().__init__(layers=[_LAYER_TYPES[type(layer)](layer, capacity) for layer in template.layers])
        self.lengths: list[int] = []

    def add_row(self, prompt: Prefill) -> None:
        for rows, layer in zip(self.layers, prompt.cache.layers, strict=True):
            rows.copy_row(len(self.lengths), layer, prompt.index, prompt.length)
        self.lengths.append(prompt.length)

    def remove_row(self, row: int) -> None:
        self.lengths[row] = self.lengths[-1]
        self.lengths.pop()
        for layer in self.layers:
            layer.remove_row(row, max(self.lengths, default=0))

    def extend_mask(self, device: torch.device) -> torch.Tensor:
        """Count one more token in each row, and return the mask [rows, columns] that includes it."""
        self.lengths = [length + 1 for length in self.lengths]
        distance_from_end = torch.arange(max(self.lengths), 0, -1, device=device)
        return distance_from_end <= torch.tensor(self.lengths, device=device)[:, None]


def estimate_row_bytes(template: Cache, length: int) -> int:
    """Estimate the memory of a row of `length` tokens."""
    total = 0
    layer: Any
    for layer in template.layers:
        if hasattr(layer, "keys"):
            total += sum(states[:, :, 0].nbytes for states in (layer.keys, layer.values)) * (
                length + _SPARE_COLUMNS
            )
        else:
            states = (*layer.conv_states.values(), *layer.recurrent_states.values())
            total += sum(state.nbytes for state in states if state is not None)
    return total
