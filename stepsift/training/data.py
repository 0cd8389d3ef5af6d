"""The traces that a model trains on, encoded into a memory-mapped file, since an arm may hold millions."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stepsift.errors import Rejection
from stepsift.modeling.tokenized_trace import TokenizedTrace, build_tokenized_trace
from stepsift.prompt import Prompt
from stepsift.settings.training import TrainingConfig
from stepsift.utils.storage import atomic_write, read_table

if TYPE_CHECKING:
    from stepsift.tokenization.encoder import Encoder

_ENCODED_FIELDS = {"tokens": pa.list_(pa.int32()), "n_prompt": pa.int32(), "images": pa.list_(pa.string())}
_SCHEMA = pa.schema({"id": pa.string(), **_ENCODED_FIELDS})
_TRACE_CHUNK_SIZE = 512


def read_rows_by_id(part: Path, ids: pa.ChunkedArray, columns: list[str] | None = None) -> pa.Table:
    """Read the rows of the Parquet file `part` whose id is in `ids`."""
    table = read_table(part, columns)
    # Narrowed first, so that the hash table holds only this part's ids.
    present_ids = ids.filter(pc.is_in(ids, table["id"]))
    return table.filter(pc.is_in(table["id"], present_ids))


def encode_traces(tables: Iterable[pa.Table], encoder: Encoder, output_path: Path) -> Counter[str]:
    """Write the traces that the model accepts as a `TrainingSet` file. Return the rejections, counted by reason."""
    rejection_counts: Counter[str] = Counter()
    with atomic_write(output_path) as temporary_path, pa.ipc.new_file(temporary_path, _SCHEMA) as writer:
        for batch in (batch for table in tables for batch in table.to_batches(_TRACE_CHUNK_SIZE)):
            prompts = [Prompt.from_json(text) for text in batch["prompt"].to_pylist()]
            results = encoder.encode(prompts, batch["response"].to_pylist())
            rows = []
            for trace_id, result in zip(batch["id"].to_pylist(), results, strict=True):
                if isinstance(result, Rejection):
                    rejection_counts[result.reason] += 1
                else:
                    rows.append({"id": trace_id} | {name: getattr(result, name) for name in _ENCODED_FIELDS})
            writer.write_table(pa.Table.from_pylist(rows, _SCHEMA))
    return rejection_counts


class TrainingSet:
    """The file that `encode_traces` wrote."""

    def __init__(self, path: Path) -> None:
        self._table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
        self.lengths: np.ndarray = pc.list_value_length(self._table["tokens"]).to_numpy()

    def __len__(self) -> int:
        return len(self._table)

    def count_response_tokens(self) -> int:
        """Count response tokens as scores and token budgets do: without the end-of-turn tokens."""
        return int((self.lengths - self._table["n_prompt"].to_numpy() - 1).sum())

    def list_token_ids(self) -> list[int]:
        """List the distinct tokens of all traces."""
        token_ids: list[int] = pc.unique(pc.list_flatten(self._table["tokens"])).to_pylist()
        return token_ids

    def shuffle_rows(self, row_count: int, seed: int) -> np.ndarray:
        """Return `row_count` row indices, epoch after epoch. They depend on the ids, not on their stored order."""
        rows_by_id = pc.sort_indices(self._table["id"]).to_numpy()
        generator = np.random.default_rng(seed % 2**32)
        epochs = [generator.permutation(rows_by_id) for _ in range(-(-row_count // len(self)))]
        return np.concatenate(epochs)[:row_count]

    def get_traces(self, rows: np.ndarray) -> list[TokenizedTrace]:
        """Return the traces at the indices `rows`."""
        tokens, n_prompt, images = (self._table[name] for name in _ENCODED_FIELDS)
        return [
            build_tokenized_trace(tokens[row].values.to_numpy(), n_prompt[row].as_py(), images[row].as_py())
            for row in rows.tolist()
        ]


def plan_step_bounds(trace_count: int, config: TrainingConfig) -> np.ndarray:
    """Return the offset in the shuffled rows at which each optimizer step starts, and the total row count last."""
    if config.max_steps is not None:
        # Batches continue across epochs, so that arms of any size see equally many traces.
        return np.arange(config.max_steps + 1) * config.batch_size
    row_count = max(1, round(config.epochs * trace_count))
    return np.append(np.flatnonzero(np.arange(row_count) % trace_count % config.batch_size == 0), row_count)


class StepBatches:
    """The traces of each optimizer step. Every process sees all of them, so a step is the same for any number."""

    def __init__(self, data: TrainingSet, config: TrainingConfig, seed: int) -> None:
        self._data = data
        self._bounds = plan_step_bounds(len(data), config)
        self._rows = data.shuffle_rows(int(self._bounds[-1]), seed)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, step: int) -> list[TokenizedTrace]:
        return self._data.get_traces(self._rows[self._bounds[step] : self._bounds[step + 1]])
