import pandas as pd
import pytest
from typer.testing import CliRunner

from stepsift import StepsiftError
from stepsift.analysis.ranked_pool import load_ranked_pool
from stepsift.analysis.traces import load_trace_views
from stepsift.cli import app
from stepsift.reports.explain import build_explanation, print_explanation, render_explanation_html
from stepsift.settings.file import override_settings
from tests.reports.support import MARKUP, score_pool


def run_explain(artifacts, query):
    arguments = ["explain", str(artifacts.root), query]
    return CliRunner().invoke(app, arguments, env={"COLUMNS": "200"}, catch_exceptions=False).output


def test_an_explanation_opens_with_the_decisions(studied):
    settings, artifacts = studied
    pool = load_ranked_pool(settings, artifacts)
    best = pool.iloc[0]
    output = run_explain(artifacts, best["id"][:10])
    assert output.startswith(f"Kept {best['id']}: {best['why']}") and "1 of 40 by sift" in output
    assert f"{MARKUP}\\x1b[2J" in output and "\x1b" not in output

    sibling = pool[(pool["candidate_rank"] == 2) & (pool["defect"] == "eligible") & ~pool["selected"]].iloc[0]
    winner = pool.set_index("id").loc[sibling["best_candidate"]]
    gaps = {name: winner[name] - sibling[name] for name in pool if name.startswith("sift_")}
    status, eligibility, candidate, coverage, *_ = run_explain(artifacts, sibling["id"]).splitlines()
    assert status == f"Dropped {sibling['id']}: {sibling['why']}"
    assert eligibility.split() == ["Eligibility", "Eligible."]
    assert f"Number 2 of its question's 2 candidates. {winner.name[:12]} won" in candidate
    assert f"The deciding term is {max(gaps, key=gaps.get)}," in candidate
    assert ("is in the subset" in coverage) == winner["selected"]


def test_a_wrong_trace_shows_its_answer_against_the_gold(studied):
    assert "its answer differs from the gold (9 against 8)" in run_explain(studied[1], "pool.jsonl:10")


def test_a_score_directory_is_explained_by_its_last_selection(scored, tmp_path):
    _, artifacts = scored
    assert run_explain(artifacts, "pool.jsonl:2").startswith("Would be ")
    options = ["--method", "logp", "--ratio", "1", "--out", str(tmp_path / "subset.jsonl")]
    CliRunner().invoke(app, ["select", str(artifacts.root), *options], catch_exceptions=False)
    output = run_explain(artifacts, "pool.jsonl:10")
    assert (
        output.startswith("Kept")
        and "by logp" in output
        and "accepts it, although its answer differs" in output
    )
    assert "deciding term" not in output


def test_a_long_trace_is_abbreviated_around_its_lowest_steps(tmp_path, tiny_model, capsys):
    lines = [f"Line {index} says {index * 7}." for index in range(40)]
    rows = [{"question": "Count.", "response": "\n".join([*lines, "long " * 200, "The answer is 1."])}]
    settings, artifacts = score_pool(tmp_path, tiny_model, rows, {"model.max_tokens": 1000})
    explanation = build_explanation(settings, artifacts, "pool.jsonl:1")
    print_explanation(explanation)
    output = capsys.readouterr().out
    lowest = min(explanation.traces[0].steps[:40], key=lambda step: step.score)
    assert sum(line in output for line in lines) == 13 and lowest.text in output
    assert "characters" in output and "The answer is 1." in output and "--full" in output

    print_explanation(explanation, full=True)
    for text in (capsys.readouterr().out, render_explanation_html(explanation)):
        assert all(line in text for line in lines) and text.count("long") >= 200 and "--full" not in text


def test_steps_have_the_methods_own_score(scored):
    settings, artifacts = scored
    (view,) = build_explanation(
        override_settings(settings, {"select.method": "grace"}), artifacts, "pool.jsonl:2"
    ).traces
    *steps, answer = view.steps
    assert (steps[1].text, answer.text) == ("Add a copy of it.", "The answer is 0.")
    assert sum(step.score for step in steps) / 2 == pytest.approx(view.scores["grace"], abs=1e-6)
    assert answer.band is None


def test_higher_scores_are_in_higher_bands(scored):
    settings, artifacts = override_settings(scored[0], {"select.method": "logp"}), scored[1]
    pool = load_ranked_pool(settings, artifacts)
    views = load_trace_views(settings, artifacts, pool, pool["id"].tolist())
    steps = sorted((step for view in views.values() for step in view.steps), key=lambda step: step.score)
    bands = [step.band for step in steps]
    assert bands == sorted(bands) and set(bands) == {0, 1, 2, 3, 4}


def test_rejected_rows_say_why(scored):
    _, artifacts = scored
    too_long_id = pd.read_parquet(artifacts.rejected).set_index("reason")["id"]["too_long"]
    for query in ("pool.jsonl:42", too_long_id):
        output = run_explain(artifacts, query)
        assert output.startswith("Rejected") and "400" in output and "Too long?" in output
    assert "duplicate" in run_explain(artifacts, "pool.jsonl:41")


@pytest.mark.parametrize(
    ("query", "message"),
    [("zz", "No trace matches"), ("other.jsonl:1", "No trace matches"), ("", "Give more characters")],
)
def test_an_unknown_id_gets_a_message(scored, query, message):
    with pytest.raises(StepsiftError, match=message):
        build_explanation(*scored, query)
