import shutil
import subprocess
import sys

import pyarrow as pa
import pytest

from stepsift import schemas
from stepsift.artifacts import Artifacts
from stepsift.errors import StepsiftError
from stepsift.tasks.validate import run_validate
from stepsift.tokenization.encoder import Encoder
from stepsift.utils.storage import compute_file_digest, list_parts, read_table, write_table
from stepsift.validation.suite import check_part
from tests.chat_templates import read_template, save_byte_tokenizer
from tests.support import settings_with
from tests.validation.support import InProcessWorker, trace, write_ingested

pytestmark = pytest.mark.slow

FIRST = [trace("Add 2. Then stop.", 1), trace("word " * 100, 2), trace("a\nb\n#### 7", 3)]
SECOND = [trace("One. Two.\n\nThree.", 4, step_starts=[0, 11])]
ALL_TOO_LONG = [trace("other " * 100, 5)]


def build_rejections(reason, count=1):
    return [
        {"source": "pool.jsonl", "row": 6 + index, "reason": reason, "detail": ""} for index in range(count)
    ]


def compute_output_digests(artifacts):
    return {
        part.name: compute_file_digest(part)
        for table in (artifacts.spans, artifacts.rejected)
        for part in list_parts(table)
    }


@pytest.fixture(autouse=True)
def check_in_process(monkeypatch):
    """The module-scoped `validated` is built before this applies, so it uses the real worker."""
    monkeypatch.setattr("stepsift.tasks.validate.WorkerProcess", InProcessWorker)


@pytest.fixture(scope="module")
def values(smollm):
    return {"model.name": str(smollm), "model.max_tokens": 100}


@pytest.fixture(scope="module")
def validated(tmp_path_factory, values):
    artifacts = Artifacts.from_score_directory(tmp_path_factory.mktemp("validated"))
    write_ingested(artifacts, FIRST, SECOND, ALL_TOO_LONG, [], rejected=build_rejections("duplicate"))
    run_validate(settings_with(values), artifacts)
    return artifacts


@pytest.fixture
def artifacts(validated, tmp_path):
    return Artifacts.from_score_directory(shutil.copytree(validated.root, tmp_path / "copy"))


def test_each_trace_has_spans_or_a_reason(artifacts):
    assert [part.name for part in list_parts(artifacts.traces)] == [
        part.name for part in list_parts(artifacts.spans)
    ]
    traces, spans = read_table(artifacts.traces), read_table(artifacts.spans)
    assert spans.schema.equals(schemas.SPANS) and traces["id"] == spans["id"]
    by_row = dict(zip(traces["row"].to_pylist(), spans.to_pylist(), strict=True))
    assert {row: (span["split"], span["char_start"], span["char_end"]) for row, span in by_row.items()} == {
        1: ("sentence", [0, 7], [7, 17]),
        3: ("line", [0, 2, 4], [2, 4, 10]),
        4: ("given", [0, 11], [11, 17]),
    }
    assert (by_row[1]["token_start"], by_row[1]["token_end"]) == ([0, 4], [4, 7])
    rejected = read_table(artifacts.rejected, ["row", "reason"]).to_pydict()
    assert rejected == {"row": [2, 5, 6], "reason": ["too_long", "too_long", "duplicate"]}


def test_a_cached_run_imports_nothing_heavy(artifacts, values):
    before = compute_output_digests(artifacts)
    script = f"""
import pathlib, sys
from stepsift.artifacts import Artifacts
from stepsift.settings import Settings
from stepsift.settings.file import override_settings
from stepsift.tasks.validate import run_validate
directory = pathlib.Path({str(artifacts.root)!r})
run_validate(override_settings(Settings(), {values!r}), Artifacts.from_score_directory(directory))
assert not {{"transformers", "great_expectations", "torch"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert compute_output_digests(artifacts) == before


def test_only_a_damaged_entry_is_recomputed(artifacts, values):
    before = compute_output_digests(artifacts)
    damaged, *intact = sorted(artifacts.cache.glob("spans/*/spans.parquet"))
    damaged.write_bytes(b"damaged")
    modification_times = [part.stat().st_mtime_ns for part in intact]
    run_validate(settings_with(values), artifacts)
    assert compute_output_digests(artifacts) == before
    assert [part.stat().st_mtime_ns for part in intact] == modification_times


def test_keys_and_names_change_with_the_spans_alone(artifacts, values):
    names, keys = set(compute_output_digests(artifacts)), set(read_table(artifacts.spans)["key"].to_pylist())
    run_validate(settings_with(values | {"steps.split": "line"}), artifacts)
    assert len(set(compute_output_digests(artifacts)) - names) == 1
    assert len(set(read_table(artifacts.spans)["key"].to_pylist()) - keys) == 1


def test_too_many_invalid_traces_stop_the_run_but_filters_do_not(artifacts, values):
    write_ingested(artifacts, FIRST, rejected=build_rejections("held_out", 20))
    run_validate(settings_with(values), artifacts)
    write_ingested(artifacts, FIRST, rejected=build_rejections("malformed", 2))
    with pytest.raises(
        StepsiftError, match=r"(?s)3 of 5 .*malformed 2, too_long 1.*pool.jsonl row 2: too_long"
    ):
        run_validate(settings_with(values), artifacts)
    assert len(read_table(artifacts.rejected)) == 3


def test_a_pool_with_nothing_valid_says_why(artifacts, values):
    write_ingested(artifacts, ALL_TOO_LONG, rejected=build_rejections("benchmark_overlap", 2))
    with pytest.raises(StepsiftError, match=r"No valid trace.* 3 read.*benchmark_overlap 2, too_long 1"):
        run_validate(settings_with(values), artifacts)
    write_ingested(artifacts)
    with pytest.raises(StepsiftError, match="holds no traces"):
        run_validate(settings_with(values), artifacts)


def test_an_id_in_two_parts_stops_the_run(artifacts, values):
    write_ingested(artifacts, FIRST, [FIRST[0] | {"row": 9}])
    with pytest.raises(StepsiftError, match=r"ids are unique.*row 9"):
        run_validate(settings_with(values), artifacts)


def test_an_invalid_span_stops_the_run(artifacts):
    traces, spans = list_parts(artifacts.traces)[0], list_parts(artifacts.spans)[0]
    invalid = [span | {"tokens": span["tokens"][:-1]} for span in read_table(spans).to_pylist()]
    write_table(pa.Table.from_pylist(invalid, schemas.SPANS), spans)
    with pytest.raises(StepsiftError, match=r"in bounds in tokens: pool.jsonl row"):
        check_part(traces, spans)


def test_the_thinking_mode_follows_the_pool_and_is_part_of_the_cache_key(tmp_path):
    save_byte_tokenizer(tmp_path / "model", read_template("qwen3_v2"))
    settings = settings_with({"model.name": str(tmp_path / "model")})
    artifacts, tokenizer = (
        Artifacts.from_score_directory(tmp_path / "out"),
        Encoder(tmp_path / "model").tokenizer,
    )
    for parts, prompt_ending in (
        ([SECOND], "</think>\n\n"),
        ([SECOND, [trace("<think>a</think>7")]], "assistant\n"),
    ):
        write_ingested(artifacts, *parts)
        run_validate(settings, artifacts)
        spans = read_table(artifacts.spans).to_pylist()
        assert len(spans) == len(parts)
        assert all(
            tokenizer.decode(span["tokens"][: span["n_prompt"]]).endswith(prompt_ending) for span in spans
        )
