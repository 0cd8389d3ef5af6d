"""Streaming readers for JSON Lines and JSON documents."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

import orjson

from stepsift.data.readers.row import ENCODING_ADVICE, MAX_ROW_CHARACTERS, ROW_TOO_LARGE, Row
from stepsift.data.values import Record, dump_json
from stepsift.errors import Rejection

MAX_NESTING_DEPTH = 64
CHUNK_SIZE = 1 << 20

_WRAPPER_KEYS = ("data", "rows", "records", "items", "examples", "instances", "samples", "results", "train")
_SEPARATORS = re.compile(r"[\s,]*")
_NESTED_TOO_DEEP = Rejection(
    "nested_too_deep", f"The row is nested more than {MAX_NESTING_DEPTH} levels deep."
)


def is_json_document(head: str, suffix: str) -> bool:
    """Tell a document from JSON Lines by its start, since either is often saved with the other's `suffix`."""
    first_line, _, remainder = head.partition("\n")
    if first_line.strip() in ("[", "{"):
        return suffix == ".json" or not re.match(r"\{.*\}\s*\n\{", remainder)
    if remainder.lstrip().startswith("{") and not first_line.rstrip().endswith(","):
        return False
    return suffix == ".json" or bool(re.match(r"\[\s*\{", first_line))


def read_json_lines(stream: TextIO) -> Iterator[Row]:
    """Yield a row for each line that is not blank, numbered by line."""
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            while line and not line.endswith("\n"):
                line = stream.readline(CHUNK_SIZE)
            yield Row(number, ROW_TOO_LARGE)
        # Concatenated files can have a byte order mark at the start of each.
        elif line := line.strip().removeprefix("\ufeff"):
            yield Row(number, _parse_line(line), line)


def read_json_document(stream: TextIO) -> Iterator[Row]:
    """Yield the items of an array, of an array under a key such as `data`, or a sequence of objects."""
    for number, (value, text) in enumerate(_DocumentParser(stream).iterate_values(), 1):
        record = _validate_record(value, text)
        yield Row(number, record, dump_json(record) if isinstance(record, dict) else "")


def _parse_line(line: str) -> Record | Rejection:
    try:
        value = orjson.loads(line)
        if isinstance(value, dict) and float in map(type, value.values()) and _has_rounded_integer(value):
            value = json.loads(line)
    except ValueError:
        try:
            value = json.loads(line.encode())  # Python writes NaN and lone surrogates, which orjson refuses.
        except RecursionError:
            return _NESTED_TOO_DEEP
        except UnicodeError:
            return Rejection("malformed_line", f"The line has bytes that are not text. {ENCODING_ADVICE}")
        except ValueError as error:
            return Rejection("malformed_line", f"The line is not JSON: {error}.")
    except RecursionError:
        return _NESTED_TOO_DEEP
    return _validate_record(value, line)


def _has_rounded_integer(record: Record) -> bool:
    """orjson rounds integers past 64 bits to floats."""
    return any(type(value) is float and abs(value) >= 2**63 for value in record.values())


def _validate_record(value: Any, text: str) -> Record | Rejection:
    if text.count("{") + text.count("[") > MAX_NESTING_DEPTH and _exceeds_depth(value, MAX_NESTING_DEPTH):
        return _NESTED_TOO_DEEP
    if not isinstance(value, dict):
        return Rejection("malformed_line", "The row is JSON, but not an object with named columns.")
    return value


def _exceeds_depth(value: Any, max_depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return max_depth == 0 or any(_exceeds_depth(child, max_depth - 1) for child in children)


class _DocumentParser:
    """Parses a JSON document while buffering only about one row of it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._decoder = json.JSONDecoder()
        self._buffer = ""
        self._offset = 0
        self._discarded_line_count = 0

    def iterate_values(self) -> Iterator[tuple[Any, str]]:
        """Yield each row's value and its text."""
        while character := self._peek():
            if character == "[":
                yield from self._iterate_array()
            elif character == "{":
                yield from self._iterate_object()
            else:
                yield self._decode_value()

    def _iterate_array(self) -> Iterator[tuple[Any, str]]:
        self._offset += 1
        while self._peek("array") != "]":
            yield self._decode_value()
        self._offset += 1

    def _iterate_object(self) -> Iterator[tuple[Any, str]]:
        """Yield the rows of a wrapper such as {"data": [...]}, or else the object itself."""
        self._offset += 1
        members, texts, is_wrapper = {}, [], False
        while self._peek("object") != "}":
            key, _ = self._decode_value()
            if self._peek("object") != ":" or not isinstance(key, str):
                raise self._build_error("Expecting a property name and ':'", self._offset)
            self._offset += 1
            if self._peek("object") == "[" and key in _WRAPPER_KEYS and not is_wrapper:
                is_wrapper = True
                yield from self._iterate_array()
            else:
                members[key], text = self._decode_value()
                texts.append(text)
        self._offset += 1
        if not is_wrapper:
            yield members, "{" + "".join(texts)

    def _peek(self, open_container: str | None = None) -> str:
        """Return the next character after whitespace and commas, or "" at the end of a complete document."""
        while True:
            self._offset = next(_SEPARATORS.finditer(self._buffer, self._offset)).end()
            if self._offset < len(self._buffer):
                return self._buffer[self._offset]
            if not self._extend_buffer():
                if open_container:
                    raise self._build_error(f"The {open_container} is never closed", self._offset)
                return ""

    def _decode_value(self) -> tuple[Any, str]:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._offset)
            except RecursionError:
                raise ValueError(_NESTED_TOO_DEEP.detail) from None
            except json.JSONDecodeError as error:
                if len(self._buffer) - self._offset > MAX_ROW_CHARACTERS:
                    cause = f"{error.msg}, or the row has more than {MAX_ROW_CHARACTERS:,} characters"
                    raise self._build_error(cause, error.pos) from None
                if not self._extend_buffer():
                    raise self._build_error(error.msg, error.pos) from None
                continue
            # A number near the end of the buffer may continue in the next chunk.
            if len(self._buffer) - end > 2 or not self._extend_buffer():
                text, self._offset = self._buffer[self._offset : end], end
                return value, text

    def _extend_buffer(self) -> bool:
        if chunk := self._stream.read(max(CHUNK_SIZE, len(self._buffer) - self._offset)):
            self._discarded_line_count += self._buffer.count("\n", 0, self._offset)
            self._buffer, self._offset = self._buffer[self._offset :] + chunk, 0
        return bool(chunk)

    def _build_error(self, cause: str, offset: int) -> ValueError:
        line_number = self._discarded_line_count + self._buffer.count("\n", 0, offset) + 1
        return ValueError(f"line {line_number} is not JSON ({cause}).")
