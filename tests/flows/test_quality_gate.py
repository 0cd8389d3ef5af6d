"""The quality_gate stage, on generated and on real weekly batches."""

import gzip
import json
import re
import shlex
from random import Random

import pytest

from stepsift.artifacts import Artifacts
from stepsift.errors import StepsiftError
from stepsift.settings.file import parse_assignments
from stepsift.tasks.ingest import run_ingest
from stepsift.tasks.quality_gate import run_quality_gate
from stepsift.utils.storage import read_json, remove_path
from stepsift.validation.batches import read_batches
from tests.flows.support import read_files
from tests.support import settings_with, write_jsonl


def generate_rows(start, count, edit=lambda response: response):
    return [
        {
            "question": f"What is twice {number}?",
            "response": edit(
                f"We add {number} to itself.\nThat gives {2 * number}.\nThe answer is {2 * number}."
            ),
        }
        for number in range(start, start + count)
    ]


EMPTY = generate_rows(1000, 25, lambda response: "")
TRUNCATED = generate_rows(2000, 16, lambda response: response.partition(" itself")[0])


class Pool:
    def __init__(self, directory):
        self.directory = directory / "pool"
        self.artifacts = Artifacts.from_workspace(directory / "ws")

    def refresh(self, files, overrides=None):
        """Writes `files`, runs the gate and ingest, and returns the last batch."""
        for name, rows in files.items():
            write_jsonl(self.directory / f"{name}.jsonl", rows)
        settings = settings_with({"pool.paths": [str(self.directory)], **(overrides or {})})
        run_quality_gate(settings, self.artifacts)
        run_ingest(settings, self.artifacts)
        return read_batches(self.artifacts.quality)[-1]

    def count_traces(self):
        return read_json(self.artifacts.sources)["traces"]


@pytest.fixture
def pool(tmp_path):
    pool = Pool(tmp_path)
    assert pool.refresh({"week-1": generate_rows(0, 300)}).status == "baseline"
    return pool


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (EMPTY + TRUNCATED, r"25 of 41 traces are rejected \(61%\)(?s:.*)16 of 16 traces are truncated"),
        (EMPTY, "25 of 25 traces are rejected"),
        (generate_rows(400, 30, lambda response: "Let me check that again. " * 6 + response), "are looping"),
        (generate_rows(400, 30, lambda response: "I'm sorry, but I cannot help with that."), "are refusals"),
        (
            generate_rows(400, 30, lambda response: f"#### {response.split()[-1]}"),
            "median response has 9 char",
        ),
        (
            generate_rows(
                400, 30, lambda response: "先把这个数和它自己相加，再写出所得的结果，就是所求的答案。"
            ),
            "drifted",
        ),
    ],
)
def test_broken_batch_fails_and_changes_no_output(pool, rows, expected):
    files = read_files(pool.artifacts.root)
    with pytest.raises(StepsiftError, match=rf"week-2\.jsonl(?s:.*){expected}"):
        pool.refresh({"week-2": rows})
    assert read_files(pool.artifacts.root) == files


def test_small_batch_with_one_defect_passes(pool):
    assert pool.refresh({"week-2": generate_rows(400, 2) + TRUNCATED[:1]}).status == "passed"


@pytest.mark.parametrize(("index", "status", "trace_count"), [(0, "accepted", 341), (1, "quarantined", 300)])
def test_options_in_the_message_apply_to_that_version_of_the_file(pool, index, status, trace_count):
    with pytest.raises(StepsiftError) as raised:
        pool.refresh({"week [2]": EMPTY + TRUNCATED})
    overrides = parse_assignments(shlex.split(re.findall(r"--set (.*)  \(", str(raised.value))[index]))
    assert (pool.refresh({}, overrides).status, pool.count_traces()) == (status, trace_count)
    with pytest.raises(StepsiftError, match="rejected"):
        pool.refresh({"week [2]": EMPTY * 3}, overrides)


def test_automatic_quarantine_admits_other_files_and_the_repaired_file(pool):
    overrides = {"quality.on_failure": "quarantine"}
    batch = pool.refresh({"week-2": EMPTY + TRUNCATED, "week-3": generate_rows(400, 50)}, overrides)
    assert (batch.status, pool.count_traces()) == ("quarantined", 350)
    assert (pool.refresh({"week-2": generate_rows(500, 41)}, overrides).status, pool.count_traces()) == (
        "passed",
        391,
    )


@pytest.mark.parametrize("on_failure", ["fail", "quarantine"])
def test_only_the_new_rows_of_a_changed_file_are_checked(pool, on_failure):
    rows = generate_rows(0, 400) + EMPTY[:10]
    pool.refresh({"week-1": rows})
    batch = pool.refresh({"week-1": rows[1:] + generate_rows(400, 5)})
    assert batch.shares["rejected"].model_dump() == {"count": 0, "total": 5}
    with pytest.raises(StepsiftError, match="16 of 16 traces are truncated"):
        pool.refresh(
            {"week-1": rows[1:] + generate_rows(400, 5) + TRUNCATED}, {"quality.on_failure": on_failure}
        )


def test_files_ingested_before_the_stage_existed_are_the_history(pool):
    remove_path(pool.artifacts.quality)
    with pytest.raises(StepsiftError, match=r"^\S*week-2\.jsonl"):
        pool.refresh({"week-2": EMPTY + TRUNCATED})


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["mixed", "noisy", "single", "verified", "science", "code_output", "code_long"]
)
def test_ten_ordinary_weeks_of_real_traces_raise_no_alarm(shared_data, tmp_path, name):
    with gzip.open(shared_data / "pools" / f"{name}.jsonl.gz") as file:
        rows = [json.loads(line) for line in file]
    rows = rows[Random(0).randrange(max(len(rows) - 1100, 1)) :][:1100]
    pool, size = Pool(tmp_path), len(rows) // 11
    statuses = [pool.refresh({f"week-{week}": rows[week * size :][:size]}).status for week in range(11)]
    assert statuses == ["baseline"] + ["passed"] * 10
