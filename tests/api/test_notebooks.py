"""The Python interface on in-memory pools and tables, and selecting by the user's own signals."""

import html
import re
import shutil
import sys
from pathlib import Path

import datasets
import pandas as pd
import pytest

import stepsift
from stepsift.api import tables
from stepsift.methods.ranker import Ranker
from stepsift.workspace.creation import update_settings
from stepsift.workspace.paths import Workspace
from tests.api.support import read_tree, write_file
from tests.support import read_jsonl, write_jsonl

FLOAT32 = {"score.dtype": "float32"}


@pytest.fixture(scope="module")
def rows(release_template):
    """Six questions with four candidates each. `reward` is distinct, and rises with the row."""
    records = read_jsonl(release_template / "generated" / "pool.jsonl")[:24]
    return [
        record | {"id": f"mine-{index}", "source": "ab"[index % 2], "reward": index / 8}
        for index, record in enumerate(records)
    ]


@pytest.fixture(scope="module")
def scores(rows, small_model):
    pool = pd.DataFrame(rows, index=pd.Index([f"row-{index}" for index in range(24)], name="key"))
    return stepsift.score(pool, small_model, settings=FLOAT32)


@pytest.fixture(scope="module")
def directory(rows, small_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("notebook")
    stepsift.score(write_jsonl(root / "pool.jsonl", rows), small_model, root / "scores", FLOAT32)
    return root / "scores"


def test_scores_come_with_the_user_s_columns_and_index(scores, rows):
    assert scores.index.name == "key" and list(scores.index) == [f"row-{index}" for index in range(24)]
    for column, name in {
        "question": "question",
        "source": "source",
        "record.id": "id",
        "teacher": "teacher",
    }.items():
        assert scores[column].tolist() == [row[name] for row in rows]
    assert scores["id"].str.fullmatch("[0-9a-f]{32}").all() and scores["logp"].notna().all()


@pytest.mark.parametrize("convert", [list, datasets.Dataset.from_list])
def test_a_dataset_or_a_list_scores_as_a_data_frame_does(convert, scores, rows, small_model):
    actual = stepsift.score(convert(rows), small_model, settings=FLOAT32)
    pd.testing.assert_frame_equal(actual, scores.reset_index(drop=True))


def test_the_index_follows_rejected_rows_and_several_candidates(small_model):
    pool = pd.DataFrame(
        {
            "question": ["One?", "Two?", "Three?"],
            "generations": [["It is 1.", "Surely 1."], [""], ["It is 3."]],
        },
        index=[7, 7, 5],
    )
    table = stepsift.score(pool, small_model, settings=FLOAT32)
    assert list(zip(table.index, table["question"], table["candidate"], strict=True)) == [
        (7, "One?", 0),
        (7, "One?", 1),
        (5, "Three?", 0),
    ]


def test_a_filtered_and_merged_table_is_selected_from_and_exported(scores, rows, tmp_path):
    judged = pd.DataFrame({"record.id": scores["record.id"], "judge": -scores["reward"]})
    table = scores[scores["source"] == "b"].merge(judged, on="record.id")
    selected = stepsift.select(table, by="judge", count=2, out=tmp_path / "a.jsonl", with_scores=True)
    pd.testing.assert_frame_equal(selected, table[:2])
    exported = read_jsonl(tmp_path / "a.jsonl")
    exported_scores = [record.pop("stepsift") for record in exported]
    assert exported == [rows[1], rows[3]]
    assert [(item["rank"], item["judge"], item["logp"]) for item in exported_scores] == [
        (1, -1 / 8, table["logp"][0]),
        (2, -3 / 8, table["logp"][1]),
    ]
    narrow = stepsift.select(scores[["id"]][:4], by="reward", count=1)
    assert list(narrow.index) == ["row-3"]


def test_a_table_from_another_process_selects_alone_and_exports_with_its_directory(
    scores, rows, directory, tmp_path, monkeypatch
):
    expected = stepsift.select(scores, ratio=0.25)
    monkeypatch.setattr(tables, "_scored_directories", [])
    table = scores.copy()
    table.attrs.clear()
    pd.testing.assert_frame_equal(stepsift.select(table, ratio=0.25), expected)
    with pytest.raises(stepsift.StepsiftError, match="as `results`"):
        stepsift.select(table, out=tmp_path / "a.jsonl")
    with pytest.raises(stepsift.StepsiftError, match="has no column"):
        stepsift.select(table[["id", "logp"]], "logp")
    stepsift.select(table, by="reward", count=1, out=tmp_path / "a.jsonl", results=directory)
    assert read_jsonl(tmp_path / "a.jsonl") == rows[-1:]


def test_every_interface_selects_by_the_user_s_columns(scores, rows, directory, cli, tmp_path):
    expected = [row for row in rows[::-1] if row["correct"] and row["reward"] < 2][:3]
    where = "correct and reward < 2 and n_tokens < 16000"
    output = cli(
        "select", directory, "--by", "reward", "--where", where, "--count", 3, "--out", tmp_path / "a.jsonl"
    )
    assert read_jsonl(tmp_path / "a.jsonl") == expected and "Kept 3 of 24 traces by reward" in output.stdout
    assert stepsift.select(directory, by="reward", where=where, count=3).to_dict("records") == expected
    for ranking in (
        {"by": "2 * reward"},
        {"by": lambda table: table["reward"]},
        {"method": lambda table: table["reward"]},
        {"by": Ranker(lambda table, seed: -table["reward"], lower_is_better=True, uses_scorer=False)},
    ):
        assert stepsift.select(scores, where=where, count=3, **ranking)["record.id"].tolist() == [
            row["id"] for row in expected
        ]
        assert stepsift.select(directory, where=where, count=3, **ranking).to_dict("records") == expected


def test_a_function_chooses_the_candidate_within_the_default_method(scores):
    selected = stepsift.select(scores, candidate_score=lambda table: table["reward"], per_question=1)
    best = scores[scores["eligibility"] == "eligible"].groupby("question")["reward"].idxmax()
    assert sorted(selected.index) == sorted(best)


def test_preference_pairs_are_exported(rows, directory, cli, tmp_path):
    arguments = ("select", directory, "--by", "reward", "--format", "dpo", "--out", tmp_path / "pairs.jsonl")
    assert "6 preference pairs" in cli(*arguments, "--per-question", 1, "--with-scores").stdout
    pairs = read_jsonl(tmp_path / "pairs.jsonl")
    assert [(pair["chosen"][0]["content"], pair["rejected"][0]["content"]) for pair in pairs] == [
        (rows[index + 3]["response"], rows[index]["response"]) for index in range(20, -1, -4)
    ]
    cli(*arguments, "--ratio", 1, error="no preference pairs")


def test_a_workspace_s_ranker_is_found_from_another_directory(release, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    write_file("ws/by_length.py", "def rank(table):\n    return table['n_tokens']\n")
    write_file("by_brevity.py", "def rank(table):\n    return -table['n_tokens']\n")
    update_settings(Workspace(release / "ws"), {"select.by": "by_length:rank"})
    assert stepsift.select("ws").equals(stepsift.select("ws", by="n_tokens"))
    assert stepsift.select("ws", by="by_brevity:rank").equals(stepsift.select("ws", by="-n_tokens"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"format": "trl"}, "Give `out` too"),
        ({"with_scores": True}, "Give `out` too"),
        ({"format": "dop", "out": "a.jsonl"}, "Did you mean dpo"),
        ({"ratio": 0.5, "count": 2}, "not both"),
        ({"ratio": 0.5, "settings": {"select.ratio": 0.1}}, "given twice"),
        ({"method": "grace", "by": "reward"}, "cannot be combined"),
        ({"method": "grace", "by": len}, "Give only one"),
        ({"by": 3}, "must be text, a function or a Ranker"),
        ({"settings": {"sft.epochs": 1}}, "does not affect selection"),
        ({"settings": {"grace.alpha": 0.1}}, "cannot change a table's scores"),
    ],
)
def test_no_argument_of_select_is_ignored(arguments, message, scores):
    with pytest.raises(stepsift.StepsiftError, match=message):
        stepsift.select(scores, **arguments)


def test_invalid_tables_are_refused(scores, release):
    for table, message in ((pd.concat([scores, scores]), "several rows"), (scores[:0], "no rows")):
        with pytest.raises(stepsift.StepsiftError, match=message):
            stepsift.select(table)
    with pytest.raises(stepsift.StepsiftError, match="does not have the scores"):
        stepsift.select(scores.assign(id=scores["record.id"]), results=release / "scores")


def test_no_setting_of_score_is_ignored(rows, small_model, caplog):
    with pytest.raises(stepsift.StepsiftError, match="as the argument `model`"):
        stepsift.score(rows, small_model, settings={"model.name": "other"})
    table = stepsift.score(rows, small_model, settings={"warmup.ratio": 0.5, "select.count": 2, **FLOAT32})
    assert "warmup.ratio has no effect" in caplog.text and len(stepsift.select(table)) == 2


def read_frame(page):
    return html.unescape(
        re.fullmatch(r'<iframe sandbox [^>]*srcdoc="([^"<>]*)"></iframe>', page._repr_html_())[1]
    )


def test_explain_and_report_display_inline_and_write_only_their_output(scores, directory, tmp_path, caplog):
    before = read_tree(directory, ".cache")
    page = stepsift.explain(scores, scores.loc["row-23"], by="reward", count=1)
    assert read_frame(page) == page.html and scores["id"]["row-23"] in repr(page)
    assert "among the best" in repr(page)
    assert "among the best" not in repr(stepsift.explain(directory, "pool.jsonl:23", by="reward", count=1))

    page = stepsift.report(directory, by="reward", count=5, out=tmp_path / "report.html")
    assert read_frame(page) == page.html == (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.metrics["pool"]["selected"] == 5 and "24" in repr(page)
    assert read_tree(directory, ".cache") == before

    stepsift.explain(scores[:4], scores.iloc[0])
    assert "not from the table's 4" in caplog.text
    with pytest.raises(stepsift.StepsiftError, match=r"Did you mean select\.ratio"):
        stepsift.report(directory, ratoi=0.5)


def test_the_examples_of_the_manual_run(release, small_model):
    shutil.copytree(release / "generated", "data")
    text = (Path(__file__).parents[2] / "docs" / "python.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(small_model)), {})
    assert len(read_jsonl(release / "best.jsonl")) == 10 and read_jsonl(release / "pairs.jsonl")
