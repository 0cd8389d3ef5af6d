"""Pairing each row of a file with its layout, which is detected once for each set of keys."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from stepsift.data.layouts.columns import ColumnSample
from stepsift.data.layouts.detectors import detect_pool_layout
from stepsift.data.layouts.layout import GoldFormat, Layout
from stepsift.data.readers.row import Row
from stepsift.data.readers.rows import RowReader
from stepsift.data.records.golds import detect_gold_format, needs_whole_column
from stepsift.data.values import Record
from stepsift.errors import Rejection, StepsiftError

_MAX_SAMPLE_ROWS = 200
_MAX_SAMPLE_CHARACTERS = 16_000_000


class LaidOutRow(NamedTuple):
    number: int
    record: Record
    text: str
    """The record as JSON."""
    layout: Layout | Rejection


class LayoutCache:
    """The layouts of one file."""

    def __init__(
        self, reader: RowReader, detect: Callable[[ColumnSample], Layout] = detect_pool_layout
    ) -> None:
        self._reader = reader
        self._detect = detect
        self._whole_column_formats: dict[str, GoldFormat] = {}
        self.layouts_by_keys: dict[tuple[str, ...], Layout] = {}
        self.configured_columns: set[str] = set()
        """The names in `PoolSettings.configured_columns` that the file has."""

    def assign_layouts(self, rows: Iterator[Row]) -> Iterator[LaidOutRow]:
        """Yield each of `rows` with its layout, or with the reason why it cannot be read.

        Raises:
            StepsiftError: The most common keys among the first rows fit no layout.
        """
        head = _take_sample(rows)
        samples = defaultdict(list)
        for row in head:
            if isinstance(row.record, dict):
                samples[tuple(row.record)].append(row.record)
        results = {
            keys: self._detect_layout(samples[keys]) for keys in sorted(samples, key=len, reverse=True)
        }
        common_keys = max(samples, key=lambda keys: len(samples[keys]), default=None)
        if common_keys is not None and isinstance(rejection := results[common_keys], Rejection):
            raise StepsiftError(f"{self._reader.file.source}: {rejection.detail}")
        for number, record, text in chain(head, rows):
            if isinstance(record, Rejection):
                yield LaidOutRow(number, {}, text, record)
                continue
            if (keys := tuple(record)) not in results:
                results[keys] = self._detect_layout([record])
            yield LaidOutRow(number, record, text, results[keys])

    def _detect_layout(self, records: Sequence[Record]) -> Layout | Rejection:
        settings = self._reader.settings
        sample, keys = ColumnSample(records, settings), tuple(records[0])
        self.configured_columns.update(filter(sample.find, settings.configured_columns))
        known_layouts = islice(self.layouts_by_keys.items(), _MAX_SAMPLE_ROWS)
        superset_layout = next((layout for others, layout in known_layouts if set(keys) < set(others)), None)
        try:
            layout = self._detect(sample)
            if layout.gold:
                layout.gold_format = self._detect_gold_format(records, layout)
        except Rejection as rejection:
            if superset_layout is None:
                return rejection
            layout = superset_layout
        # A record that lacks the response column has no response: its reference solution is not one.
        if superset_layout and any(response.column in superset_layout.gold for response in layout.responses):
            layout = superset_layout
        elif superset_layout and superset_layout.gold and superset_layout.responses == layout.responses:
            # Nor does a model's own answer become the gold of a record that lacks the gold column.
            layout.gold, layout.gold_format = superset_layout.gold, superset_layout.gold_format
        self.layouts_by_keys[keys] = layout
        return layout

    def _detect_gold_format(self, records: Sequence[Record], layout: Layout) -> GoldFormat:
        reader = self._reader
        if not needs_whole_column(records, layout, reader.delimiter):
            return detect_gold_format(records, layout, reader.settings, reader.delimiter)
        key = repr((layout.gold[0], layout.options, layout.option_columns))
        if key not in self._whole_column_formats:
            all_records = (row.record for row in reader.read() if isinstance(row.record, dict))
            try:
                gold_format = detect_gold_format(all_records, layout, reader.settings, reader.delimiter)
                self._whole_column_formats[key] = gold_format
            except Rejection as rejection:
                raise StepsiftError(f"{reader.file.source}: {rejection.detail}") from None
        return self._whole_column_formats[key]


def _take_sample(rows: Iterator[Row]) -> list[Row]:
    head, character_count = [], 0
    for row in islice(rows, _MAX_SAMPLE_ROWS):
        head.append(row)
        if (character_count := character_count + len(row.text)) > _MAX_SAMPLE_CHARACTERS:
            break
    return head
