"""Reading the rows of a file in any supported format and compression."""

import io
import lzma
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, TextIO
from xml.etree import ElementTree

import pyarrow as pa
import pyarrow.parquet as pq

from stepsift.data.arrow_types import convert_to_records
from stepsift.data.readers.delimited import Dialect, detect_dialect, read_delimited
from stepsift.data.readers.files import COMPRESSIONS, PoolFile, get_format_suffix
from stepsift.data.readers.json_rows import CHUNK_SIZE, is_json_document, read_json_document, read_json_lines
from stepsift.data.readers.row import ENCODING_ADVICE, MAX_ROW_CHARACTERS, Row
from stepsift.errors import StepsiftError
from stepsift.settings.pool import PoolSettings

_MAX_BATCH_BYTES = 16 << 20
_MAX_BATCH_ROWS = 1024
_PROGRESS_INTERVAL_ROWS = 1024
_ARROW_FILE_MAGIC = b"ARROW1"


class RowReader:
    """Detects the format of a file, and reads its rows any number of times."""

    def __init__(self, file: PoolFile, settings: PoolSettings) -> None:
        self.file = file
        self.settings = settings
        self.arrow_schema: pa.Schema | None = None
        """The column types, if the format has any."""
        self._dialect: Dialect | None = None
        with self._translate_errors():
            self._read_rows = self._detect_format()

    @property
    def delimiter(self) -> str | None:
        """The delimiter of a CSV or TSV file, and None for other formats."""
        return self._dialect.delimiter if self._dialect else None

    def read(self, advance: Callable[[float], None] = lambda _: None) -> Iterator[Row]:
        """Yield every row, calling `advance` with the number of bytes read since its last call."""
        with self._translate_errors(), pa.OSFile(str(self.file.path)) as source:
            offset = 0
            for row in self._read_rows(source):
                yield row
                if row.number % _PROGRESS_INTERVAL_ROWS == 0 and not source.closed and source.tell() > offset:
                    advance(source.tell() - offset)
                    offset = source.tell()
            advance(self.file.path.stat().st_size - offset)

    def _detect_format(self) -> Callable[[pa.NativeFile], Iterator[Row]]:
        suffix = get_format_suffix(self.file.path.name)
        with pa.OSFile(str(self.file.path)) as source:
            if suffix == ".parquet":
                self.arrow_schema = pq.read_schema(source).remove_metadata()
                return lambda source: _convert_batches(_read_parquet_batches(source))
            if suffix in (".arrow", ".feather"):
                self.arrow_schema = _open_arrow(source).schema.remove_metadata()
                return lambda source: _convert_batches(_read_arrow_batches(source))
            with self._open_text(source, errors="surrogateescape") as stream:
                start = stream.read(CHUNK_SIZE)
        head = start.lstrip()
        if start.startswith("PK\x03\x04"):
            raise ValueError("it is a zip archive or an Excel workbook. Extract it, or save it as CSV.")
        if "\0" in head[:4]:
            raise UnicodeError
        if suffix == ".xml":
            return self._bind_text_reader(_read_xml)
        if head.startswith("<|start|>"):
            return self._bind_text_reader(_read_rendered_text)
        if head and (suffix in (".csv", ".tsv") or not ("json" in suffix or head.startswith(("{", "[")))):
            dialect = self._dialect = detect_dialect(start, self.settings.configured_columns)
            return self._bind_text_reader(lambda stream: read_delimited(stream, dialect), newline="")
        if is_json_document(head, suffix):
            return self._bind_text_reader(read_json_document)
        return self._bind_text_reader(
            read_json_lines, errors="surrogateescape"
        )  # Bad bytes cost only their line.

    def _bind_text_reader(
        self, read_text: Callable[[TextIO], Iterator[Row]], **options: Any
    ) -> Callable[[pa.NativeFile], Iterator[Row]]:
        def read_rows(source: pa.NativeFile) -> Iterator[Row]:
            with self._open_text(source, **options) as stream:
                yield from read_text(stream)

        return read_rows

    def _open_text(self, source: pa.NativeFile, **options: Any) -> TextIO:
        if (compression := COMPRESSIONS.get(self.file.path.suffix.lower())) == "xz":
            stream = lzma.LZMAFile(source)  # noqa: SIM115
        else:
            stream = pa.input_stream(source, compression=compression)
        encoding = "utf-8-sig" if self.settings.encoding == "utf-8" else self.settings.encoding
        return io.TextIOWrapper(io.BufferedReader(stream, CHUNK_SIZE), encoding, **options)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        source = self.file.source
        try:
            yield
        except UnicodeError as error:
            raise StepsiftError(
                f"{source} is not {self.settings.encoding} text. {ENCODING_ADVICE}"
            ) from error
        except (
            OSError,
            EOFError,
            ValueError,
            lzma.LZMAError,
            ElementTree.ParseError,
            pa.ArrowException,
        ) as error:
            raise StepsiftError(f"{source} cannot be read: {error}") from error


def _read_parquet_batches(source: pa.NativeFile) -> Iterator[pa.RecordBatch]:
    file = pq.ParquetFile(source, pre_buffer=False, buffer_size=CHUNK_SIZE)
    byte_count = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
    yield from file.iter_batches(_choose_batch_size(file.metadata.num_rows, byte_count), use_threads=False)


def _open_arrow(source: pa.NativeFile) -> Any:
    """`datasets` writes Arrow's stream format, and most other programs its file format."""
    is_file_format = source.read_at(len(_ARROW_FILE_MAGIC), 0) == _ARROW_FILE_MAGIC
    source.seek(0)
    return pa.ipc.open_file(source) if is_file_format else pa.ipc.open_stream(source)


def _read_arrow_batches(source: pa.NativeFile) -> Iterator[pa.RecordBatch]:
    reader = _open_arrow(source)
    is_stream = isinstance(reader, pa.RecordBatchReader)
    for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
        batch_size = _choose_batch_size(len(batch), batch.nbytes)
        yield from (batch.slice(start, batch_size) for start in range(0, len(batch), batch_size))


def _choose_batch_size(row_count: int, byte_count: int) -> int:
    return min(_MAX_BATCH_ROWS, 1 + _MAX_BATCH_BYTES * row_count // (1 + byte_count))


def _convert_batches(batches: Iterator[pa.RecordBatch]) -> Iterator[Row]:
    for number, record in enumerate(chain.from_iterable(map(convert_to_records, batches)), 1):
        yield Row.from_record(number, record)


def _read_rendered_text(stream: TextIO) -> Iterator[Row]:
    yield Row.from_record(1, {"text": stream.read(MAX_ROW_CHARACTERS + 1)})


def _read_xml(stream: TextIO) -> Iterator[Row]:
    """Yield a row for each element whose children are all leaves, as ASDiv's `<Problem>` elements are."""
    elements = ElementTree.parse(stream).iter()
    records = (
        element.attrib | {child.tag: (child.text or "").strip() for child in element}
        for element in elements
        if len(element) and not any(map(len, element))
    )
    for number, record in enumerate(records, 1):
        yield Row.from_record(number, record)
