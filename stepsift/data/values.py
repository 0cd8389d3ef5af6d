"""Accessing, parsing and serializing the values of a record."""

import ast
import base64
import json
import re
import warnings
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import orjson

Record = dict[str, Any]
Column = tuple[str, ...]
"""The path of keys to a value. On a list, an integer key is an index and any other key maps over the items."""

_BOOLEANS = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}
_LITERAL_TOKEN = re.compile(
    r"""(?P<dtype>,\s*dtype=[^)]{1,40})|(?P<open>(?:array|np\.\w+)\(|[\[{(])|(?P<close>[\]})])"""
    r"""|(?P<value>b?'(?:[^'\\]|\\.)*+'|b?"(?:[^"\\]|\\.)*+"|[\w.+-]++)|(?P<separator>[,:])|(?P<invalid>\S)""",
    re.DOTALL,
)


def get_value(value: Any, column: Column | None) -> Any:
    """Return the value at `column`, or None if there is none."""
    if column is None:
        return None
    for key in column:
        if isinstance(value, dict):
            value = value.get(key)
        elif not isinstance(value := parse_cell(value), list):
            value = value.get(key) if isinstance(value, dict) else None
        elif key.removeprefix("-").isdecimal():
            value = value[int(key)] if -len(value) <= int(key) < len(value) else None
        else:
            value = [get_value(item, (key,)) for item in value]
    return value


@lru_cache(maxsize=4096)
def normalize_column_name(name: str) -> str:
    """Return `name` in lower case, with underscores for spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def find_column(value: Any, dotted_name: str) -> Column | None:
    """Resolve `dotted_name` in a record, ignoring case. A key may itself contain dots, as in `gpt-4.1`."""
    value = parse_cell(value)
    if isinstance(value, list) and value:
        index, _, remainder = dotted_name.partition(".")
        if not index.removeprefix("-").isdecimal():
            return find_column(value[0], dotted_name)
        suffix = find_column(get_value(value, (index,)), remainder) if remainder else ()
        return None if suffix is None else (index, *suffix)
    if not isinstance(value, dict):
        return None
    if dotted_name in value:
        return (dotted_name,)
    expected = normalize_column_name(dotted_name)
    for key, child in value.items():
        if (name := normalize_column_name(str(key))) == expected:
            return (key,)
        if expected.startswith(name + ".") and (suffix := find_column(child, expected[len(name) + 1 :])):
            return (key, *suffix)
    return None


def iterate_columns(record: Record, prefix: Column = ()) -> Iterator[Column]:
    """Yield the leaf columns of `record`, descending into mappings but not into lists."""
    for key, value in record.items():
        if isinstance(value, dict) and value:
            yield from iterate_columns(value, (*prefix, key))
        else:
            yield (*prefix, key)


def parse_cell(value: Any) -> Any:
    """Parse a string that is a list or mapping in JSON, Python or NumPy syntax. Return other values as is."""
    if isinstance(value, str) and value[:1] in ("[", "{"):
        try:
            return orjson.loads(value)
        except orjson.JSONDecodeError:
            parsed = _parse_python_literal(value)
            return parsed if isinstance(parsed, list | dict) else value
    return value


def _parse_python_literal(text: str) -> Any:
    """Insert the commas that NumPy omits, without which Python would concatenate adjacent strings."""
    tokens, follows_value = [], False
    for match in _LITERAL_TOKEN.finditer(text):
        kind, token = match.lastgroup, match[0]
        if kind == "invalid":
            return None
        if kind != "dtype":
            if follows_value and kind in ("open", "value"):
                tokens.append(",")
            tokens.append(token[-1] if kind == "open" else "None" if token == "nan" else token)
            follows_value = kind in ("close", "value")
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval("".join(tokens))
    except ValueError, TypeError, SyntaxError, RecursionError, MemoryError:
        return None


def parse_boolean(value: Any) -> bool | None:
    """Parse true, false, 1 or 0, typed or as text. Return None for any other value."""
    return _BOOLEANS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def parse_list(value: Any) -> list[Any]:
    """Return the non-blank items of a cell that holds one value or a list."""
    value = parse_cell(value)
    return [item for item in (value if isinstance(value, list) else [value]) if not is_blank(item)]


def is_blank(value: Any) -> bool:
    """Return whether `value` is null, NaN, whitespace or an empty list."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value != value or value == []


def load_json(text: str | bytes) -> Any:
    """Parse the output of `dump_json`. Integers past 64 bits become floats."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:  # orjson refuses NaN and lone surrogates.
        return json.loads(text)


def dump_json(value: Any) -> str:
    """Serialize `value` losslessly as one line of JSON. Bytes become base64."""
    try:
        data = orjson.dumps(value, default=_serialize_scalar)
        if b"null" not in data:  # orjson writes NaN as null.
            return data.decode()
    except TypeError:  # It also refuses lone surrogates and integers past 64 bits.
        pass
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_serialize_scalar)
    return text.encode(errors="backslashreplace").decode()


def _serialize_scalar(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
