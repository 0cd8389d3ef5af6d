"""The expectations on each trace and on each of its segments."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

import great_expectations as gx
import great_expectations.expectations as expect
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from great_expectations.data_context.types.base import ProgressBarsConfig

from stepsift.errors import StepsiftError
from stepsift.grading.markers import find_last_marker
from stepsift.utils.storage import read_table

_UNITS = {"char": "characters", "token": "tokens"}
_MAX_LISTED_ROWS = 5


def _iterate_trace_expectations() -> Iterable[expect.Expectation]:
    yield expect.ExpectColumnValuesToBeUnique(column="id", description="ids are unique")
    yield _expect_equal("id", "spans_id", "spans are in the order of their traces")
    yield expect.ExpectColumnValuesToBeBetween(
        column="n_prompt", min_value=1, description="a prompt has tokens"
    )
    yield expect.ExpectColumnValuesToBeBetween(
        column="segments", min_value=1, description="a trace has an answer segment"
    )
    yield _expect_equal("segments", "longest_list", "each segment has its four offsets")


def _iterate_segment_expectations() -> Iterable[expect.Expectation]:
    for unit, name in _UNITS.items():
        yield _expect_greater(f"{unit}_end", f"{unit}_start", f"no segment is empty or reversed in {name}")
        yield _expect_greater(
            f"{unit}_length", f"{unit}_end", f"segments are in bounds in {name}", or_equal=True
        )
        yield _expect_equal(
            f"{unit}_start", f"{unit}_previous_end", f"segments are in order and tile the {name}"
        )
        yield _expect_equal(f"{unit}_end", f"{unit}_required_end", f"the last segment ends with the {name}")
    yield _expect_equal("holds_answer", "is_last", "there is one answer segment and it is last")


def _expect_equal(first: str, second: str, rule: str) -> expect.Expectation:
    return expect.ExpectColumnPairValuesToBeEqual(column_A=first, column_B=second, description=rule)


def _expect_greater(first: str, second: str, rule: str, or_equal: bool = False) -> expect.Expectation:
    return expect.ExpectColumnPairValuesAToBeGreaterThanB(
        column_A=first, column_B=second, or_equal=or_equal, description=rule
    )


def _get_list_lengths(lists: pa.ChunkedArray) -> np.ndarray:
    return pc.list_value_length(lists).to_numpy()


def _build_trace_frame(traces: pa.Table, spans: pa.Table) -> pd.DataFrame:
    counts = [_get_list_lengths(spans[f"{unit}_{side}"]) for unit in _UNITS for side in ("start", "end")]
    return pd.DataFrame(
        {
            "trace": np.arange(len(traces)),
            "id": traces["id"].to_pandas(),
            "spans_id": spans["id"].to_pandas(),
            "n_prompt": spans["n_prompt"].to_numpy(),
            "segments": np.min(counts, axis=0),
            "longest_list": np.max(counts, axis=0),
        }
    )


def _build_segment_frame(traces: pa.Table, spans: pa.Table) -> pd.DataFrame:
    trace = np.repeat(np.arange(len(spans)), _get_list_lengths(spans["char_end"]))
    is_last = np.diff(trace, append=-1) != 0
    lengths = {
        "char": pc.utf8_length(traces["response"]).to_numpy(),
        "token": _get_list_lengths(spans["tokens"]) - spans["n_prompt"].to_numpy() - 1,
    }
    columns = {"trace": trace, "is_last": is_last}
    for unit, length in lengths.items():
        start, end = (pc.list_flatten(spans[f"{unit}_{side}"]).to_numpy() for side in ("start", "end"))
        columns |= {
            f"{unit}_start": start,
            f"{unit}_end": end,
            f"{unit}_length": length[trace],
            f"{unit}_previous_end": np.roll(np.where(is_last, 0, end), 1),
            f"{unit}_required_end": np.where(is_last, length[trace], end),
        }
    markers = np.array([find_last_marker(response) for response in traces["response"].to_pylist()])
    has_answer_rule = pc.not_equal(spans["split"], "aslec").fill_null(True).to_numpy()
    answer = np.where((markers >= 0) & has_answer_rule, markers, lengths["char"] - 1)[trace]
    columns["holds_answer"] = (columns["char_start"] <= answer) & (answer < columns["char_end"])
    return pd.DataFrame(columns)


class SpanSuite:
    """Validates a part of `traces.parquet` together with the same part of `spans.parquet`."""

    def __init__(self) -> None:
        context = gx.get_context(mode="ephemeral")
        context.variables.progress_bars = ProgressBarsConfig(globally=False)
        asset = context.data_sources.add_pandas("pool").add_dataframe_asset("part")
        self._batches = asset.add_batch_definition_whole_dataframe("whole")
        self._levels = (
            (_build_trace_frame, gx.ExpectationSuite("traces", list(_iterate_trace_expectations()))),
            (_build_segment_frame, gx.ExpectationSuite("segments", list(_iterate_segment_expectations()))),
        )

    def check(self, traces: pa.Table, spans: pa.Table) -> list[str]:
        """Return one line for each expectation that fails, with the first rows that violate it."""
        if len(traces) != len(spans):
            return [f"each trace has spans: {len(traces):,} traces have {len(spans):,} rows of spans"]
        # The segment frame can be built only once the traces have passed.
        for build_frame, suite in self._levels:
            frame = build_frame(traces, spans)
            outcome = self._batches.get_batch({"dataframe": frame}).validate(suite, result_format="SUMMARY")
            failed = [result for result in outcome.results if not result.success]
            if failed:
                return [_describe_failure(result, frame, traces) for result in failed]
        return []


_get_suite = cache(SpanSuite)


def check_part(traces_path: Path, spans_path: Path) -> None:
    """Raise `StepsiftError`, naming the rows, if the files of one part fail the suite."""
    traces = read_table(traces_path, ["id", "source", "row", "response"])
    if failures := _get_suite().check(traces, read_table(spans_path)):
        raise StepsiftError("\n  ".join(["The spans fail these checks, at these rows:", *failures]))


def _describe_failure(
    result: gx.core.ExpectationValidationResult, frame: pd.DataFrame, traces: pa.Table
) -> str:
    failing_rows = frame["trace"][result.result["partial_unexpected_index_list"]].unique()[:_MAX_LISTED_ROWS]
    rows = ", ".join(f"{row['source']} row {row['row']}" for row in traces.take(failing_rows).to_pylist())
    return f"{result.expectation.description}: {rows}"
