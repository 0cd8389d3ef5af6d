"""The segments of one part of the pool, as flat arrays."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stepsift.schemas import OPENING_TOKENS


def flatten_lists(column: pa.ChunkedArray) -> np.ndarray:
    """Concatenate the lists of a column."""
    return pc.list_flatten(column).to_numpy()


def safe_divide(total: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Divide element-wise, with NaN where `count` is 0."""
    return np.divide(total, count, out=np.full(len(total), np.nan), where=count > 0)


@dataclass(frozen=True)
class Segments:
    """Arrays have one entry per segment, except `segment_count`, which has one per trace."""

    segment_count: np.ndarray
    trace_index: np.ndarray
    step_index: np.ndarray
    is_answer: np.ndarray
    token_count: np.ndarray
    signals: pa.Table

    @classmethod
    def from_tables(cls, spans: pa.Table, signals: pa.Table) -> Segments:
        segment_count = pc.list_value_length(spans["token_end"]).to_numpy().astype(np.int64)
        trace_index = np.repeat(np.arange(len(spans)), segment_count)
        step_index = np.arange(len(trace_index)) - (np.cumsum(segment_count) - segment_count)[trace_index]
        is_answer = step_index == segment_count[trace_index] - 1
        token_count = flatten_lists(spans["token_end"]) - flatten_lists(spans["token_start"])
        return cls(segment_count, trace_index, step_index, is_answer, token_count, signals)

    def get_signal(self, name: str, width: int | None = None) -> np.ndarray:
        """Return a signal as [segments], or [segments, width], with NaN for the traces that lack it."""
        values = np.full((len(self.trace_index), *([width] if width else [])), np.nan)
        is_present = self.signals[name].is_valid().to_numpy(zero_copy_only=False)
        values[is_present[self.trace_index]] = flatten_lists(self.signals[name]).reshape(
            -1, *values.shape[1:]
        )
        return values

    def sum_by_trace(self, values: np.ndarray) -> np.ndarray:
        """Return each trace's sum over its segments."""
        return np.bincount(self.trace_index, values, minlength=len(self.segment_count))

    def sum_opening_tokens(self, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the summed log-probability and the number of each segment's first `width` tokens."""
        opening_logp = self.get_signal("opening_logp", OPENING_TOKENS)
        total = opening_logp[:, 0] + np.nansum(opening_logp[:, 1:width], axis=1)
        return total, np.minimum(self.token_count, width)
