"""Parsing each pool file once into immutable Parquet parts, which are cached."""

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from stepsift import schemas
from stepsift.data.arrow_types import build_table
from stepsift.data.images import ImageStore
from stepsift.data.layouts.detection import LayoutCache
from stepsift.data.readers.digests import FileDigestCache
from stepsift.data.readers.files import PoolFile, expand_paths
from stepsift.data.readers.rows import RowReader
from stepsift.data.traces import RejectedTrace, Trace, TraceReader
from stepsift.errors import StepsiftError
from stepsift.settings.pool import PoolSettings
from stepsift.utils.code_version import compute_code_version
from stepsift.utils.console import track_progress
from stepsift.utils.part_cache import PartCache
from stepsift.utils.storage import (
    compute_digest,
    compute_file_digest,
    read_json,
    remove_path,
    write_json,
    write_table,
)

MAX_PART_TRACES = 20_000
MAX_PART_CHARACTERS = 32_000_000

_LIBRARIES = ("pyarrow", "orjson", "pillow")
_SETTINGS_UNUSED_IN_PARSING = {"paths", "held_out_share", "max_held_out"}
_ENTRY_FILE = "entry.json"


@dataclass(frozen=True)
class ParsedFile:
    """One entry of the parse cache."""

    directory: Path
    metadata: dict[str, Any]
    """The file's entry in `sources.json`."""
    parts: list[Path]
    """Tables of `schemas.TRACES`, each named by its digest."""
    image_digests: dict[str, str | None]
    """The digest of each local image path that the records name, or None for a missing file."""
    configured_columns: list[str]

    @classmethod
    def from_directory(cls, directory: Path) -> ParsedFile:
        entry = read_json(directory / _ENTRY_FILE)
        parts = [directory / name for name in entry["parts"]]
        return cls(directory, entry["metadata"], parts, entry["image_digests"], entry["configured_columns"])

    @property
    def rejected(self) -> Path:
        return self.directory / "rejected.parquet"

    @property
    def images(self) -> Path:
        return self.directory / "images"


def parse_pool(
    settings: PoolSettings, cache_directory: Path, max_rows: int | None = None
) -> list[ParsedFile]:
    """Return every pool file in parsed form, parsing those that are new or whose content or images changed.

    With `max_rows`, only that many rows of each file are read.
    """
    files = expand_paths(settings.paths)
    digests = FileDigestCache(cache_directory / "pool" / "digests.json")
    cache = PartCache(cache_directory / "pool" / "parsed")
    parser_key = compute_digest(
        settings.model_dump(exclude=_SETTINGS_UNUSED_IN_PARSING),
        compute_code_version(__name__, libraries=_LIBRARIES),
    )
    parsed_files = []
    with track_progress("Reading the pool", sum(file.path.stat().st_size for file in files)) as advance:
        for file in files:
            digest = f"first {max_rows} rows" if max_rows else digests.get_digest(file.path)
            key = compute_digest(file.source, digest, parser_key)
            entry = cache.get_entry(key)
            if cache.is_valid(key) and _has_current_images(ParsedFile.from_directory(entry), digests):
                advance(file.path.stat().st_size)
            else:
                remove_path(entry)
                cache.get_or_compute(key, partial(_parse_file, file, digest, settings, max_rows, advance))
            parsed_files.append(ParsedFile.from_directory(entry))
    digests.save()
    cache.prune()
    _check_configured_columns(settings, {name for file in parsed_files for name in file.configured_columns})
    return parsed_files


def _has_current_images(file: ParsedFile, digests: FileDigestCache) -> bool:
    return all(digests.get_digest(Path(path)) == digest for path, digest in file.image_digests.items())


def _check_configured_columns(settings: PoolSettings, existing_names: set[str]) -> None:
    """Files may differ in layout, so a column that a setting names need exist in only one of them."""
    for name, setting in settings.configured_columns.items():
        if name not in existing_names:
            raise StepsiftError(
                f"{setting} names the column {name!r}, which the pool does not have. "
                "`stepsift inspect` without that setting lists the columns."
            )


def _parse_file(
    file: PoolFile,
    digest: str | None,
    settings: PoolSettings,
    max_rows: int | None,
    advance: Callable[[float], None],
    directory: Path,
) -> None:
    (directory / "images").mkdir()
    reader = RowReader(file, settings)
    layouts, images = LayoutCache(reader), ImageStore(directory / "images", file, settings)
    rows = layouts.assign_layouts(islice(reader.read(advance), max_rows))
    batch: list[Trace] = []
    rejected: list[RejectedTrace] = []
    part_names: list[str] = []
    trace_count = character_count = 0
    trace_reader = TraceReader(file.source, images, settings.turns == "all")
    for result in chain.from_iterable(map(trace_reader.read_row, rows)):
        trace_count += 1
        if isinstance(result, RejectedTrace):
            rejected.append(result)
            continue
        # Parts are counted from the start of the file and end between records, so appending changes only the last.
        if (len(batch) >= MAX_PART_TRACES or character_count >= MAX_PART_CHARACTERS) and result.row != batch[
            -1
        ].row:
            part_names.append(_write_part(batch, directory))
            batch, character_count = [], 0
        batch.append(result)
        character_count += len(result.prompt) + len(result.response) + len(result.record)
    if batch:
        part_names.append(_write_part(batch, directory))
    write_table(build_table(rejected, schemas.REJECTED), directory / "rejected.parquet")
    metadata = {
        "source": file.source,
        "digest": digest,
        "layout": ", ".join(dict.fromkeys(layout.name for layout in layouts.layouts_by_keys.values())),
        "traces": trace_count,
        "layouts": [
            {"keys": keys, **layout.model_dump(exclude_defaults=True)}
            for keys, layout in layouts.layouts_by_keys.items()
        ],
        "arrow_schema": reader.arrow_schema and base64.b64encode(reader.arrow_schema.serialize()).decode(),
        "delimiter": reader.delimiter,
    }
    entry = {
        "metadata": metadata,
        "parts": part_names,
        "image_digests": images.digests_by_path,
        "configured_columns": sorted(layouts.configured_columns),
    }
    write_json(entry, directory / _ENTRY_FILE)


def _write_part(traces: Sequence[Trace], directory: Path) -> str:
    path = directory / "part.parquet"
    write_table(build_table(traces, schemas.TRACES), path)
    return path.rename(directory / f"{compute_file_digest(path)}.parquet").name
