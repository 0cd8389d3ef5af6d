"""The cache of computed signals, keyed by the scorer and by each trace's `key`."""

import logging
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from stepsift.artifacts import Artifacts
from stepsift.schemas import SIGNALS
from stepsift.utils.storage import (
    CorruptFileError,
    atomic_write,
    compute_digest,
    link_file,
    list_parts,
    read_table,
    write_table,
)

logger = logging.getLogger(__name__)

# Keys of the Parquet metadata.
_DIRECTORY_KEY = "stepsift_signals"
_LIBRARIES_KEY = "stepsift_libraries"
_UNKNOWN_LIBRARIES = "unrecorded library versions"


class SignalCache:
    """One directory per scorer and `local_lp` window.

    It holds `shards/`, the stage's last output as `stored/`, and in `rechecks/` whether the signals of other library
    versions agree with those of the current ones.

    Args:
        scorer_key: A digest of the weights, the precision and `SIGNAL_VERSION`.
        window: The window of `local_lp`, or None if it is not computed.
        libraries: The library versions that compute new signals.
    """

    def __init__(self, artifacts: Artifacts, scorer_key: str, window: int | None, libraries: str) -> None:
        root = artifacts.cache / "signals"
        self._window = window
        self._libraries = libraries
        self._directory = root / f"{scorer_key}-{window or 0}"
        self._paths: list[Path] = []
        self._file_libraries: list[str] = []
        # For each file, its usable rows by key.
        self._entries: list[pd.DataFrame] = []
        self._index: pd.DataFrame | None = None
        # Signals with any window serve a run without `local_lp`.
        others = sorted(set(root.glob(f"{scorer_key}-*")) - {self._directory}) if window is None else []
        # The last output takes precedence, so that traces keep exactly the signals that were versioned.
        for kind in ("stored", "shards"):
            for directory in (self._directory, *others):
                for path in sorted((directory / kind).glob("[!.]*")):
                    self._register_file(path)

    def find_missing(self, keys: pa.ChunkedArray) -> np.ndarray:
        """Return a mask of the `keys` that have no usable signals."""
        return self._locate_keys(keys)[:, 0] < 0

    def exclude_incomplete(self) -> None:
        """Treat signals without ranks, Brier scores and embeddings as missing."""
        self._entries = [entries[entries["is_complete"]] for entries in self._entries]
        self._index = None

    def find_unchecked(self, keys: pa.ChunkedArray) -> tuple[str, pa.ChunkedArray] | None:
        """Return other library versions that need `record_recheck`, and the `keys` whose signals they computed."""
        file_indices = self._locate_keys(keys)[:, 0]
        for libraries in sorted(set(self._file_libraries) - {self._libraries}):
            mask = np.isin(file_indices, np.flatnonzero(np.array(self._file_libraries) == libraries))
            if mask.any() and not self._get_recheck_path(libraries, agrees=True).exists():
                return libraries, keys.filter(mask)
        return None

    def record_recheck(self, libraries: str, agrees: bool) -> None:
        """Record whether the signals of `libraries` agree with current ones. If not, treat them as missing."""
        with atomic_write(self._get_recheck_path(libraries, agrees)) as temporary_path:
            temporary_path.touch()
        if not agrees:
            self._entries = [
                entries[:0] if file_libraries == libraries else entries
                for entries, file_libraries in zip(self._entries, self._file_libraries, strict=True)
            ]
            self._index = None

    def add_shard(self, signals: pa.Table) -> None:
        """Save newly computed `signals`."""
        name = compute_digest(signals["key"].to_pylist(), self._libraries)
        path = self._directory / "shards" / f"{name}.parquet"
        write_table(signals, path, {_LIBRARIES_KEY: self._libraries})
        self._register_rows(path, signals, self._libraries)

    def read_signals(self, keys: pa.ChunkedArray) -> pa.Table:
        """Return the signals of `keys`, in their order. None of them may be missing."""
        locations = pd.DataFrame(self._locate_keys(keys), columns=["file", "row"]).sort_values(
            "file", kind="stable"
        )
        tables = [
            read_table(self._paths[file_index]).take(rows["row"].to_numpy())
            for file_index, rows in locations.groupby("file")
        ]
        # Columns that an older file lacks become null.
        signals = pa.concat_tables([SIGNALS.empty_table(), *tables], promote_options="default")
        signals = signals.take(locations.index.argsort()).cast(SIGNALS)
        if self._window is None:
            field = SIGNALS.field("local_logp")
            signals = signals.set_column(
                SIGNALS.get_field_index(field.name), field, pa.nulls(len(keys), field.type)
            )
        return signals

    def write_output(self, keys_by_part: Iterable[tuple[str, pa.ChunkedArray]], output_path: Path) -> None:
        """Write the signals of each named part's keys, in their order, as a directory of parts."""
        metadata = {_DIRECTORY_KEY: self._directory.name, _LIBRARIES_KEY: self._libraries}
        with atomic_write(output_path) as temporary_path:
            temporary_path.mkdir()
            for name, keys in keys_by_part:
                if self._is_unchanged(stored_path := self._directory / "stored" / name):
                    link_file(stored_path, temporary_path / name)
                else:
                    write_table(self.read_signals(keys), temporary_path / name, metadata)

    def _is_unchanged(self, stored_path: Path) -> bool:
        """A part's name determines its keys, so it is unchanged if it has every column and no excluded row."""
        if not stored_path.exists():
            return False
        metadata = pq.read_metadata(stored_path)
        usable_count = len(self._entries[self._paths.index(stored_path)])
        return metadata.num_rows == usable_count and metadata.num_columns == len(SIGNALS)

    def _get_recheck_path(self, libraries: str, agrees: bool) -> Path:
        suffix = "agrees" if agrees else "differs"
        return self._directory / "rechecks" / f"{compute_digest(libraries, self._libraries)}.{suffix}"

    def _register_file(self, path: Path) -> None:
        try:
            signals = read_table(path)
        except CorruptFileError:
            logger.warning(f"{path} is corrupt, so its traces will be scored again.")
            path.unlink()
            return
        libraries = _read_metadata(path, _LIBRARIES_KEY) or _UNKNOWN_LIBRARIES
        is_rejected = self._get_recheck_path(libraries, agrees=False).exists()
        self._register_rows(path, signals[:0] if is_rejected else signals, libraries)

    def _register_rows(self, path: Path, signals: pa.Table, libraries: str) -> None:
        is_complete = "embedding" in signals.column_names and np.asarray(signals["embedding"].is_valid())
        entries = {"file": len(self._paths), "row": np.arange(len(signals)), "is_complete": is_complete}
        self._entries.append(pd.DataFrame(entries, pd.Index(signals["key"].to_pandas())))
        self._paths.append(path)
        self._file_libraries.append(libraries)
        self._index = None

    def _locate_keys(self, keys: pa.ChunkedArray) -> np.ndarray:
        """Return the [file, row] of each key, or -1 for a missing one."""
        locations = np.full((len(keys), 2), -1)
        if self._entries:
            if self._index is None:
                entries = pd.concat(self._entries)
                self._index = entries.loc[~entries.index.duplicated(), ["file", "row"]]
            positions = self._index.index.get_indexer(keys.to_pandas())
            locations[positions >= 0] = self._index.iloc[positions[positions >= 0]]
        return locations


def populate_cache(artifacts: Artifacts) -> None:
    """Link the score stage's last output into the cache, so that a machine that pulled it does not rescore."""
    parts_by_directory: dict[str, list[Path]] = {}
    for part in list_parts(artifacts.signals) if artifacts.signals.exists() else []:
        if directory_name := _read_metadata(part, _DIRECTORY_KEY):
            parts_by_directory.setdefault(directory_name, []).append(part)
    for directory_name, parts in parts_by_directory.items():
        with atomic_write(
            artifacts.cache / "signals" / Path(directory_name).name / "stored"
        ) as temporary_path:
            temporary_path.mkdir()
            for part in parts:
                link_file(part, temporary_path / part.name)


def _read_metadata(path: Path, key: str) -> str | None:
    """Return None if the file is corrupt or lacks `key`."""
    try:
        return str(pq.read_metadata(path).metadata[key.encode()].decode())
    except pa.ArrowInvalid, OSError, KeyError, TypeError:
        return None
