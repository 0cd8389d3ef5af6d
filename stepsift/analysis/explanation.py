"""Finding the traces and rejected rows that a user's query names."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from stepsift.analysis.ranked_pool import is_selection_saved, load_ranked_pool
from stepsift.analysis.traces import TraceView, Turn, format_origin, load_trace_views, parse_turns
from stepsift.artifacts import Artifacts
from stepsift.errors import StepsiftError
from stepsift.settings import Settings
from stepsift.utils.storage import read_table
from stepsift.utils.tables import find_rows

_MAX_ROW_DIGITS = 17


@dataclass(frozen=True)
class RejectedRow:
    origin: str
    reason: str
    detail: str
    turns: list[Turn]
    response: str | None
    """None, with no turns, if the trace was rejected before it was stored."""


@dataclass(frozen=True)
class Explanation:
    traces: list[TraceView]
    rejected: list[RejectedRow]
    saved: bool
    """False if no subset has been written with these settings."""


def build_explanation(settings: Settings, artifacts: Artifacts, query: str) -> Explanation:
    """Load what `query` names: an id, a prefix of one, or FILE:ROW, which also finds rows without a trace."""
    valid = _filter_matches(read_table(artifacts.traces, ["id", "source", "row"]), query)
    rejected = _filter_matches(read_table(artifacts.rejected), query)
    if not len(valid) + len(rejected):
        raise StepsiftError(
            f"No trace matches {query!r}. Give an id from scores.parquet or rejected.parquet, "
            "its first characters, or FILE:ROW."
        )
    valid_ids = valid["id"].to_pylist()
    matching_ids = sorted({*valid_ids, *rejected["id"].drop_null().to_pylist()})
    if ":" not in query and len(matching_ids) > 1:
        raise StepsiftError(
            f"{len(matching_ids):,} ids begin with {query!r}, such as {matching_ids[0]} and {matching_ids[1]}. "
            "Give more characters."
        )
    rejected_rows = [
        _load_rejected_row(row, artifacts, row["id"] not in valid_ids) for row in rejected.to_pylist()
    ]
    if not valid_ids:
        return Explanation([], rejected_rows, saved=True)
    pool = load_ranked_pool(settings, artifacts)
    views = load_trace_views(settings, artifacts, pool, valid_ids)
    return Explanation(list(views.values()), rejected_rows, is_selection_saved(settings, artifacts, pool))


def _filter_matches(table: pa.Table, query: str) -> pa.Table:
    source, colon, row = query.rpartition(":")
    if not (colon and row.isdecimal() and len(row) <= _MAX_ROW_DIGITS):
        return table.filter(pc.starts_with(table["id"], query.lower()))
    same_row = table.filter(pc.equal(table["row"], int(row)))
    suffix = Path(source).parts
    same_source = [Path(path).parts[-len(suffix) :] == suffix for path in same_row["source"].to_pylist()]
    return same_row.filter(pa.array(same_source, pa.bool_()))


def _load_rejected_row(row: dict[str, Any], artifacts: Artifacts, with_text: bool) -> RejectedRow:
    turns, response = [], None
    if with_text and row["id"] and artifacts.ingested.exists():
        for trace in find_rows(artifacts.ingested, [row["id"]], ["prompt", "response"])[:1]:
            turns, response = parse_turns(trace["prompt"], artifacts), trace["response"]
    return RejectedRow(format_origin(row), row["reason"], row["detail"] or "", turns, response)
