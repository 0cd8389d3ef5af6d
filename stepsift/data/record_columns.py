"""Reading columns of the user's own records, with one value for each trace."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from stepsift.artifacts import Artifacts
from stepsift.data.layouts.layout import Layout
from stepsift.data.records.splitting import FRAGMENT_KEY
from stepsift.data.sources import SourceMetadata
from stepsift.data.values import (
    Column,
    dump_json,
    find_column,
    get_value,
    iterate_columns,
    load_json,
    parse_cell,
)
from stepsift.errors import StepsiftError, format_suggestion
from stepsift.utils.storage import list_parts, read_table

_SAMPLE_ROWS_PER_PART = 100
_MISSING_TEXTS = pa.array(["", "na", "n/a", "nan", "none", "null"])


def list_record_columns(artifacts: Artifacts) -> list[str]:
    """Return the sorted, dotted names of the records' columns. Nested names come from a sample of each part."""
    layouts = SourceMetadata(artifacts).layouts
    names = {key for source_layouts in layouts.values() for keys in source_layouts for key in keys}
    for part in list_parts(artifacts.traces):
        with pq.ParquetFile(part, buffer_size=1 << 16, pre_buffer=False) as file:
            batch = next(file.iter_batches(_SAMPLE_ROWS_PER_PART, columns=["record"]), None)
        for text in batch[0].to_pylist() if batch else ():
            names.update(map(".".join, iterate_columns(load_json(text))))
    return sorted(names - {FRAGMENT_KEY})


def read_record_columns(
    artifacts: Artifacts, names: Sequence[str], ids: Sequence[str] | None = None
) -> pa.Table:
    """Return `id` and the columns `names` of each trace's record, in the order of `traces.parquet`.

    Names are dotted for nested values. A list with one item for each candidate gives the trace's own item.
    A column whose texts are all numbers or booleans, as in a CSV file, is converted, and a column of mixed types
    is text. A record that lacks a column gives null. A column named `id` is returned as `record.id`.
    With `ids`, only those traces are read, and a column that only other records have is null.

    Raises:
        StepsiftError: No record has one of the columns.
    """
    names = list(dict.fromkeys(names))
    values = read_raw_values(artifacts, names, ids) if names else {}
    valid_names = list_record_columns(artifacts) if len(values) < len(names) else []
    if missing := [name for name in names if name not in values and name not in valid_names]:
        raise StepsiftError(
            f"The pool has no column {missing[0]}.{format_suggestion(missing[0], valid_names)} "
            f"Its columns are: {', '.join(valid_names)}."
        )
    sources = SourceMetadata(artifacts)
    has_decimal_commas = any(sources.get_delimiter(source) == ";" for source in sources.layouts)
    table = _filter_ids(read_table(artifacts.traces, ["id"]), ids).replace_schema_metadata()
    for name in names:
        table = table.append_column(
            "record.id" if name == "id" else name,
            _build_array(values.get(name, [None] * len(table)), has_decimal_commas),
        )
    return table


def read_raw_values(
    artifacts: Artifacts, names: Sequence[str], ids: Sequence[str] | None = None
) -> dict[str, list[Any]]:
    """Return the values that `read_record_columns` converts. Names that no record has are omitted."""
    sources = SourceMetadata(artifacts)
    values: dict[str, list[Any]] = {name: [] for name in names}
    existing_names = set()
    # For each source and set of keys: each name's column, and whether it has one item for each candidate.
    resolved: dict[tuple[str, ...], dict[str, tuple[Column | None, bool]]] = {}
    for part in list_parts(artifacts.traces):
        table = _filter_ids(read_table(part, ["id", "source", "candidate", "record"]), ids)
        if not len(table):
            continue
        source = table["source"][0].as_py()  # A part comes from one file.
        texts = table["record"].cast(pa.large_binary()).to_pylist()
        for text, candidate in zip(texts, table["candidate"].to_numpy().tolist(), strict=True):
            record = load_json(text)
            if (columns := resolved.get(keys := (source, *record))) is None:
                columns = resolved[keys] = {}
            for name, column_values in values.items():
                if (entry := columns.get(name)) is None:
                    column = find_column(record, name)
                    # A nested column may exist in only some of the records with these keys.
                    if column is None and "." in name:
                        column_values.append(None)
                        continue
                    existing_names.update([name] if column else [])
                    is_per_candidate = column is not None and _is_per_candidate(
                        column, sources.get_layout(source, record)
                    )
                    entry = columns[name] = column, is_per_candidate
                value = get_value(record, entry[0])
                if entry[1] and isinstance(items := parse_cell(value), list):
                    index = 0 if FRAGMENT_KEY in record else candidate
                    value = items[index] if index < len(items) else None
                column_values.append(value)
    return {name: values[name] for name in names if name in existing_names}


def _filter_ids(table: pa.Table, ids: Sequence[str] | None) -> pa.Table:
    return table if ids is None else table.filter(pc.is_in(table["id"], pa.array(ids, pa.string())))


def _is_per_candidate(column: Column, layout: Layout) -> bool:
    if len(layout.responses) != 1 or (response := layout.responses[0]).steps:
        return False
    lists = [*response.companions, *([response.column[:1]] if len(response.column) > 1 else [])]
    return any(column[: len(prefix)] == prefix for prefix in lists)


def _build_array(values: list[Any], has_decimal_commas: bool) -> pa.Array:
    try:
        array = pa.array(values, from_pandas=True)
    except pa.ArrowException, OverflowError, UnicodeError:
        texts = (value if isinstance(value, str) else dump_json(value) for value in values)
        data = [text.encode(errors="replace") for text in texts]
        is_null = [value is None for value in values]
        array = pa.array(data, pa.large_string(), mask=pa.array(is_null))
    if not (pa.types.is_string(array.type) or pa.types.is_large_string(array.type)):
        return array
    texts = pc.utf8_trim_whitespace(array)
    texts = pc.if_else(pc.is_in(pc.utf8_lower(texts), _MISSING_TEXTS.cast(texts.type)), None, texts)
    # An identifier such as 007 is not a number.
    if texts.null_count == len(texts) or pc.any(pc.match_substring_regex(texts, r"^0[0-9x]")).as_py():
        return array
    if has_decimal_commas:
        texts = pc.replace_substring(texts, ",", ".")
    for data_type in (pa.int64(), pa.float64(), pa.bool_()):
        with suppress(pa.ArrowInvalid):
            texts[:1000].cast(data_type)  # A failing cast builds an error for every value.
            return texts.cast(data_type)
    return array
