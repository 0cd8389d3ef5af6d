"""Reading CSV and TSV files as spreadsheets and scripts write them."""

import csv
import io
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from stepsift.data.layouts.columns import is_prose
from stepsift.data.layouts.names import KNOWN_NAMES
from stepsift.data.readers.row import MAX_ROW_CHARACTERS, Row
from stepsift.data.values import dump_json, normalize_column_name
from stepsift.errors import Rejection

logger = logging.getLogger(__name__)

_DELIMITERS = ",\t;|"
_MAX_HEADER_SEARCH_ROWS = 30
_MAX_COLUMN_NAME_LENGTH = 80
_MMLU_HEADER = ["question", "A", "B", "C", "D", "answer"]
_QUOTED_TSV_CELL = re.compile(r'(?:^|\t)"(?:[^"\t\n]|"")*+\n(?:[^"\t]|"")*+"(?:\t|$)', re.MULTILINE)
_SUMMARY_LABEL = re.compile(
    r"(?:grand |sub-? ?)?totals?|sum|average|mean|count|gesamt|summe|totale|合计|总计", re.IGNORECASE
)
_WORD = re.compile(r"[^\W\d_]{2,}")

_Cells = list[str] | Rejection


class Dialect(NamedTuple):
    delimiter: str
    header_index: int | None
    """The number of rows above the header, or None if the file has no header."""
    header: list[str]
    may_have_bare_line_breaks: bool = False
    """Whether the file is a TSV in which no quoted cell with a line break was seen."""


def detect_dialect(head: str, configured_columns: Iterable[str]) -> Dialect:
    """Find the delimiter and the row most like a header in `head`, the start of a file."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    known_names = {*KNOWN_NAMES, *map(normalize_column_name, configured_columns)}
    best_score, best_dialect = (0, 0.0), None
    for delimiter in _DELIMITERS:
        table: list[list[str]] = []
        with suppress(csv.Error):
            table.extend(
                islice(csv.reader(io.StringIO(head, ""), delimiter=delimiter), _MAX_HEADER_SEARCH_ROWS)
            )
        if (
            table
            and all(len(cells) == 6 and cells[-1] in _MMLU_HEADER[1:5] for cells in table if cells)
            and table[0]
        ):
            return Dialect(delimiter, None, _MMLU_HEADER)
        for index, cells in enumerate(table):
            names = [cell for cell in cells if cell.strip()]
            known_count = len(known_names.intersection(map(normalize_column_name, names)))
            if known_count < 2 and any(len(name) > _MAX_COLUMN_NAME_LENGTH or "\n" in name for name in names):
                if len(names) > 1 and len(cells) == len(table[-1]):
                    break  # This is a data row.
                continue
            same_width_fraction = sum(len(other) == len(cells) for other in table) / len(table)
            # One known name may be a value, unless it is in the first row.
            score = (
                known_count if known_count > 1 or index == 0 else 0,
                len(names) * same_width_fraction * (len(names) > 1),
            )
            if score > best_score:
                best_score, best_dialect = score, Dialect(delimiter, index, cells)
    if best_dialect is None:
        raise ValueError(
            "it has no header. Add a first row that names the columns, such as question,response."
        )
    is_unquoted = best_dialect.delimiter == "\t" and not _QUOTED_TSV_CELL.search(head)
    return best_dialect._replace(may_have_bare_line_breaks=is_unquoted)


def read_delimited(lines: Iterable[str], dialect: Dialect) -> Iterator[Row]:
    """Yield the rows below the header, numbered from 1. Every value is a string."""
    header, table = dialect.header, _parse_lines(lines, dialect)
    if dialect.header_index is not None:
        _, cells = next(islice(table, dialect.header_index, None))
        header = header if isinstance(cells, Rejection) else cells
    names = _deduplicate_names(header)
    rows = (
        _join_broken_rows(table, header)
        if dialect.may_have_bare_line_breaks
        else (cells for _, cells in table)
    )
    for number, cells in enumerate(rows, 1):
        if isinstance(cells, Rejection):
            yield Row(number, cells)
        elif any(cells[len(names) :]):
            detail = f"The row has {len(cells)} cells, but the header has {len(names)}. Is a quote missing?"
            yield Row(number, Rejection("malformed_line", detail))
        elif _is_summary_row(cells):
            logger.info(f"Skipping row {number} of a table, which is a summary row: {', '.join(cells)[:80]}")
        elif "".join(cells).strip() and cells != header:
            cells += [""] * (len(names) - len(cells))
            record = {
                name: cell for name, title, cell in zip(names, header, cells, strict=False) if title or cell
            }
            # A CRLF inside a cell comes from how the file was saved, and is not part of the trace.
            yield Row(
                number, {name: cell.replace("\r\n", "\n") for name, cell in record.items()}, dump_json(record)
            )


def _parse_lines(lines: Iterable[str], dialect: Dialect) -> Iterator[tuple[int, _Cells]]:
    """Yield the number of each row's first line, and its cells."""
    row_lines: list[str] = []

    def record_lines() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line

    is_padded = all(cell.startswith(" ") for cell in dialect.header[1:])
    reader = csv.reader(record_lines(), delimiter=dialect.delimiter, skipinitialspace=is_padded, strict=True)
    while True:
        line_number = reader.line_num + 1
        row_lines.clear()
        try:
            cells: _Cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cells = Rejection("malformed_line", f"Line {line_number}: {error}.")
        is_malformed = isinstance(cells, Rejection)
        if dialect.delimiter == "\t" and (is_malformed or len(row_lines) > 1):
            # Many programs write TSV without quoting, so a quote at the start of a cell may be text.
            bare_rows = [line.rstrip("\r\n").split("\t") for line in row_lines]
            are_whole_rows = all(len(row) == len(dialect.header) for row in bare_rows if row != [""])
            if (are_whole_rows or len(row_lines) == 1) and max(map(len, row_lines)) <= MAX_ROW_CHARACTERS:
                yield from enumerate(bare_rows, line_number)
                continue
        if is_malformed and len(row_lines) > 1:
            raise ValueError(f"a quote opened on line {line_number} is not closed properly.")
        yield line_number, cells


def _join_broken_rows(table: Iterator[tuple[int, _Cells]], header: list[str]) -> Iterator[_Cells]:
    """Join the lines of a row whose inner cell has unquoted line breaks. Refuse the file if that is ambiguous."""
    width = len(header)
    pending: list[list[str]] = []
    pending_line_number, follows_prose = 0, False
    for line_number, cells in table:
        is_short = isinstance(cells, list) and len(cells) < width
        if isinstance(cells, list) and is_short and pending:
            pending.append(cells or [""])
            if (joined_width := 1 + sum(len(row) - 1 for row in pending)) < width:
                continue
            if joined_width == width and len(pending[0]) > 1 and not any(map(is_prose, cells[1:])):
                joined_row = "\n".join("\t".join(row) for row in pending).split("\t")
                pending, follows_prose = [], False
                yield joined_row
                continue
            if joined_width == width:
                raise _build_line_break_error(pending_line_number, width)
            pending.pop()
        if any(len(row) == 1 and row[0].strip() for row in pending):
            raise _build_line_break_error(pending_line_number, width)
        yield from pending  # These rows only omit their last, empty cells.
        pending = []
        if isinstance(cells, list) and is_short and "".join(cells).strip() and " " in cells[-1].strip():
            pending, pending_line_number = [cells], line_number
            continue
        if isinstance(cells, list) and "".join(cells).strip():
            if len(cells) == 1 < width and follows_prose:
                raise _build_line_break_error(line_number, width)
            follows_prose = " " in cells[-1].strip()
        yield cells
    if any(len(row) == 1 and row[0].strip() for row in pending) and (follows_prose or len(pending[0]) > 1):
        raise _build_line_break_error(pending_line_number, width)
    yield from pending


def _build_line_break_error(line_number: int, width: int) -> ValueError:
    return ValueError(
        f"line {line_number} has fewer than the header's {width} cells, so a cell may contain an unquoted line "
        "break. Save the file with quoted cells, or as JSON Lines."
    )


def _is_summary_row(cells: list[str]) -> bool:
    """Detect a spreadsheet's total row: one label such as `Total`, and otherwise only numbers."""
    if sum(map(len, cells)) > 24 * len(cells):
        return False
    filled_cells = [cell.strip() for cell in cells if cell.strip()]
    return bool(filled_cells and _SUMMARY_LABEL.fullmatch(filled_cells[0].rstrip(": "))) and not any(
        _WORD.search(cell) and not cell.startswith("=") for cell in filled_cells[1:]
    )


def _deduplicate_names(header: list[str]) -> list[str]:
    """Number a repeated name as pandas does, so that no column is lost."""
    return [
        f"{name}.{count}" if (count := header[:index].count(name)) else name
        for index, name in enumerate(header)
    ]
