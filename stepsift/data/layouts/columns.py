"""Querying the columns of a sample of records."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from stepsift.data.values import (
    Column,
    Record,
    find_column,
    get_value,
    is_blank,
    iterate_columns,
    normalize_column_name,
)
from stepsift.errors import Rejection
from stepsift.settings.pool import PoolSettings

Predicate = Callable[[Any], bool]

_PROSE = re.compile(r"\n\s*\S|####|\\boxed|[\u3400-\u9fff]{6}|(?:(?<![\\\w])[^\W\d]{2,}\W(?:.*?\s)??){3}")


def is_prose(value: Any) -> bool:
    """Return whether `value` is running text, such as a worked solution, rather than a bare answer."""
    return isinstance(value, str) and _PROSE.search(value[:300]) is not None


def format_column(column: Column) -> str:
    """Return the dotted name of `column`, as settings take it."""
    return ".".join(column)


class ColumnSample:
    """Records with the same keys, from which a layout is detected. Columns in `pool.ignore` are hidden."""

    def __init__(self, records: Sequence[Record], settings: PoolSettings) -> None:
        self.records = records
        self.settings = settings
        self._ignored = set(map(normalize_column_name, settings.ignore))
        self._keys = {normalize_column_name(key).partition(".")[0] for key in records[0]}
        self.names = [name for name in records[0] if normalize_column_name(name) not in self._ignored]

    def find_all(self, *names: str | None, where: Predicate | None = None) -> list[Column]:
        """Return the columns with these dotted names, ignoring case. With `where`, some value must satisfy it."""
        columns = filter(None, map(self._resolve_name, filter(None, names)))
        return [column for column in columns if where is None or any(map(where, self.get_values(column)))]

    def find(self, *names: str | None, where: Predicate | None = None) -> Column | None:
        """Return the first result of `find_all`, or None."""
        return next(iter(self.find_all(*names, where=where)), None)

    def get_values(self, column: Column) -> list[Any]:
        """Return the values of `column` that are not blank."""
        return [value for record in self.records if not is_blank(value := get_value(record, column))]

    def get_value_pairs(self, first: Column, second: Column) -> list[tuple[Any, Any]]:
        """Return the values of two columns for each record in which neither is blank."""
        pairs = ((get_value(record, first), get_value(record, second)) for record in self.records)
        return [pair for pair in pairs if not any(map(is_blank, pair))]

    def is_mostly(self, column: Column, predicate: Predicate) -> bool:
        """Return whether `column` has values, and at least half of them satisfy `predicate`."""
        values = self.get_values(column)
        return 2 * sum(map(predicate, values)) >= max(len(values), 1)

    def build_rejection(self, cause: str, setting: str, example: str = "COLUMN") -> Rejection:
        """Return an error that gives `cause`, lists the columns and suggests `pool.<setting>=<example>`."""
        columns = list(iterate_columns(self.records[0]))[:40]
        names = ", ".join(format_column(column)[:60] for column in columns)
        option = f"--set 'pool.{setting}={example}'"
        return Rejection("unknown_layout", f"{cause}. The columns are: {names}. Name it with {option}.")

    def _resolve_name(self, name: str) -> Column | None:
        normalized = normalize_column_name(name)
        if normalized in self._ignored or normalized.partition(".")[0] not in self._keys:
            return None
        return next(filter(None, (find_column(record, name) for record in self.records)), None)
