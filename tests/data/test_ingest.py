import json
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stepsift.data import parsing
from stepsift.data.export.subset import write_subset
from stepsift.errors import StepsiftError
from stepsift.tasks.ingest import get_pool_state
from stepsift.utils.storage import read_json
from tests.support import settings_with, write_jsonl

reusing_directory = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)


def build_rows(count):
    return [{"question": f"Question {n // 2}", "response": f"Response {n}"} for n in range(count)]


def read_parts(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


texts = st.text(st.characters(), max_size=6) | st.sampled_from(["a", "b", " ", "<think>a</think>b"])
lines = st.one_of(
    st.builds(lambda q, r: (json.dumps({"question": q, "response": r}), 1), texts, texts | st.none()),
    st.builds(
        lambda q, r: (json.dumps({"problem": q, "generations": r}), len(r)),
        texts,
        st.lists(texts, min_size=1, max_size=3),
    ),
    st.sampled_from(
        [("", 0), ('{"question": ', 1), ("7", 1), ('{"messages": [{"role": "user", "content": "a"}]}', 1)]
    ),
)


@reusing_directory
@given(st.lists(lines, max_size=12))
def test_every_trace_read_is_kept_or_rejected(ingest, tmp_path, written):
    written = [(json.dumps(build_rows(1)[0]), 1), *written]
    (path := tmp_path / "pool.jsonl").write_text("\n".join(line for line, _ in written))
    result = ingest(path)
    accounted = sorted([*result["row"], *(row for row, _ in result.reasons)])
    assert accounted == [row for row, (_, count) in enumerate(written, 1) for _ in range(count)]
    assert len(set(result["id"])) == len(result.traces)
    assert read_json(result.artifacts.sources)["traces"] == len(accounted)


KEYS = [
    "question",
    "response",
    "messages",
    "role",
    "content",
    "type",
    "text",
    "steps",
    "generations",
    "answer",
]
KEYS += ["tools", "tool_calls", "options", "history", "images", "reasoning", "solution", "teacher", "system"]
values = st.recursive(
    st.sampled_from(
        [None, True, 1, 0.5, "", "user", "assistant", "image", "Three whole words.", "[1", "\ud800"]
    ),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=6,
)
messages = st.lists(
    st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant"]), "content": values}), max_size=3
)


@settings(reusing_directory, max_examples=100)
@given(
    st.sampled_from([{}, {"question": "Why?"}, *build_rows(1)]),
    st.dictionaries(st.sampled_from(KEYS), values | messages, max_size=3),
)
def test_no_record_gives_a_traceback(ingest, tmp_path, base, changes):
    with suppress(StepsiftError):
        result = ingest([base | changes])
        write_subset(result.artifacts, result["id"][-1:], tmp_path / "subset.jsonl")


def test_appending_rows_leaves_full_parts_as_they_were(ingest, monkeypatch):
    monkeypatch.setattr(parsing, "MAX_PART_TRACES", 4)
    before = read_parts(ingest([*build_rows(7), build_rows(1)[0]]).artifacts.ingested)
    after = read_parts(ingest([*build_rows(7), build_rows(1)[0], *build_rows(12)[7:]]).artifacts.ingested)
    assert (len(before), len(after)) == (2, 4)
    assert before.items() < after.items()


def test_an_unchanged_file_is_not_parsed_again_unless_its_cache_is_corrupt(ingest):
    artifacts = ingest(build_rows(4)).artifacts
    expected = read_parts(artifacts.ingested)
    (entry,) = artifacts.cache.glob("pool/parsed/*/entry.json")
    written = entry.stat().st_mtime_ns
    ingest(build_rows(4))
    assert entry.stat().st_mtime_ns == written
    (entry.parent / next(iter(expected))).write_bytes(b"corrupt")
    assert read_parts(ingest(build_rows(4)).artifacts.ingested) == expected


def test_only_settings_that_change_the_traces_invalidate_the_parse_cache(ingest):
    def list_entries(**overrides):
        return list(ingest(build_rows(4), **overrides).artifacts.cache.glob("pool/parsed/*"))

    assert list_entries() == list_entries(pool__held_out_share=0.5, seed=3) != list_entries(pool__turns="all")


def test_pool_state_follows_content_only(ingest, tmp_path):
    benchmark = write_jsonl(tmp_path / "test.jsonl", [{"question": "Other", "answer": 1}])
    artifacts = ingest(build_rows(2)).artifacts
    settings = settings_with(
        {"pool.paths": [str(tmp_path / "pool.jsonl")], "evaluate.benchmarks": [str(benchmark)]}
    )
    first = get_pool_state(settings, artifacts)
    ingest(build_rows(2))
    assert get_pool_state(settings, artifacts) == first
    write_jsonl(benchmark, [{"question": "Other", "answer": 2}])
    second = get_pool_state(settings, artifacts)
    ingest(build_rows(3))
    assert first != second != get_pool_state(settings, artifacts)


def test_duplicates_name_the_row_they_repeat(ingest, tmp_path):
    first, second = (
        write_jsonl(tmp_path / "a.jsonl", build_rows(3)),
        write_jsonl(tmp_path / "b.jsonl", build_rows(4)[2:]),
    )
    result = ingest(first, second)
    assert [(row["source"], row["row"], row["detail"]) for row in result.rejected] == [
        (str(second), 1, f"It repeats row 3 of {first}.")
    ]
    assert sorted(result["id"]) == sorted(ingest(second, first)["id"])


def test_near_duplicates_are_a_setting_and_do_not_depend_on_order(ingest):
    long_question = " ".join(f"Clause {word} holds." for word in "abcdefghijklmnopqrstuvwxyz")
    text = " ".join(f"step {n} gives {n * n}" for n in range(60))
    pool = [
        {"question": long_question, "response": text},
        {"question": long_question.upper(), "response": text + " Done."},
        {"question": long_question, "response": "Another way."},
        {"question": long_question, "response": "Yet a third way."},
        {"question": "Something else", "response": text},
    ]
    assert not ingest(pool).rejected
    result = ingest(pool, clean__near_duplicates=True)
    assert result.reasons in ([(1, "near_duplicate")], [(2, "near_duplicate")])
    assert sorted(result["id"]) == sorted(ingest(pool[::-1], clean__near_duplicates=True)["id"])


def test_matching_the_gold_is_a_setting(ingest):
    responses = ["So \\boxed{1,000}.", "The answer is 999.", "No idea"]
    pool = [{"question": "How many?", "response": text, "answer": 1000.0} for text in responses]
    pool.append({"question": "No gold?", "response": "#### 3", "answer": None})
    pool.append({"question": "Half?", "response": "Of 2 it is 0.5.", "answer": "\\frac{1}{2}"})
    assert not ingest(pool).rejected
    assert ingest(pool, clean__match_gold=True).reasons == [(2, "wrong_answer"), (3, "wrong_answer")]


def test_a_pool_without_rows_is_refused(ingest):
    with pytest.raises(StepsiftError, match="no rows"):
        ingest([])
