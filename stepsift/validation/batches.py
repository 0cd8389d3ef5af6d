"""The history of a pool's batches. A batch is a new file, or the new rows of a changed file."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from stepsift.utils.storage import read_json

HISTORY_FILE = "batches.json"
QUARANTINE_FILE = "quarantined.json"


class Proportion(BaseModel):
    count: int
    total: int


class Batch(BaseModel):
    source: str
    digest: str
    """The digest of the whole file."""
    file_parsed_count: int
    file_rejected_count: int
    shares: dict[str, Proportion]
    """`rejected` among the batch's traces, and each defect among a sample of the others."""
    sample_size: int
    median_length: float | None
    """The median number of characters in a sampled response."""
    byte_frequencies: list[float]
    """The relative frequency of each of the 256 byte values in the sampled responses."""
    status: Literal["baseline", "passed", "accepted", "quarantined"] = "baseline"
    """`baseline` if there was no history to check it against."""
    failures: list[str] = []


def read_batches(quality_directory: Path) -> list[Batch]:
    """Read the history, oldest batch first. It is empty before the first run."""
    path = quality_directory / HISTORY_FILE
    return [Batch.model_validate(batch) for batch in read_json(path)["batches"]] if path.exists() else []


def build_batch_table(batches: list[Batch]) -> list[tuple[str, ...]]:
    """Build a table with a header and one row for each batch."""
    names = ("rejected", "truncated", "looping")
    rows = [("File", "Status", "New traces", *map(str.capitalize, names), "Median length")]
    for batch in batches:
        shares = [batch.shares[name] for name in names]
        cells = [f"{share.count / share.total:.0%}" if share.total else "" for share in shares]
        length = "" if batch.median_length is None else f"{batch.median_length:,.0f}"
        rows.append((batch.source, batch.status, f"{shares[0].total:,}", *cells, length))
    return rows
