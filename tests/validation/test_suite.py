import pyarrow as pa
import pytest

from stepsift import schemas
from stepsift.validation.suite import SpanSuite
from tests.validation.support import trace

VALID_SPANS = {
    "tokens": list(range(10)),
    "n_prompt": 3,
    "char_start": [0, 2, 4],
    "char_end": [2, 4, 10],
    "token_start": [0, 2, 4],
    "token_end": [2, 4, 6],
}


@pytest.fixture(scope="module")
def suite():
    return SpanSuite()


def run_suite(suite, changes, ids=("a", "b", "c")):
    traces = [trace("a\n好\n#### 7", row, id=trace_id) for row, trace_id in enumerate(ids, 1)]
    spans = [VALID_SPANS | {"id": trace_id} for trace_id in ids]
    spans[1] |= changes
    return suite.check(
        pa.Table.from_pylist(traces, schemas.TRACES), pa.Table.from_pylist(spans, schemas.SPANS)
    )


def test_valid_spans_pass(suite):
    assert run_suite(suite, {}) == []


@pytest.mark.parametrize(
    ("changes", "rule"),
    [
        ({"char_end": [2, 4, 11]}, "segments are in bounds in characters"),
        ({"char_start": [0, 3, 4]}, "segments are in order and tile the characters"),
        ({"token_start": [1, 2, 4]}, "segments are in order and tile the tokens"),
        ({"token_start": [0, 4, 2], "token_end": [4, 2, 6]}, "no segment is empty or reversed in tokens"),
        ({"char_start": [0, 2, 2], "char_end": [2, 2, 10]}, "no segment is empty or reversed in characters"),
        ({"token_end": [2, 4, 5]}, "the last segment ends with the tokens"),
        ({"char_start": [0, 2, 9], "char_end": [2, 9, 10]}, "there is one answer segment and it is last"),
        ({"char_end": []}, "a trace has an answer segment"),
        ({"token_end": [2, 6]}, "each segment has its four offsets"),
        ({"id": "z"}, "spans are in the order of their traces"),
        ({"n_prompt": 0}, "a prompt has tokens"),
    ],
)
def test_an_invalid_span_names_its_rule_and_row(suite, changes, rule):
    assert f"{rule}: pool.jsonl row 2" in run_suite(suite, changes)


def test_aslecs_segmentation_has_no_answer_rule(suite):
    assert run_suite(suite, {"split": "aslec", "char_start": [0, 2, 9], "char_end": [2, 9, 10]}) == []


def test_ids_must_be_unique(suite):
    assert run_suite(suite, {}, ids="aba") == ["ids are unique: pool.jsonl row 1, pool.jsonl row 3"]
