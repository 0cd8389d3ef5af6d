"""Segmenting and tokenizing a table of traces."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from stepsift import schemas
from stepsift.errors import Rejection
from stepsift.prompt import Prompt
from stepsift.settings.steps import SplitMode
from stepsift.tokenization.encoder import Encoded, Encoder
from stepsift.tokenization.segmentation import split_response


class TokenizedPart(NamedTuple):
    traces: pa.Table
    """The traces that the model accepts."""
    spans: pa.Table
    rejected: pa.Table


def tokenize_traces(traces: pa.Table, encoder: Encoder, mode: SplitMode) -> TokenizedPart:
    """Split each response of `traces` into segments by `mode`, and tokenize its conversation."""
    prompt_texts = traces["prompt"].to_pylist()
    prompts = {text: Prompt.from_json(text) for text in set(prompt_texts)}
    responses = traces["response"].to_pylist()
    segmentations = [
        split_response(response, mode, step_starts)
        for response, step_starts in zip(responses, traces["step_starts"].to_pylist(), strict=True)
    ]
    results = encoder.encode(
        [prompts[text] for text in prompt_texts],
        responses,
        [segmentation.ends for segmentation in segmentations],
    )

    accepted = {row: result for row, result in enumerate(results) if isinstance(result, Encoded)}
    rejections = {row: result for row, result in enumerate(results) if isinstance(result, Rejection)}
    rejected = traces.select(["source", "row", "id"]).take(pa.array(rejections, pa.int64())).to_pydict()
    rejected["reason"] = [rejection.reason for rejection in rejections.values()]
    rejected["detail"] = [rejection.detail for rejection in rejections.values()]
    if rejections:
        traces = traces.take(pa.array(accepted, pa.int64()))
    spans = _build_spans_table(traces, list(accepted.values()), [segmentations[row].mode for row in accepted])
    return TokenizedPart(traces, spans, pa.table(rejected, schemas.REJECTED))


def _build_spans_table(traces: pa.Table, encoded: list[Encoded], modes: list[str]) -> pa.Table:
    tokens = [trace.tokens for trace in encoded]
    columns = {
        "id": traces["id"],
        "question_id": traces["question_id"],
        "key": [_compute_signal_key(trace) for trace in encoded],
        "split": modes,
        "tokens": pa.ListArray.from_arrays(
            _compute_offsets(tokens), np.concatenate([np.empty(0, np.int32), *tokens])
        ),
        "n_prompt": [trace.n_prompt for trace in encoded],
        "images": [trace.images for trace in encoded],
    }
    columns["char_start"], columns["char_end"] = _build_span_arrays([trace.char_ends for trace in encoded])
    columns["token_start"], columns["token_end"] = _build_span_arrays([trace.token_ends for trace in encoded])
    return pa.table(columns, schemas.SPANS)


def _compute_signal_key(trace: Encoded) -> str:
    """Hash all that the scorer sees of a trace. Stored signals are found by this key."""
    layout = f"{trace.n_prompt}{trace.token_ends}{trace.images}"
    return xxhash.xxh3_128_hexdigest(layout.encode() + trace.tokens.tobytes())


def _compute_offsets(rows: Sequence[Any]) -> NDArray[np.int32]:
    return np.cumsum([0, *map(len, rows)], dtype=np.int32)


def _build_span_arrays(ends_by_trace: list[list[int]]) -> tuple[pa.ListArray, pa.ListArray]:
    """Return the starts and the ends of contiguous segments that begin at 0."""
    offsets = _compute_offsets(ends_by_trace)
    ends = np.fromiter(chain.from_iterable(ends_by_trace), np.int32)
    starts = np.roll(ends, 1)
    starts[offsets[:-1]] = 0
    return pa.ListArray.from_arrays(offsets, starts), pa.ListArray.from_arrays(offsets, ends)
