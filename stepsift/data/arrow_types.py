"""Lossless conversion between Arrow tables and JSON-compatible records."""

import base64
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import time
from typing import Any

import pyarrow as pa

from stepsift.data.values import Record, dump_json

_Converter = Callable[[Any], Any]


def convert_to_records(batch: pa.RecordBatch) -> list[Record]:
    """Return the rows of `batch`. Timestamps and decimals become text, and cells of type JSON are parsed."""
    records: list[Record] = batch.cast(_get_storage_schema(batch.schema)).to_pylist()
    convert = _build_converter(pa.struct(batch.schema), _get_decoder)
    return list(map(convert, records)) if convert else records


def convert_to_table(records: Sequence[Record], schema: pa.Schema) -> pa.Table:
    """Invert `convert_to_records` followed by a round trip through `dump_json`."""
    convert = _build_converter(pa.struct(schema), _get_encoder)
    rows = list(map(convert, records)) if convert else records
    return pa.Table.from_pylist(rows, _get_storage_schema(schema)).cast(schema)


def build_table(rows: Sequence[tuple[Any, ...]], schema: pa.Schema) -> pa.Table:
    """Build a table from tuples whose fields are in the order of `schema`."""
    return pa.table(list(zip(*rows, strict=True)), schema=schema) if rows else schema.empty_table()


def _get_storage_schema(schema: pa.Schema) -> pa.Schema:
    return pa.schema(field.with_type(_get_storage_type(field.type)) for field in schema)


def _get_storage_type(data_type: pa.DataType) -> pa.DataType:
    if isinstance(data_type, pa.BaseExtensionType):
        return _get_storage_type(data_type.storage_type)
    if pa.types.is_dictionary(data_type):
        return _get_storage_type(data_type.value_type)
    if pa.types.is_duration(data_type):
        return pa.int64()
    if pa.types.is_time(data_type):
        return pa.time64("us")  # Arrow cannot cast text to a time of day, so `dump_json` formats it.
    if pa.types.is_temporal(data_type) or pa.types.is_decimal(data_type):
        return pa.string()
    if pa.types.is_struct(data_type):
        return pa.struct(field.with_type(_get_storage_type(field.type)) for field in data_type)
    if pa.types.is_map(data_type):
        return pa.map_(_get_storage_type(data_type.key_type), _get_storage_type(data_type.item_type))
    return pa.large_list(_get_storage_type(data_type.value_type)) if _is_list(data_type) else data_type


def _is_list(data_type: pa.DataType) -> bool:
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _get_decoder(data_type: pa.DataType) -> _Converter | None:
    return _decode_json if isinstance(data_type, pa.JsonType) else None


def _decode_json(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _get_encoder(data_type: pa.DataType) -> _Converter | None:
    if isinstance(data_type, pa.JsonType):
        return dump_json
    data_type = _get_storage_type(data_type)
    if data_type in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(data_type):
        return base64.b64decode
    return time.fromisoformat if pa.types.is_time(data_type) else None


def _build_converter(
    data_type: pa.DataType, get_leaf_converter: Callable[[pa.DataType], _Converter | None]
) -> _Converter | None:
    """Return a function that converts the leaves of a value of `data_type`, or None if none needs it."""
    if convert_leaf := get_leaf_converter(data_type):
        return lambda value: None if value is None else convert_leaf(value)
    if isinstance(data_type, pa.BaseExtensionType):
        return _build_converter(data_type.storage_type, get_leaf_converter)
    if pa.types.is_struct(data_type):
        children = {field.name: _build_converter(field.type, get_leaf_converter) for field in data_type}
        if converters := {name: convert for name, convert in children.items() if convert}:
            return lambda value: (
                value and value | {name: convert(value.get(name)) for name, convert in converters.items()}
            )
    elif pa.types.is_map(data_type):
        convert_key, convert_value = (
            _build_converter(child_type, get_leaf_converter) or (lambda value: value)
            for child_type in (data_type.key_type, data_type.item_type)
        )
        return lambda pairs: pairs and [(convert_key(key), convert_value(value)) for key, value in pairs]
    elif _is_list(data_type) and (convert_item := _build_converter(data_type.value_type, get_leaf_converter)):
        return lambda items: items and list(map(convert_item, items))
    return None
