"""What all exports share: locating traces, ordering records on disk, and writing JSON Lines, JSON or Parquet."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import batched
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from stepsift.artifacts import Artifacts
from stepsift.data.arrow_types import convert_to_table
from stepsift.data.export.formats import SubsetFeatures
from stepsift.data.sources import build_mismatch_error
from stepsift.data.values import Record
from stepsift.errors import StepsiftError
from stepsift.utils.storage import atomic_write, list_parts, read_table

if TYPE_CHECKING:
    import pandas as pd

SCORES_KEY = "stepsift"
IMAGE_PART_JSON = '{"type":"image"'

_PARQUET_BATCH_SIZE = 2_000


class PartSelection(NamedTuple):
    """The selected traces in one part of `traces.parquet`, in order of rank."""

    path: Path
    row_indices: np.ndarray
    ranks: list[int]

    def read(self, *columns: str) -> pa.Table:
        return read_table(self.path, columns).take(self.row_indices)


def locate_traces(artifacts: Artifacts, ids: Sequence[str]) -> list[PartSelection]:
    """Find the traces with the distinct `ids`. The rank of a trace is its index in `ids`."""
    paths = list_parts(artifacts.traces)
    part_ids = [read_table(path, ["id"])[0].combine_chunks() for path in paths]
    ranks = pc.index_in(pa.chunked_array(part_ids), pa.array(ids, pa.string())).fill_null(-1).to_numpy()
    if np.count_nonzero(ranks >= 0) != len(ids):
        raise build_mismatch_error(artifacts)
    selections = []
    for path, part_ranks in zip(paths, np.split(ranks, np.cumsum(list(map(len, part_ids)))), strict=False):
        if len(row_indices := np.flatnonzero(part_ranks >= 0)):
            row_indices = row_indices[np.argsort(part_ranks[row_indices])]
            selections.append(PartSelection(path, row_indices, part_ranks[row_indices].tolist()))
    return selections


def detect_features(selections: Sequence[PartSelection]) -> SubsetFeatures:
    """Return whether any selected trace has images, tools, loss flags or tool calls."""
    features = SubsetFeatures()
    for selection in selections:
        prompts, responses = selection.read("prompt", "response").columns
        features = SubsetFeatures(
            features.has_images or pc.any(pc.match_substring(prompts, IMAGE_PART_JSON)).as_py(),
            features.has_tools or not pc.all(pc.ends_with(prompts, '"tools":null}')).as_py(),
            features.has_loss_flags or pc.any(pc.match_substring(prompts, '"weight":0}')).as_py(),
            features.has_tool_calls
            or any(
                pc.any(pc.match_substring(texts, "<tool_call>")).as_py() for texts in (prompts, responses)
            ),
        )
    return features


def align_scores(scores: pd.DataFrame, ids: Sequence[str]) -> pa.Table:
    """Return the rows of `scores` for `ids`, in that order, with null for NaN."""
    table = pa.Table.from_pandas(scores, preserve_index=False)
    return table.take(pc.index_in(pa.array(ids, pa.string()), table["id"].cast(pa.string())))


def check_suffix(path: Path) -> None:
    """Refuse an output `path` whose suffix is not that of a supported format."""
    if path.suffix.lower() not in (".jsonl", ".json", ".parquet"):
        raise StepsiftError(f"{path} must end in .jsonl, .json or .parquet.")


class RecordSpool(ExitStack):
    """JSON records in a temporary file in `directory`, added in any order and read in order of rank."""

    def __init__(self, capacity: int, directory: Path | None) -> None:
        super().__init__()
        if directory:
            directory.mkdir(parents=True, exist_ok=True)
        self._file = self.enter_context(TemporaryFile(dir=directory))  # noqa: SIM115
        self._extents = np.zeros((capacity, 2), np.int64)
        self._size = 0

    def add(self, rank: int, text: str) -> None:
        """Store a record. All records must be added before any is read."""
        length = self._file.write(f"{text}\n".encode())
        self._extents[rank] = self._size, length
        self._size += length

    def read_line(self, rank: int) -> bytes:
        """Return the record of `rank` with a line break, or no bytes if there is none."""
        offset, length = self._extents[rank].tolist()
        self._file.seek(offset)
        return self._file.read(length)

    def iterate_lines(self) -> Iterator[bytes]:
        """Yield every record with a line break."""
        return map(self.read_line, np.flatnonzero(self._extents[:, 1]).tolist())

    def write(self, path: Path, schema: pa.Schema | None = None, json_lists: Sequence[str] = ()) -> None:
        """Write the records in the format of the suffix of `path`.

        Without `schema`, Parquet infers its types, and stores the items of the columns `json_lists` as JSON. As
        structs, the arguments of one tool call would gain those of all others.
        """
        with atomic_write(path) as temporary_path:
            if path.suffix.lower() == ".parquet":
                self._write_parquet(temporary_path, schema, json_lists)
                return
            with temporary_path.open("wb") as file:
                file.writelines(
                    self._iterate_array() if path.suffix.lower() == ".json" else self.iterate_lines()
                )

    def _iterate_array(self) -> Iterator[bytes]:
        yield b"[\n"
        for index, line in enumerate(self.iterate_lines()):
            yield b",\n" * bool(index) + line.rstrip()
        yield b"\n]\n"

    def _iterate_batches(self) -> Iterator[list[Record]]:
        for lines in batched(self.iterate_lines(), _PARQUET_BATCH_SIZE):  # noqa: B911
            yield list(map(json.loads, lines))

    def _infer_schema(self, json_lists: Sequence[str]) -> pa.Schema:
        schemas = [pa.schema(dict.fromkeys(json_lists, pa.list_(pa.json_())))]
        for batch in self._iterate_batches():
            schemas.append(pa.schema(pa.array([record | dict.fromkeys(json_lists) for record in batch]).type))
        return pa.unify_schemas(schemas, promote_options="permissive")

    def _write_parquet(self, path: Path, schema: pa.Schema | None, json_lists: Sequence[str]) -> None:
        try:
            schema = self._infer_schema(json_lists) if schema is None else schema
            with pq.ParquetWriter(path, schema, compression="zstd") as writer:
                for batch in self._iterate_batches():
                    writer.write_table(convert_to_table(batch, schema))
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            raise StepsiftError(
                f"Parquet cannot store these records unchanged ({error}). Write the subset as .jsonl."
            ) from error
