"""The type that every reader yields, and the limits on it."""

from typing import NamedTuple

from stepsift.data.values import Record, dump_json
from stepsift.errors import Rejection

MAX_ROW_CHARACTERS = 64_000_000
ROW_TOO_LARGE = Rejection("row_too_large", f"The row has more than {MAX_ROW_CHARACTERS:,} characters.")
ENCODING_ADVICE = (
    "Save the file as UTF-8, or name its encoding, as in --set pool.encoding=cp1252 (or utf-16)."
)


class Row(NamedTuple):
    number: int
    record: Record | Rejection
    text: str = ""
    """The record as JSON."""

    @classmethod
    def from_record(cls, number: int, record: Record) -> Row:
        text = dump_json(record)
        return cls(number, record, text) if len(text) <= MAX_ROW_CHARACTERS else cls(number, ROW_TOO_LARGE)
