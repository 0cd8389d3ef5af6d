import numpy as np
import pytest

from stepsift.errors import StepsiftError
from stepsift.methods.selection import rank_traces
from stepsift.methods.subset import build_selection, check_selection, select_preference_pairs
from stepsift.settings.selection import SelectSettings
from stepsift.tasks.debias import run_debias
from tests.methods.support import build_table, select_rows
from tests.support import settings_with, write_jsonl

TOPICS = ["How many apples are in the basket of", "Integrate the polynomial over", "Which enzyme digests the"]


def select_checked(scores, **values):
    select = SelectSettings(**values)
    return check_selection(rank_traces(scores, select, 0), select)


def test_every_question_gives_its_best_candidate_before_any_gives_a_second():
    selected = select_rows(build_table(range(12), candidates=4), method="sift", count=5)
    assert sorted(selected[:3]) == [3, 7, 11]
    assert set(selected[3:]) < {2, 6, 10}


def test_topics_keep_their_proportions_and_give_their_better_half():
    topics = np.repeat([0, 1, 2], [100, 200, 100])
    selected = np.array(select_rows(build_table(range(400), cluster=topics), method="sift", ratio=0.2))
    assert np.bincount(topics[selected]).tolist() == [20, 40, 20]
    assert 50 <= selected[topics[selected] == 0].min() < 70


def test_any_score_can_choose_the_candidate():
    scores = build_table(range(8), candidates=4, truncated=np.arange(8) == 0)
    assert sorted(select_rows(scores, candidate_score="entropy", per_question=1)) == [1, 4]
    assert sorted(select_rows(scores, candidate_score="-abs(logp - 2)", per_question=1)) == [2, 4]
    assert select_rows(scores, method="entropy", per_question=1) == [0, 4]


def test_the_three_decisions_are_in_the_table():
    scores = build_table(
        [9, 2, 1, 5], candidates=3, looping=[True, False, False, False], cluster=[0, 0, 0, 1]
    )
    table = select_checked(scores, count=2).sort_values("id")
    assert table["eligibility"].tolist() == ["looping", "eligible", "eligible", "eligible"]
    assert table["candidate_rank"].tolist() == [3, 1, 2, 1]
    assert table["best_candidate"].tolist() == ["t00001"] * 3 + ["t00003"]
    assert table["why"].tolist()[::2] == ["is looping", "better candidates of its question were kept"]
    assert select_preference_pairs(table, scores) == [("t00001", "t00000")]


def test_a_budget_is_not_filled_with_ineligible_traces(caplog):
    scores = build_table(range(10), truncated=np.arange(10) > 0)
    assert select_checked(scores, ratio=0.5)["selected"].sum() == 1
    assert "fewer than the budget of 5" in caplog.text
    assert "9 of 10 traces are ineligible (truncated 9)" in caplog.text
    with pytest.raises(StepsiftError, match=r"Nothing can be selected.*select\.exclude"):
        select_checked(scores[1:])
    assert select_checked(scores[1:], exclude=[], ratio=1)["selected"].all()


@pytest.fixture
def pool(trace):
    """Three topics, of which the first has by far the most probable text."""
    return [
        trace(
            f"We find it.\nA: {n}",
            f"{TOPICS[n % 3]} {n} w{n * 7 % 13}?",
            logp=-0.1 - n % 3 - n * 37 % 101 / 200,
        )
        for n in range(1260)
    ]


def select_indices(artifacts, rows, values):
    run_debias(settings_with({}), artifacts)
    selection = build_selection(settings_with(values), artifacts)
    selected = set(selection["id"][selection["selected"]])
    return np.array([index for index, row in enumerate(rows) if row["id"] in selected])


def test_no_topic_is_abandoned_and_a_refresh_changes_few_choices(store, pool):
    before = select_indices(store(pool[:1200]), pool, {})
    assert np.bincount(before % 3) == pytest.approx([80, 80, 80], abs=5)
    after = select_indices(store(pool[:1200], pool[1200:]), pool, {})
    assert np.isin(before, after).mean() > 0.85


def test_topics_follow_the_scorers_embeddings_where_all_traces_have_one(store, pool):
    embedded = [
        row | {"embedding": [n % 2, 1 - n % 2], "high_entropy_sum": 1} for n, row in enumerate(pool[:600])
    ]
    artifacts = store(embedded)
    run_debias(settings_with({}), artifacts)
    topics = build_selection(settings_with({}), artifacts).set_index("id")["cluster"][
        [row["id"] for row in embedded]
    ]
    assert (topics[::2].nunique(), topics[1::2].nunique(), topics.nunique()) == (1, 1, 2)


def test_targets_draw_the_budget_to_the_nearest_questions(store, pool, tmp_path):
    targets = write_jsonl(tmp_path / "targets.jsonl", [{"question": f"{TOPICS[n]} it?"} for n in (1, 2)])
    selected = select_indices(store(pool[:90]), pool, {"select.targets": str(targets), "select.count": 20})
    assert np.bincount(selected % 3).tolist() == [0, 10, 10]


def test_semantic_deduplication_keeps_one_of_similar_questions(store, trace):
    rows = [trace("A: 1", f"{topic} thing{mark}") for topic in TOPICS for mark in ("?", " ?", "  ?")]
    selected = select_indices(store(rows), rows, {"select.max_similarity": 0.9, "select.ratio": 1})
    assert sorted(selected // 3) == [0, 1, 2]
