import math
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepsift.errors import StepsiftError
from stepsift.methods.arms import select_arms
from stepsift.methods.selection import rank_traces
from stepsift.settings.selection import SelectSettings
from tests.methods.support import build_table, select_rows
from tests.support import settings_with

LOWER_IS_BETTER = ("ppl", "entropy", "rsr")
SCORES = ("sift", "logp", "drop", "casl", "grace", "local_lp", "lark", "high_entropy", *LOWER_IS_BETTER)


@pytest.mark.parametrize(
    ("ratio", "n", "count"), [(0.07, 100, 7), (0.2, 11, 3), (1e-9, 3, 1), (None, 100, 20)]
)
def test_a_ratio_is_computed_exactly_and_rounded_up(ratio, n, count):
    assert select_rows(build_table(range(n)), ratio=ratio) == list(range(n))[::-1][:count]


@pytest.mark.parametrize("method", SCORES)
def test_each_score_ranks_in_its_direction(method):
    expected = [2, 0, 1] if method in LOWER_IS_BETTER else [1, 0, 2]
    assert select_rows(build_table([2, 3, 1]), method=method, ratio=1) == expected


def test_a_token_budget_stops_at_the_first_trace_that_does_not_fit():
    scores = build_table([4, 3, 2, 1], n_tokens=[5, 5, 9, 1])
    assert select_rows(scores, token_budget=12) == select_rows(scores, token_budget=10) == [0, 1]
    assert select_rows(scores, token_budget=4) == []


def test_per_question_alone_has_no_ratio_and_otherwise_caps_the_budget():
    scores = build_table([9, 8, 7, 1, 3, 2], candidates=3)
    assert select_rows(scores, per_question=2) == [0, 1, 4, 5]
    assert select_rows(scores, per_question=2, ratio=0.5) == [0, 1, 4]
    assert select_rows(scores, per_question=1, token_budget=25) == [0, 4]


def test_a_null_score_is_counted_and_never_selected():
    scores = build_table([None, 1, None, 2])
    assert (
        select_rows(scores, ratio=0.5)
        == select_rows(scores, ratio=1)
        == select_rows(scores, per_question=1)
        == [3, 1]
    )
    assert (
        rank_traces(scores, SelectSettings(method="grace"), 0)["why"].tolist()[2:]
        == ["has no score by this method"] * 2
    )
    assert select_rows(build_table([None, None], logp=-1.0), method="grace") == []


def test_local_lp_that_was_not_computed_names_its_setting():
    with pytest.raises(StepsiftError, match=r"score\.local_lp=true"):
        select_rows(build_table([None]), method="local_lp")


def test_controls():
    scores = build_table([None] * 3, n_tokens=[2, 9, 5])
    assert select_rows(scores, method="longest", ratio=0.5) == [1, 2]
    assert select_rows(scores, method="full", ratio=0.1) == [0, 1, 2]


def test_random_depends_on_the_seed_and_keeps_its_order_as_the_pool_grows():
    small, large = (select_rows(build_table([0] * n), method="random", ratio=1) for n in (50, 80))
    assert [k for k in large if k < 50] == small
    assert select_rows(build_table([0] * 50), seed=1, method="random", ratio=1) != small


def test_without_a_quota_each_value_keeps_its_share():
    topics = ["algebra"] * 8 + [None] * 4
    assert select_rows(build_table(range(12)), topics=topics, quota_by="topic", ratio=0.25) == [11, 7, 6]


def test_quotas_cap_each_value():
    scores, topics = build_table(range(9)), [1, 1, 1, 2, 2, 2, 3, 3, 3]
    assert select_rows(scores, topics=topics, quota_by="level", quota=1, quotas={1: 2, 3: 0}) == [5, 2, 1]
    with pytest.raises(StepsiftError, match="Did you mean algebra"):
        select_rows(scores, topics=["algebra"] * 9, quota_by="topic", quotas={"algbra": 2})


@given(st.data())
def test_selection_equals_the_reference_in_any_row_order(data):
    row = st.tuples(st.none() | st.integers(0, 3), st.integers(1, 5), st.sampled_from("ab"))
    values, tokens, topics = zip(*data.draw(st.lists(row, min_size=1, max_size=12)), strict=True)
    per_question, quota = (data.draw(st.none() | st.integers(1, 3)) for _ in range(2))
    budget = data.draw(st.sampled_from([{"ratio": 0.5}, {"token_budget": 9}]))

    expected, used = [], Counter()
    for k in sorted((k for k, value in enumerate(values) if value is not None), key=lambda k: -values[k]):
        if used[k // 3] == (per_question or math.inf) or used[topics[k]] == (quota or math.inf):
            continue
        used.update({k // 3: 1, topics[k]: 1, "tokens": tokens[k]})
        if len(expected) == math.ceil(len(values) / 2) if "ratio" in budget else used["tokens"] > 9:
            break
        expected.append(k)

    scores = build_table(values, candidates=3, n_tokens=tokens, logp=-1.0).take(
        data.draw(st.permutations(range(len(values))))
    )
    quotas = {"quota_by": "topic", "quota": quota, "topics": topics} if quota else {}
    assert select_rows(scores, per_question=per_question, **quotas, **budget) == expected


@pytest.mark.parametrize("method", SCORES[1:])
def test_warm_up_traces_are_selected_at_the_rate_of_the_others_and_in_their_own_order(method):
    in_warmup = np.arange(1000) % 10 == 0
    values = (
        np.random.default_rng(0).normal(size=1000) * (1 - in_warmup / 2)
        + (-3 if method in LOWER_IS_BETTER else 3) * in_warmup
    )
    selected = np.array(select_rows(build_table(values, in_warmup=in_warmup), method=method))
    assert in_warmup[selected].sum() == 20
    for group in (in_warmup, ~in_warmup):
        best = np.sort(values[group])[:: 1 if method in LOWER_IS_BETTER else -1]
        assert values[selected[group[selected]]].tolist() == best[: group.sum() // 5].tolist()


def test_a_pool_that_is_all_warm_up_is_ranked_as_it_is():
    assert select_rows(build_table([1, 3, 2], in_warmup=True), ratio=1) == [1, 2, 0]


def test_controls_match_the_selected_subset():
    scores = build_table(range(200), candidates=4, n_tokens=np.arange(200) + 1)
    names = ["selected", "random", "longest", "random_candidate", "random_tokens"]
    names += [
        "full",
        "grace_3.5pct",
        "casl_top1",
        "random_7pct",
        "sift_with_logp_5pct",
        "short",
        "short_1pct",
    ]
    values = {
        "select.token_budget": 2000,
        "select.by": "n_tokens",
        "study.arms": names,
        "study.seeds": [0, 1],
    }
    variants = {"short": {"by": "-n_tokens", "count": 3}}
    arms = select_arms(settings_with(values | {"study.variants": variants}), scores)
    assert all(ids.is_monotonic_increasing for ids in arms.values())
    rows = {name: scores[scores["id"].isin(arms[name, 0])] for name in names}

    assert [len(rows[name]) for name in names[:4]] == [10] * 4
    assert rows["random_candidate"]["question_id"].is_unique
    assert 0 <= rows["selected"]["n_tokens"].sum() - rows["random_tokens"]["n_tokens"].sum() < 200
    assert [len(rows[name]) for name in names[5:]] == [200, 7, 50, 14, 10, 3, 2]
    assert rows["short"]["n_tokens"].tolist() == [1, 2, 3]
    assert (rows["sift_with_logp_5pct"]["logp"] % 4 == 3).all()
    assert arms["selected", 1].equals(arms["selected", 0])
    assert not arms["random", 1].equals(arms["random", 0])


def test_the_warmup_correction_compares_with_the_pool_that_the_sample_came_from():
    is_old = np.arange(20_000) < 4000
    in_warmup = is_old & (np.arange(20_000) % 20 == 0)
    values = np.random.default_rng(0).normal(size=20_000) + 2 * ~is_old + in_warmup
    scores = build_table(values, in_warmup=in_warmup, predates_warmup=is_old)
    selected = np.isin(np.arange(20_000), select_rows(scores))
    assert selected[in_warmup].mean() == pytest.approx(selected[is_old & ~in_warmup].mean(), abs=0.006)


def test_a_lone_warmup_trace_with_the_worst_score_stays_last():
    assert select_rows(build_table(range(9), in_warmup=np.arange(9) == 0), ratio=1)[-1] == 0


def test_quotas_take_several_columns():
    scores = build_table(range(8), topic=list("aaaabbbb"), level=[1, 1, 2, 2] * 2)
    assert select_rows(scores, quota_by=["topic", "level"], quota=1, quotas={"b/2": 0}) == [5, 3, 1]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"select.method": "grase"}, "Did you mean grace"),
        ({"study.arms": ["casel_5pct"]}, "Did you mean casl"),
        ({"study.arms": ["sift_101pct"]}, "at most 100pct"),
        ({"study.arms": ["sift_top0"]}, "above 0"),
        ({"study.arms": ["full_5pct"]}, "cannot have a budget"),
        ({"study.seeds": [1, 1]}, "once"),
        ({"select.ratio": 0.1, "select.token_budget": 5}, "not both"),
        ({"select.by": "reward", "select.method": "grace"}, "cannot be combined"),
        ({"study.variants": {"grace": {}}}, "a name of its own"),
        ({"study.arms": ["mine"], "study.variants": {"mine": {"buy": "x"}}}, "buy"),
        ({"select.quota": 5}, "needs select.quota_by"),
    ],
)
def test_settings_refuse_mistakes(values, message):
    with pytest.raises(StepsiftError, match=message):
        settings_with(values)


def test_checking_a_method_name_imports_nothing_heavy():
    code = "import sys, stepsift.settings as s; s.SelectSettings(method='casl'); assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
