import re

import pandas as pd
import pytest

from stepsift.reports.card import render_data_card
from stepsift.reports.formatting import format_markdown_table
from stepsift.reports.summary import build_verdict, format_funnel, list_cautions, print_metrics
from stepsift.settings.file import override_settings
from stepsift.tasks.evaluate import run_evaluate
from stepsift.tasks.select import run_select
from stepsift.tasks.sft import run_sft
from stepsift.utils.storage import compute_file_digest
from tests.reports.support import compute_metrics, score_pool, write_evaluation
from tests.support import write_jsonl


def test_metrics_of_a_study(studied, capsys):
    settings, artifacts = studied
    metrics = compute_metrics(settings, artifacts)
    arms = metrics["arms"]
    assert arms["selected"]["accuracy"] == pytest.approx(0.61)
    assert arms["selected"]["share_of_full"] == pytest.approx(1.22)
    assert [arms[arm]["traces"] for arm in ("base", "selected", "sift_5pct", "full")] == [0, 8, 2, 40]
    assert arms["full"]["tokens"] == pd.read_parquet(artifacts.scores)["n_tokens"].sum()
    comparisons = {name: arm["against_random"] for name, arm in arms.items() if arm["against_random"]}
    assert {
        name: (comparison["control"], comparison["verdict"]) for name, comparison in comparisons.items()
    } == {
        "selected": ("random", "better"),
        "sift_5pct": ("random_5pct", "inconclusive"),
        "full": ("random", "inconclusive"),
    }
    assert comparisons["selected"]["difference"] == pytest.approx(0.2)
    assert arms["selected"]["against_random_tokens"]["difference"] == pytest.approx(0.165)
    assert arms["sift_5pct"]["against_random_tokens"] is None
    assert [metrics["pool"][key] for key in ("read", "rejected", "valid", "selected")] == [42, 2, 40, 8]
    assert metrics["pool"]["rejected_by_reason"] == {"duplicate": 1, "too_long": 1}
    assert "sums has 1 question with no usable gold answer, never correct." in list_cautions(metrics)
    print_metrics(metrics)
    row = r"selected +8 .* 61\.0% +122% .* \+20\.0 \(\+\d+\.\d to \+\d+\.\d\) +better"
    assert re.search(row, capsys.readouterr().out)


def test_one_seed_gives_no_verdict_and_says_why(studied, capsys):
    settings, artifacts = studied
    metrics = compute_metrics(override_settings(settings, {"study.seeds": [0]}), artifacts)
    assert (
        build_verdict(metrics).word
        == metrics["arms"]["selected"]["against_random"]["verdict"]
        == "inconclusive"
    )
    print_metrics(metrics)
    output = capsys.readouterr().out
    assert (
        output.startswith("One seed gives no verdict.") and "study.seeds" in output and "better" not in output
    )


def test_a_random_candidate_is_a_further_control_and_not_the_headline(studied):
    settings, artifacts = studied
    settings = override_settings(settings, {"study.arms": ["random_candidate", "selected", "random"]})
    run_select(settings, artifacts)
    for seed in (0, 1):
        write_evaluation(artifacts, "random_candidate", seed, 60)
    metrics = compute_metrics(settings, artifacts)
    selected, verdict = metrics["arms"]["selected"], build_verdict(metrics)
    assert (selected["against_random"]["control"], verdict.word) == ("random", "better")
    assert selected["against_random_candidate"]["verdict"] == "inconclusive"
    assert verdict.sentences[-1].startswith("Against one random candidate a question, it is +1.0")


def test_outdated_evaluations_are_not_reported(studied):
    settings, artifacts = studied
    write_evaluation(artifacts, "full", 1, 99, digest="other questions")
    changed = override_settings(settings, {"select.ratio": 0.5, "study.arms": ["selected", "full"]})
    assert "The selection has changed" in list_cautions(compute_metrics(changed, artifacts))[0]

    run_select(changed, artifacts)
    metrics = compute_metrics(changed, artifacts)
    assert {name: arm["seeds"] for name, arm in metrics["arms"].items()} == {"base": [0], "full": [0]}
    assert metrics["not_evaluated"] == ["selected-0", "selected-1", "full-1"]


def test_a_control_of_another_size_is_named(studied):
    settings, artifacts = studied
    metrics = compute_metrics(override_settings(settings, {"study.arms": ["sift_5pct", "random"]}), artifacts)
    assert "sift_5pct is compared with random, which has another number of traces." in list_cautions(metrics)


def test_a_worse_subset_is_called_worse(studied):
    settings, artifacts = studied
    for seed in (0, 1):
        write_evaluation(artifacts, "selected", seed, 15)
    assert build_verdict(compute_metrics(settings, artifacts)).word == "worse"


def test_defects_are_counted_even_if_the_method_ignores_them(scored):
    settings, artifacts = scored
    metrics = compute_metrics(
        override_settings(settings, {"select.method": "logp", "select.ratio": 1}), artifacts
    )
    expected = {"wrong": 4, "truncated": 0, "looping": 0, "refusal": 0, "flawed": 4, "matches_gold": 36}
    assert metrics["quality"] == {"pool": expected, "subset": expected}
    funnel = format_funnel(metrics)
    assert "42 traces read, 2 rejected (1 duplicate, 1 too_long), 40 scored, 40 selected by logp." in funnel
    assert "20 of 20 questions" in funnel and "4 wrong, 0 truncated, 0 looping" in funnel


def test_the_users_columns_and_the_histograms(scored):
    metrics = compute_metrics(*scored)
    columns = metrics["columns"]
    assert not {"question", "response", "id"} & columns.keys()
    assert columns["reward"]["quartiles"]["pool"] == pytest.approx([0.475, 0.95, 1.425])
    assert columns["teacher"]["fractions"]["pool"]["plain | one"] == 0.5
    assert sum(columns["teacher"]["fractions"]["subset"].values()) == pytest.approx(1)
    assert columns["meta.level"]["fractions"]["pool"] == {"0": 0.5, "1": 0.5}
    lengths = metrics["histograms"]["n_tokens"]
    assert (sum(lengths["pool"]), sum(lengths["subset"]), sum(metrics["histograms"]["value"]["subset"])) == (
        40,
        8,
        8,
    )


@pytest.mark.slow
def test_a_trained_model_is_graded_and_reported(tmp_path, tiny_model):
    rows = [{"question": word, "answer": f"#### {len(word)}"} for word in ("cat", "horse")]
    settings, artifacts = score_pool(tmp_path, tiny_model, rows)
    benchmark = write_jsonl(tmp_path / "words.jsonl", [rows[0], rows[1] | {"answer": "#### 9"}])
    training = {"sft.epochs": 40, "sft.learning_rate": 0.02, "sft.dtype": "float32", "study.arms": ["full"]}
    settings = override_settings(settings, training | {"evaluate.benchmarks": [str(benchmark)]})
    run_select(settings, artifacts)
    run_sft(settings, artifacts, "full", 0)
    run_evaluate(settings, artifacts, "full", 0)
    generations = pd.read_parquet(artifacts.get_evaluation_directory("full", 0) / "generations.parquet")
    assert generations[["answer", "outcome"]].to_numpy().tolist() == [["3", "correct"], ["5", "wrong"]]
    assert compute_metrics(settings, artifacts)["arms"]["full"]["accuracy"] == 0.5


def test_the_data_card(studied):
    settings, artifacts = studied
    card = render_data_card(settings, artifacts)
    assert compute_file_digest(artifacts.subset) in card
    for line in (
        "| Traces | 8 | 40 |",
        "| select.ratio | 0.2 |",
        "| too_long | 1 |",
        "| Detected as wrong | 0 | 4 |",
    ):
        assert line in card
    assert re.search(r"\| plain \\\| one \| \d \| 20 \|", card)
    assert not re.search(r"(?<!\\)<|\x1b", card)


def test_markdown_cells_stay_text():
    header = format_markdown_table([["a|b\n_c_ d_e [f](g)\x1b\x9b"]]).splitlines()[0]
    assert header == r"| a\|b \_c\_ d_e \[f\](g)\\x1b\\x9b |"
