"""Splits the traces that need scoring into shards: the units that are distributed, saved and resumed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from stepsift.modeling.loading import get_weights_size
from stepsift.schemas import SPANS
from stepsift.scoring.signals import SCORED_COLUMNS

IMAGE_TOKEN_COST = 16
"""The relative cost of a prompt token of a trace with images. A vision encoder processes many patches per token."""

_SCHEMA = pa.schema([SPANS.field(name) for name in SCORED_COLUMNS])


def get_tokens_per_shard(model_directory: Path, on_gpu: bool) -> int:
    """Return the shard size that takes about 15 seconds on one core, or on a recent GPU."""
    weight_bytes_times_tokens, max_tokens = (5e15, 2_000_000) if on_gpu else (5e12, 50_000)
    return min(int(weight_bytes_times_tokens / get_weights_size(model_directory)), max_tokens)


@dataclass(frozen=True)
class Shards:
    """The traces are spilled to one file, so that a shard can hold a question's candidates from several parts."""

    spill_path: Path
    locations: list[np.ndarray]
    """For each shard, the [batch, row] of its traces in the spill file."""
    trace_count: int

    @classmethod
    def from_spans(cls, spans: Iterable[pa.Table], spill_path: Path, tokens_per_shard: int) -> Shards:
        """Write `spans` to `spill_path`, and group their rows by question.

        A shard closes at the first question that fills it, so after a crash the remaining shards are the same.
        """
        frames = []
        with pa.ipc.new_file(spill_path, _SCHEMA) as writer:
            batches = (batch for table in spans for batch in table.to_batches() if len(batch))
            for batch_index, batch in enumerate(batches):
                writer.write_batch(batch.select(SCORED_COLUMNS))
                frame = batch.select(["question_id", "key", "n_prompt"]).to_pandas()
                frame["n_response"] = pc.list_value_length(batch["tokens"]).to_numpy() - frame["n_prompt"]
                frame["n_prompt"] *= np.where(
                    pc.list_value_length(batch["images"]).to_numpy(), IMAGE_TOKEN_COST, 1
                )
                frames.append(frame.assign(batch=batch_index, row=np.arange(len(frame))))
        if not frames:
            return cls(spill_path, [], 0)
        traces = pd.concat(frames).sort_values(["question_id", "key"])
        question_starts = traces["question_id"] != traces["question_id"].shift()
        costs = zip(traces["n_prompt"], traces["n_response"], question_starts, strict=True)
        boundaries, shard_cost = [], 0
        for index, (prompt_cost, response_cost, starts_question) in enumerate(costs):
            # A boundary inside a question recomputes its prompt, so the responses must outweigh that cost.
            if shard_cost >= (tokens_per_shard if starts_question else 2 * (tokens_per_shard + prompt_cost)):
                boundaries.append(index)
                shard_cost = 0
            shard_cost += response_cost + (prompt_cost if starts_question or not shard_cost else 0)
        return cls(spill_path, np.split(traces[["batch", "row"]].to_numpy(), boundaries), len(traces))

    def __len__(self) -> int:
        return len(self.locations)

    def __iter__(self) -> Iterator[pa.Table]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> pa.Table:
        batch_indices, rows = self.locations[index].T
        with pa.memory_map(str(self.spill_path)) as source:
            reader = pa.ipc.open_file(source)
            batches = [
                reader.get_batch(batch_index).take(rows[batch_indices == batch_index])
                for batch_index in np.unique(batch_indices)
            ]
        return pa.Table.from_batches(batches).sort_by("key")
