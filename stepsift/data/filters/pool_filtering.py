"""Applying filters and deduplication to the parts of a parsed pool."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stepsift import schemas
from stepsift.data.arrow_types import build_table
from stepsift.data.filters import deduplication
from stepsift.data.filters.trace_filters import TraceFilter
from stepsift.utils.console import track_progress
from stepsift.utils.part_cache import PartCache
from stepsift.utils.storage import atomic_write, compute_digest, link_file, read_table, write_table

_REJECTIONS_SCHEMA = pa.schema({"index": pa.int64(), "reason": pa.string(), "detail": pa.string()})
_INDEX_COLUMNS = ["id", "source", "row"]
_CACHED_TABLE = "table.parquet"


class FilteredPool:
    """The traces of `parts`, and the reasons for which some are rejected. A trace keeps its first reason."""

    def __init__(self, parts: Sequence[Path], cache: PartCache) -> None:
        self._parts = parts
        self._cache = cache
        tables = [read_table(part, _INDEX_COLUMNS) for part in parts]
        self._starts: list[int] = np.cumsum([0, *map(len, tables)]).tolist()
        self._traces = pa.concat_tables(tables or [schemas.TRACES.empty_table().select(_INDEX_COLUMNS)])
        self._rejections: dict[int, tuple[str, str]] = {}
        """The reason and detail, by the trace's index among all parts."""

    def apply_filter(self, trace_filter: TraceFilter) -> None:
        """Reject the traces that `trace_filter` rejects, reusing its results for unchanged parts."""

        def filter_part(part: Path, directory: Path) -> None:
            rejections = trace_filter.find_rejections(read_table(part, trace_filter.columns))
            rows = [(index, rejection.reason, rejection.detail) for index, rejection in rejections.items()]
            write_table(build_table(rows, _REJECTIONS_SCHEMA), directory / _CACHED_TABLE)

        with track_progress("Filtering the pool", len(self._parts)) as advance:
            for part, start in zip(self._parts, self._starts, strict=False):
                key = compute_digest(part.stem, trace_filter.cache_key)
                entry = self._cache.get_or_compute(key, partial(filter_part, part))
                for row in read_table(entry / _CACHED_TABLE).to_pylist():
                    self._rejections.setdefault(start + row["index"], (row["reason"], row["detail"]))
                advance(1)

    def reject_whole_questions(self) -> None:
        """Extend each rejection so far to the other traces with the same `question_id`."""
        if not self._rejections:
            return
        question_ids = pa.concat_tables(read_table(part, ["question_id"]) for part in self._parts)[0]
        rejections = list(self._rejections.values())
        matches = (
            pc.index_in(question_ids, question_ids.take(list(self._rejections))).fill_null(-1).to_numpy()
        )
        for index in np.flatnonzero(matches >= 0).tolist():
            self._rejections.setdefault(index, rejections[matches[index]])

    def reject_duplicates(self) -> None:
        """Reject each trace with the id of an earlier one that is not rejected."""
        indices = self._get_remaining_indices()
        originals = deduplication.find_first_occurrences(self._get_ids()[indices])
        self._reject_copies(indices, originals, "duplicate", "repeats")

    def reject_near_duplicates(self, min_similarity: float) -> None:
        """Of traces whose questions and responses both have `min_similarity`, reject all but one."""
        if not len(indices := self._get_remaining_indices()):
            return
        signatures = []
        with track_progress("Finding near duplicates", len(self._parts)) as advance:
            for part in self._parts:
                signatures.append(deduplication.compute_signatures(read_table(part, ["prompt", "response"])))
                advance(1)
        originals = deduplication.find_representatives(
            self._get_ids()[indices], np.concatenate(signatures)[indices], min_similarity
        )
        self._reject_copies(indices, originals, "near_duplicate", "nearly repeats")

    def build_rejected_table(self) -> pa.Table:
        """Return the rejected traces as a table of `schemas.REJECTED`."""
        rows = [(index, *rejection) for index, rejection in sorted(self._rejections.items())]
        rejections = build_table(rows, _REJECTIONS_SCHEMA)
        table = self._traces.take(rejections["index"])
        for name in ("reason", "detail"):
            table = table.append_column(name, rejections[name])
        return table.select(schemas.REJECTED.names)

    def write_parts(self, output_directory: Path) -> None:
        """Write the traces that are not rejected. A part without rejections is linked, not copied."""

        def reduce_part(part: Path, rejected_rows: NDArray[np.int64], directory: Path) -> None:
            table = read_table(part)
            write_table(
                table.take(np.delete(np.arange(len(table)), rejected_rows)), directory / _CACHED_TABLE
            )

        rejected_indices = np.array(sorted(self._rejections), np.int64)
        with atomic_write(output_directory) as temporary_path:
            temporary_path.mkdir()
            for part, start, end in zip(self._parts, self._starts, self._starts[1:], strict=False):
                rejected_rows = (
                    rejected_indices[slice(*np.searchsorted(rejected_indices, [start, end]))] - start
                )
                if not len(rejected_rows):
                    link_file(part, temporary_path / part.name)
                elif len(rejected_rows) < end - start:
                    key = compute_digest(part.stem, rejected_rows.tolist())
                    entry = self._cache.get_or_compute(key, partial(reduce_part, part, rejected_rows))
                    link_file(entry / _CACHED_TABLE, temporary_path / f"{key}.parquet")
            if not any(temporary_path.iterdir()):
                write_table(schemas.TRACES.empty_table(), temporary_path / "empty.parquet")

    def _get_remaining_indices(self) -> NDArray[np.int64]:
        return np.delete(np.arange(len(self._traces)), list(self._rejections))

    def _get_ids(self) -> NDArray[np.bytes_]:
        chunks = (np.array(chunk.to_pylist(), "S32") for chunk in self._traces["id"].chunks)
        return np.concatenate([np.array([], "S32"), *chunks])

    def _reject_copies(
        self, indices: NDArray[np.int64], originals: NDArray[np.intp], reason: str, verb: str
    ) -> None:
        is_copy = originals != np.arange(len(indices))
        table = self._traces.take(indices[originals[is_copy]])
        for index, source, row in zip(
            indices[is_copy].tolist(), table["source"].to_pylist(), table["row"].to_pylist(), strict=True
        ):
            self._rejections[index] = (reason, f"It {verb} row {row} of {source}.")
