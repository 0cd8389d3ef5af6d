"""Reducing a record with several candidates to some of them.

Every trace stores its record. To keep that linear in the number of candidates, a trace of a record with more
than `MAX_UNSPLIT_CANDIDATES` stores a fragment: the record with only that candidate. Exports merge fragments.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from stepsift.data.layouts import names
from stepsift.data.layouts.layout import Layout
from stepsift.data.records.candidates import get_candidate_values
from stepsift.data.values import (
    Column,
    Record,
    dump_json,
    get_value,
    iterate_columns,
    normalize_column_name,
    parse_cell,
)

MAX_UNSPLIT_CANDIDATES = 16
FRAGMENT_KEY = "_stepsift_fragment"
"""In a fragment, the list of the columns that hold only the item of its candidate."""


class RecordSplitter:
    """Builds reduced copies of one record, each in time that does not depend on the number of candidates."""

    def __init__(self, record: Record, layout: Layout) -> None:
        self._record = record
        values = [get_candidate_values(record, response) for response in layout.responses]
        self._values = [value for column_values in values for value in column_values]
        self._starts = [0, *accumulate(map(len, values))]
        self._mirror_columns = self._find_mirror_columns() if len(self._values) > 1 else []
        self._columns: list[dict[Column, list[Any] | None]] = []
        """For each response, its columns. A column with one item a candidate maps to the items."""
        for response, column_values in zip(layout.responses, values, strict=True):
            columns = [response.column, *response.companions]
            if len(values) == 1 and len(column_values) > MAX_UNSPLIT_CANDIDATES:
                columns += self._find_lists(len(column_values))
            containers = dict.fromkeys(map(self._find_container, columns))
            self._columns.append(
                {column: self._get_items(column, len(column_values)) for column in containers}
            )

    @property
    def candidate_count(self) -> int:
        return self._starts[-1]

    def select(self, candidates: Sequence[int]) -> Record:
        """Return the record with only `candidates`, which are indices in order of rank."""
        record = self._record
        for columns, start, end in zip(self._columns, self._starts, self._starts[1:], strict=False):
            indices = sorted(candidate - start for candidate in candidates if start <= candidate < end)
            for column, items in columns.items():
                if not indices:
                    record = _replace_value(record, column, _REMOVED)
                elif items is not None and len(indices) < len(items):
                    record = _replace_items(record, column, [items[index] for index in indices])
        # OpenR1 repeats one candidate in `messages`, which trainers read, so that must be a selected one.
        selected_values = [self._values[candidate] for candidate in candidates]
        for column in self._mirror_columns:
            if isinstance(selected_values[0], str) and get_value(record, column) not in selected_values:
                record = _replace_value(record, column, selected_values[0])
        return record

    def build_fragment(self, candidate: int) -> Record:
        """Return the record with only `candidate`, marked for `merge_fragments`."""
        columns = self._columns[bisect_right(self._starts, candidate) - 1]
        list_columns = [column for column, items in columns.items() if items is not None]
        return self.select([candidate]) | {FRAGMENT_KEY: list_columns}

    def _find_mirror_columns(self) -> list[Column]:
        columns = [(name, "-1", key) for name in names.CONVERSATIONS for key in ("content", "value")]
        return [
            column
            for column in columns
            if isinstance(self._record.get(column[0]), list)
            and isinstance(value := get_value(self._record, column), str)
            and value in self._values
        ]

    def _find_lists(self, length: int) -> list[Column]:
        return [
            column
            for column in iterate_columns(self._record)
            if normalize_column_name(column[-1]) not in names.NEVER_PER_CANDIDATE
            and self._get_items(column, length) is not None
        ]

    def _find_container(self, column: Column) -> Column:
        """Return the list that a column such as `choices.text` maps over, or else `column`."""
        prefixes = (column[:length] for length in range(1, len(column)))
        return next(
            (prefix for prefix in prefixes if isinstance(parse_cell(get_value(self._record, prefix)), list)),
            column,
        )

    def _get_items(self, column: Column, length: int) -> list[Any] | None:
        items = parse_cell(get_value(self._record, column))
        return items if isinstance(items, list) and len(items) == length else None


def merge_fragments(fragments: dict[int, Record]) -> Record:
    """Merge fragments of one record, given by candidate index in order of rank."""
    items_by_column: dict[Column, list[Any]] = {}
    record: Record = {}
    for fragment in fragments.values():
        record = _add_missing_keys(record, fragment)
    for _, fragment in sorted(fragments.items()):
        for column in map(tuple, fragment[FRAGMENT_KEY]):
            items_by_column.setdefault(column, []).extend(parse_cell(get_value(fragment, column)))
    for column, items in items_by_column.items():
        record = _replace_items(record, column, items)
    return _replace_value(record, (FRAGMENT_KEY,), _REMOVED)


_REMOVED = object()


def _add_missing_keys(record: Any, other: Any) -> Any:
    if not isinstance(record, dict) or not isinstance(other, dict):
        return record
    return record | {
        key: _add_missing_keys(record[key], value) if key in record else value for key, value in other.items()
    }


def _replace_items(record: Record, column: Column, items: list[Any]) -> Any:
    is_serialized = isinstance(get_value(record, column), str)
    return _replace_value(record, column, dump_json(items) if is_serialized else items)


def _replace_value(container: Any, column: Column, value: Any) -> Any:
    """Return `container` with `value` at `column`, copying only the containers along that path."""
    if not column:
        return value
    if isinstance(container, list) and column[0] == "-1":
        return [*container[:-1], _replace_value(container[-1], column[1:], value)]
    if not isinstance(container, dict) or column[0] not in container:
        return container
    if (child := _replace_value(container[column[0]], column[1:], value)) is _REMOVED:
        return {key: item for key, item in container.items() if key != column[0]}
    return container | {column[0]: child}
