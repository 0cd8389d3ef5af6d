"""Atomic file writes, digests, and tables stored as directories of immutable Parquet parts."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from stepsift import schemas
from stepsift.errors import StepsiftError
from stepsift.utils.manifest import Manifest, iterate_files

FORMAT_VERSION = 1
_VERSION_KEY = "stepsift_format"
_COLUMN_TYPES = {
    field.name: field.type for schema in (schemas.SIGNALS, schemas.SPANS, schemas.TRACES) for field in schema
}


class CorruptFileError(StepsiftError):
    """A stored file fails its checksums. Caches delete it and recompute it."""


def compute_digest(*values: Any) -> str:
    """Hash JSON-serializable values to 32 hex digits."""
    return xxhash.xxh3_128_hexdigest(orjson.dumps(values, option=orjson.OPT_SORT_KEYS))


def compute_file_digest(path: Path) -> str:
    """Hash a file's bytes to 32 hex digits."""
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()


def remove_path(path: Path) -> None:
    """Delete a file, a symbolic link or a directory tree, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomic_write(target: Path) -> Iterator[Path]:
    """Yield a temporary path to create, as a file or a directory, that replaces `target` on success.

    The temporary name is fixed, so the next attempt deletes what a killed one left. It starts with a dot, so
    Parquet readers ignore it. In a workspace or a score directory, the new files are added to the manifest
    before the rename, so that no crash leaves an output that stepsift does not recognize as its own.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{target.name}.draft")
    backup_path = target.with_name(f".{target.name}.previous")
    remove_path(temporary_path)
    remove_path(backup_path)
    try:
        yield temporary_path
        if manifest := Manifest.find(target):
            manifest.add(target / path.relative_to(temporary_path) for path in iterate_files(temporary_path))
        if temporary_path.is_dir() and target.exists():
            target.rename(backup_path)
        temporary_path.replace(target)
    finally:
        remove_path(temporary_path)
        remove_path(backup_path)


def write_text(text: str, path: Path) -> None:
    """Write a UTF-8 file atomically."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def link_file(source: Path, target: Path) -> None:
    """Hard-link an immutable file, or copy it where the file system has no hard links."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def write_table(table: pa.Table, path: Path, metadata: Mapping[str, str] | None = None) -> None:
    """Write one Parquet file. Equal tables give equal bytes, so DVC stores them once."""
    versioned_table = table.combine_chunks().replace_schema_metadata(
        {**(metadata or {}), _VERSION_KEY: str(FORMAT_VERSION)}
    )
    with atomic_write(path) as temporary_path:
        pq.write_table(versioned_table, temporary_path, compression="zstd", write_page_checksum=True)


def list_parts(table: Path) -> list[Path]:
    """List the Parquet files of a table, in row order."""
    if not table.exists():
        raise StepsiftError(f"{table} does not exist. Run `stepsift score` or `stepsift run` first.")
    return sorted(table.glob("[!.]*.parquet")) if table.is_dir() else [table]


def read_table(path: Path, columns: Sequence[str] | None = None) -> pa.Table:
    """Read a Parquet file, or all the parts in a directory.

    A requested column that an older file lacks is filled with nulls. It has its type in `schemas`, or the null
    type if no schema declares it.
    """
    parts = [_read_part(part, columns) for part in list_parts(path)]
    return pa.concat_tables(parts, promote_options="default")


def _read_part(path: Path, columns: Sequence[str] | None) -> pa.Table:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            _check_version(_get_table_version(file.schema_arrow), path)
            table, row_count = file.read(columns), file.metadata.num_rows
    except (pa.ArrowInvalid, OSError) as error:
        raise CorruptFileError(f"{path} is damaged ({error}). Delete it and run again.") from error
    if columns is None or set(columns) <= set(table.column_names):
        return table
    arrays = {name: table[name] for name in table.column_names}
    for name in set(columns) - arrays.keys():
        arrays[name] = pa.nulls(row_count, _COLUMN_TYPES.get(name))
    return pa.table({name: arrays[name] for name in columns}, metadata=table.schema.metadata)


def _get_table_version(schema: pa.Schema) -> int:
    return int((schema.metadata or {}).get(_VERSION_KEY.encode(), 0))


def write_json(value: Mapping[str, Any], path: Path) -> None:
    """Write a JSON object atomically, with `format_version` as its first key."""
    options = orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(orjson.dumps({"format_version": FORMAT_VERSION, **value}, option=options))


def read_json(path: Path) -> dict[str, Any]:
    """Read an object that `write_json` wrote, without its `format_version`."""
    value: dict[str, Any] = orjson.loads(path.read_bytes())
    _check_version(value.pop("format_version", 0), path)
    return value


def has_format_version(path: Path) -> bool:
    """Return whether `path` has the version field that `write_table` and `write_json` add."""
    try:
        if path.suffix == ".parquet":
            return _get_table_version(pq.read_schema(path)) > 0
        with path.open("rb") as file:
            return file.read(32).startswith(b'{\n  "format_version": ')
    except pa.ArrowInvalid, OSError:
        return False


def _check_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise StepsiftError(f"{path} has format {version}, from a newer stepsift. Upgrade to read it.")
