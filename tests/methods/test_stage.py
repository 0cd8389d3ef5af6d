import pandas as pd
import pytest

from stepsift.artifacts import Artifacts
from stepsift.errors import StepsiftError
from stepsift.tasks.debias import run_debias
from stepsift.tasks.ingest import run_ingest
from stepsift.tasks.score import run_score
from stepsift.tasks.select import run_select
from stepsift.tasks.validate import run_validate
from tests.support import read_jsonl, settings_with, write_jsonl


def test_select_writes_the_subset_by_quota_and_stable_arms(tmp_path, tiny_model):
    rows = [
        {"question": f"Count to {k}.", "response": "Next one.\n" * k + f"A: {k}", "topic": "ab"[k > 6]}
        for k in range(1, 11)
    ]
    pool = write_jsonl(tmp_path / "pool.jsonl", rows)
    values = {"model.name": str(tiny_model), "pool.paths": [str(pool)], "score.dtype": "float32"}
    values |= {"select.method": "longest", "select.quota_by": "topic", "select.quota": 2}
    settings, artifacts = (
        settings_with(values | {"study.seeds": [0, 1]}),
        Artifacts.from_score_directory(tmp_path / "out"),
    )
    run_ingest(settings, artifacts)
    run_validate(settings, artifacts)
    run_score(settings, artifacts, tiny_model)
    run_debias(settings, artifacts)
    run_select(settings, artifacts)

    assert read_jsonl(artifacts.subset) == [rows[k] for k in (9, 8, 5, 4)]
    selection = pd.read_parquet(artifacts.selection)
    assert selection["why"][2] == "better traces filled its quota"
    arm = pd.read_parquet(artifacts.get_arm_path("selected", 1))
    assert arm.to_dict("list") == {"id": sorted(selection["id"][selection["selected"]])}
    assert len(pd.read_parquet(artifacts.get_arm_path("random", 1))) == 4

    before = artifacts.get_arm_path("selected", 0).read_bytes()
    run_select(settings_with(values | {"study.arms": ["selected"], "study.seeds": [0]}), artifacts)
    assert [path.read_bytes() for path in artifacts.arms.iterdir()] == [before]


def test_the_pools_own_columns_rank_filter_and_resolve_name_clashes(tmp_path, tiny_model):
    rows = [
        {"question": f"Is {n} odd?", "response": f"Think.\nA: {n}", "meta": {"level": n % 3}, "entropy": -n}
        for n in range(6)
    ]
    values = {"model.name": str(tiny_model), "pool.paths": [str(write_jsonl(tmp_path / "pool.jsonl", rows))]}
    values |= {"score.engine": "none", "select.count": 2}
    artifacts = Artifacts.from_score_directory(tmp_path / "out")
    for run_stage in (run_ingest, run_validate, run_score, run_debias):
        run_stage(settings_with(values), artifacts)

    def select_rows(**select):
        run_select(
            settings_with(values | {f"select.{key}": value for key, value in select.items()}), artifacts
        )
        return [rows.index(record) for record in read_jsonl(artifacts.subset)]

    assert select_rows(by="record.entropy", where="meta.level >= 1 and row > 2") == [2, 4]
    (tmp_path / "mine.py").write_text(
        "def rank(table):\n    return table['meta.level'] - table['record.entropy']\n"
    )
    assert select_rows(by=f"{tmp_path}/mine.py:rank") == [5, 4]
    assert sorted(index % 3 for index in select_rows(quota_by=["meta.level"], quota=1, count=9)) == [0, 1, 2]
    with pytest.raises(StepsiftError, match=r"record\.entropy or scores\.entropy"):
        select_rows(by="entropy")
    with pytest.raises(StepsiftError, match=r"score\.engine=local"):
        select_rows(method="grace")


def test_a_target_from_the_pool_selects_its_own_question_by_the_scorers_embedding(tmp_path, tiny_model):
    rows = [
        {"question": f"What is {word}?", "response": "Think.\nA: 1"} for word in ("red", "a cat", "2 + 2")
    ]
    values = {"model.name": str(tiny_model), "pool.paths": [str(write_jsonl(tmp_path / "pool.jsonl", rows))]}
    values |= {"select.targets": str(write_jsonl(tmp_path / "targets.jsonl", rows[1:2])), "select.count": 1}
    artifacts = Artifacts.from_score_directory(tmp_path / "out")
    for run_stage in (run_ingest, run_validate, run_score, run_debias, run_select):
        run_stage(settings_with(values), artifacts)
    assert read_jsonl(artifacts.subset) == rows[1:2]
