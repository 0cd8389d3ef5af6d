"""Comparing two runs: which traces entered and left the subset, and why."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from stepsift.artifacts import Artifacts
from stepsift.errors import StepsiftError
from stepsift.lineage.run_records import RunRecord
from stepsift.lineage.store import DvcStore
from stepsift.prompt import Prompt
from stepsift.utils.storage import compute_digest, list_parts, read_table

_REQUIRED_OUTPUTS = ("artifacts/traces.parquet", "artifacts/rejected.parquet", "artifacts/selection.parquet")
_IRRELEVANT_SETTINGS = (
    *("pool.paths", "score.engine", "ray.", "validation.", "warmup.checkpoint_minutes"),
    *("study.", "sft.", "evaluate.", "tracking."),
)
# Keys that match an edited trace to its new id, most reliable first. A row number alone is not one: rows shift.
_MATCH_KEYS: tuple[Callable[[dict[str, Any]], Hashable], ...] = (
    lambda trace: (trace["question_id"], trace["source"], trace["row"], trace["candidate"]),
    lambda trace: (trace["response"], trace["source"]),
    lambda trace: (trace["question_id"], trace["teacher"]),
)
_MAX_QUESTION_LENGTH = 500


@dataclass(frozen=True)
class Changes:
    settings: dict[str, tuple[Any, Any]]
    """The old and new values of the changed settings that affect the subset."""
    kept: int
    traces: list[dict[str, Any]]
    """Each has change (entered or left), reason, id, source, row, detail and the start of its question."""


class _RunTraces:
    """One run's traces, with their selection status."""

    def __init__(self, artifacts: Artifacts) -> None:
        self._artifacts = artifacts
        selection = read_table(artifacts.selection, ["id", "rank", "selected", "why"]).to_pandas()
        locations = read_table(artifacts.traces, ["id", "source", "row"]).to_pandas()
        self.traces: pd.DataFrame = selection.merge(locations, on="id").set_index("id")
        self.selected_ids = self.traces.index[self.traces["selected"]]
        rejected = read_table(artifacts.rejected, ["id", "reason"]).drop_null().to_pydict()
        self.rejection_reasons = dict(zip(rejected["id"], rejected["reason"], strict=True))

    def list_absent_from(self, other: _RunTraces) -> list[dict[str, Any]]:
        """List the traces that `other` did not read at all, each with the digest of its response."""
        ids = self.traces.index.difference(other.traces.index).difference(list(other.rejection_reasons))
        columns = ["id", "question_id", "source", "row", "candidate", "teacher", "response"]
        return [
            row | {"response": compute_digest(row["response"])} for row in self._iterate_rows(ids, columns)
        ]

    def read_questions(self, ids: pd.Index) -> dict[str, str]:
        """Return the start of each trace's question, by id."""
        return {
            row["id"]: Prompt.from_json(row["prompt"]).question[:_MAX_QUESTION_LENGTH]
            for row in self._iterate_rows(ids, ["id", "prompt"])
        }

    def _iterate_rows(self, ids: pd.Index, columns: list[str]) -> Iterator[dict[str, Any]]:
        requested_ids = pa.array(ids, pa.string())
        for part in list_parts(self._artifacts.traces) if len(ids) else ():
            table = read_table(part, columns)
            yield from table.filter(pc.is_in(table["id"], requested_ids)).to_pylist()


def compare_runs(store: DvcStore, old: RunRecord, new: RunRecord) -> Changes:
    """Compare the subsets of two stored runs."""
    for record in (old, new):
        if record.subset is None:
            raise StepsiftError(f"Run {record.id} stopped after {record.until}, so it has no subset.")
    changed_settings = {
        key: (old.settings.get(key), value)
        for key, value in new.settings.items()
        if old.settings.get(key, value) != value and not key.startswith(_IRRELEVANT_SETTINGS)
    }
    if old.scorer != new.scorer:
        changed_settings["scorer"] = (old.scorer, new.scorer)
    with (
        store.open_snapshot({name: old.outputs[name] for name in _REQUIRED_OUTPUTS}) as old_snapshot,
        store.open_snapshot({name: new.outputs[name] for name in _REQUIRED_OUTPUTS}) as new_snapshot,
    ):
        return explain_changes(old_snapshot.artifacts, new_snapshot.artifacts, changed_settings)


def explain_changes(old: Artifacts, new: Artifacts, changed_settings: dict[str, tuple[Any, Any]]) -> Changes:
    """Give each trace that is in only one of two subsets its reason."""
    before, after = _RunTraces(old), _RunTraces(new)
    new_ids = _match_edits(before.list_absent_from(after), after.list_absent_from(before))
    old_ids = {new_id: old_id for old_id, new_id in new_ids.items()}
    traces = _list_changes("entered", after, before, old_ids, bool(changed_settings))
    traces += _list_changes("left", before, after, new_ids, bool(changed_settings))
    return Changes(changed_settings, len(before.selected_ids.intersection(after.selected_ids)), traces)


def _match_edits(removed: list[dict[str, Any]], added: list[dict[str, Any]]) -> dict[str, str]:
    """Return the new id of each edited trace, by its old id."""
    new_ids: dict[str, str] = {}
    for get_key in _MATCH_KEYS:
        matched, candidates = set(new_ids.values()), defaultdict(list)
        for trace in reversed(added):
            if trace["id"] not in matched:
                candidates[get_key(trace)].append(trace["id"])
        for trace in removed:
            if trace["id"] not in new_ids and candidates[get_key(trace)]:
                new_ids[trace["id"]] = candidates[get_key(trace)].pop()
    return new_ids


def _list_changes(
    change: str, run: _RunTraces, other: _RunTraces, edited_ids: dict[str, str], has_changed_settings: bool
) -> list[dict[str, Any]]:
    """List the traces that `run` selected and `other` did not, best first."""
    entered = change == "entered"
    ids = run.selected_ids.difference(other.selected_ids, sort=False)
    questions = run.read_questions(ids)
    changes = []
    for trace in run.traces.loc[ids].join(other.traces.add_prefix("other_")).reset_index().to_dict("records"):
        trace_id = trace["id"]
        if trace_id in edited_ids:
            reason, detail = "edited", f"{'was' if entered else 'now'} {edited_ids[trace_id]}"
        elif pd.notna(trace["other_source"]):
            reason = "settings changed" if has_changed_settings else "promoted" if entered else "displaced"
            ranks = [_format_rank(trace["rank"]), _format_rank(trace["other_rank"])][:: -1 if entered else 1]
            detail = f"rank {ranks[0]} to {ranks[1]}; {'was ' if entered else ''}{trace['other_why']}"
        elif trace_id in other.rejection_reasons:
            reason = "settings changed" if has_changed_settings else "new" if entered else "removed"
            detail = f"{'was' if entered else 'now'} rejected as {other.rejection_reasons[trace_id]}"
        else:
            reason, detail = "new" if entered else "removed", ""
        location = {"id": trace_id, "source": trace["source"], "row": trace["row"]}
        changes.append(
            {
                "change": change,
                "reason": reason,
                **location,
                "detail": detail,
                "question": questions[trace_id],
            }
        )
    return changes


def _format_rank(rank: float) -> str:
    return "none" if pd.isna(rank) else str(int(rank))
