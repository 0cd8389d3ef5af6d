"""Saving an in-memory pool as a file: a DataFrame, a `datasets.Dataset` or a list of dicts."""

import io
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from stepsift.data.values import dump_json
from stepsift.errors import StepsiftError
from stepsift.utils.storage import atomic_write

_DATASET_BATCH_SIZE = 1000


def is_in_memory_pool(pool: object) -> bool:
    """Return whether `pool` is a table or a list of records, as opposed to paths."""
    is_records = isinstance(pool, Sequence) and any(isinstance(record, Mapping) for record in pool[:1])
    return is_records or isinstance(pool, pd.DataFrame) or _is_dataset(pool)


def save_frame(pool: Any, directory: Path) -> Path:
    """Write `pool` to a file in `directory` whose row N is its Nth record, and return the file's path.

    Parquet preserves column types. Columns that fit no single Arrow type are written as JSON Lines instead.
    PIL images are encoded as PNG.
    """
    if _is_dataset(pool):
        return _save_dataset(pool, directory / "frame.parquet")
    if not isinstance(pool, pd.DataFrame):
        return _save_records(map(_convert_cell, pool), directory / "frame.jsonl")
    frame = pool.rename(columns=str)
    object_columns = {name: _get_cells(frame[name]) for name in frame.select_dtypes(object, "str")}
    has_nested_cells = any(
        isinstance(cell, dict | list) for cells in object_columns.values() for cell in cells
    )
    try:
        table = pa.Table.from_pandas(frame, preserve_index=False)
        # Arrow gives all mappings of a column the same keys, and all numbers of a list the same type.
        is_lossless = not has_nested_cells or all(
            dump_json(table[name].to_pylist()) == dump_json(cells) for name, cells in object_columns.items()
        )
    except pa.ArrowException, OverflowError, UnicodeError:
        is_lossless = False
    if not is_lossless:
        columns = [object_columns.get(name) or _get_cells(frame[name]) for name in frame]
        records = (dict(zip(frame, row, strict=True)) for row in zip(*columns, strict=True))
        return _save_records(records, directory / "frame.jsonl")
    with atomic_write(path := directory / "frame.parquet") as temporary_path:
        pq.write_table(table, temporary_path)
    return path


def _is_dataset(pool: object) -> bool:
    """`datasets` is optional, and is already imported if `pool` is one of its objects."""
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(pool, datasets.DatasetDict | datasets.IterableDatasetDict):
        raise StepsiftError(f"The pool is a dataset with splits ({', '.join(pool)}). Pass one split.")
    return bool(datasets and isinstance(pool, datasets.Dataset | datasets.IterableDataset))


def _save_dataset(dataset: Any, path: Path) -> Path:
    """The Arrow format applies the dataset's index mapping, and leaves its images encoded."""
    batches = iter(dataset.with_format("arrow").iter(_DATASET_BATCH_SIZE))
    if (first_batch := next(batches, None)) is None:
        raise StepsiftError("The pool has no rows.")
    with atomic_write(path) as temporary_path, pq.ParquetWriter(temporary_path, first_batch.schema) as writer:
        writer.write_table(first_batch)
        for batch in batches:
            writer.write_table(batch.cast(first_batch.schema))
    return path


def _save_records(records: Iterable[Any], path: Path) -> Path:
    with atomic_write(path) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
        file.writelines(dump_json(record) + "\n" for record in records)
    return path


def _get_cells(column: pd.Series) -> list[Any]:
    return list(map(_convert_cell, column.astype(object).where(column.notna(), None)))


def _convert_cell(value: Any) -> Any:
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {key: _convert_cell(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(map(_convert_cell, value))
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(value, pillow.Image):
        (value.convert("RGB") if value.mode in ("CMYK", "YCbCr") else value).save(
            buffer := io.BytesIO(), "PNG"
        )
        return buffer.getvalue()
    return value
