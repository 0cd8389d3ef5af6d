import numpy as np
import pandas as pd
import pytest
from scipy import stats

from stepsift.methods.scores import load_scores
from stepsift.schemas import SIGNALS
from stepsift.settings import Settings
from stepsift.tasks.debias import run_debias
from stepsift.utils.storage import list_parts, read_json
from tests.support import settings_with


@pytest.fixture
def pool(trace):
    random = np.random.default_rng(0)

    def build_response(k):
        lines = [
            " ".join(f"w{n}" for n in random.integers(999, size=size))
            for size in random.integers(1, 12, k % 5)
        ]
        return "\n".join([*lines, f"A: {k}"])

    return [trace(build_response(k), f"question {k // 3}", teacher=[None, "a"][k % 2]) for k in range(60)]


def compute_scores(artifacts, values=None):
    run_debias(settings_with(values or {}), artifacts)
    return pd.read_parquet(artifacts.scores).set_index("id")


def compute_reference_scores(row, alpha, width):
    steps = row["token_logp"]
    tokens = np.concatenate(steps)
    opening, rest = (
        np.concatenate([step[part] for step in steps]) for part in (slice(width), slice(width, None))
    )
    aligned = [
        row["a_ans"][k] if k == 0 else alpha * row["a_ans"][k] + (1 - alpha) * row["a_hist"][k]
        for k in range(len(steps) - 1)
    ]
    return {
        "n_tokens": len(tokens),
        "n_steps": len(steps) - 1,
        "logp": tokens.mean(),
        "ppl": np.exp(-tokens.mean()),
        "entropy": -2 * tokens.mean(),
        "first": opening.mean(),
        "drop": rest.mean() if len(rest) else np.nan,
        "grace": np.mean(aligned) if aligned else np.nan,
        "z": len(opening) / len(tokens),
        "rsr": 3 / -tokens.mean(),
    }


@pytest.mark.parametrize(
    ("alpha", "width", "intercept", "per_teacher"),
    [(0.7, 1, True, False), (0.2, 2, False, False), (1, 3, True, True)],
)
def test_scores_follow_their_definitions(store, pool, trace, alpha, width, intercept, per_teacher):
    pool.append(trace("one\nword"))
    aslec = {"aslec.opening_tokens": width, "aslec.intercept": intercept, "aslec.per_teacher": per_teacher}
    scores = compute_scores(store(pool[:25], pool[25:]), {"grace.alpha": alpha, **aslec})

    expected = pd.DataFrame(
        [compute_reference_scores(row, alpha, width) for row in pool], [row["id"] for row in pool]
    )
    teachers = [str(row["teacher"]) if per_teacher else "" for row in pool]
    for _, group in expected.groupby(teachers):
        fitted = group.dropna(subset="drop").assign(one=1.0)
        design = fitted[["z", "first", "drop", "one"][: 3 + intercept]]
        c = np.linalg.solve(design.T @ design, design.T @ fitted["logp"])[0]
        expected.loc[group.index, "casl"] = group["logp"] - c * group["z"]
    np.testing.assert_allclose(scores.loc[expected.index, expected.columns], expected, rtol=1e-5, atol=1e-5)
    assert scores["local_lp"].isna().all()
    assert scores["sift"].notna().all()


def test_lark_scales_the_loss_by_the_ratio_of_its_question(score_rows, trace):
    rows = [trace("a b", "q", logp=-1), trace("c d", "q", logp=-3), trace("e f", "other", logp=-2)]
    assert score_rows(rows)["lark"].tolist() == pytest.approx([1 - 1 / 4, 1 - 3 / 4, 0.5])


def test_traces_without_signals_are_scored_by_their_text(score_rows, trace):
    rows = [
        trace(f"{word} 3 + 4 = {answer}.\nA: {answer}") for word, answer in zip("xyz", (7, 7, 9), strict=True)
    ]
    scores = score_rows([row | dict.fromkeys(SIGNALS.names[1:]) for row in rows])
    assert scores[["logp", "first", "grace", "casl", "rsr", "lark"]].isna().all(axis=None)
    assert scores["sift"].argmin() == 2
    assert not scores["sift_fluency"].any()


def test_the_fit_has_t_intervals(store, pool):
    artifacts = store(pool)
    scores = compute_scores(artifacts)
    design = scores[["z", "first", "drop"]].assign(one=1.0).to_numpy()
    estimates, (squares,), *_ = np.linalg.lstsq(design, scores["logp"])
    error = np.sqrt(squares / 56 * np.linalg.inv(design.T @ design)[0, 0])
    z = read_json(artifacts.fit)["fits"][0]["coefficients"]["z"]
    assert (z["low"], z["high"]) == pytest.approx(stats.t.interval(0.95, 56, estimates[0], error))


def test_a_rank_deficient_fit_leaves_logp_and_says_so(store, trace, capsys):
    scores = compute_scores(store([trace(f"same length {k}\nA: 1") for k in range(10)]))
    assert scores["casl"].tolist() == scores["logp"].tolist()
    assert "rank-deficient" in capsys.readouterr().err


def test_local_lp_is_the_mean_over_segments(store, trace):
    rows = [trace("a b c\nd") | {"local_logp": [-1, -2]}, trace("e\nf")]
    assert compute_scores(store(rows))["local_lp"].dropna().to_dict() == {rows[0]["id"]: -1.5}


def test_steps_hold_one_row_a_segment(store, trace):
    row = trace("a b\nc d e\nA: 1")
    artifacts = store([row])
    run_debias(Settings(), artifacts)
    steps = pd.read_parquet(artifacts.steps)
    assert steps[["step", "kind", "char_start", "char_end", "token_start", "token_end"]].values.tolist() == [
        [0, "step", 0, 4, 0, 2],
        [1, "step", 4, 10, 2, 5],
        [2, "answer", 10, 14, 5, 8],
    ]
    np.testing.assert_allclose(steps["logp"], [step.mean() for step in row["token_logp"]], rtol=1e-6)
    np.testing.assert_allclose(steps[["a_ans", "a_hist"]].T, [row["a_ans"], row["a_hist"]], rtol=1e-6)


def test_scores_do_not_depend_on_the_order_of_rows_or_parts(store, pool):
    artifacts = store(pool, warmup=pool[:6])
    assert compute_scores(artifacts)["in_warmup"].sum() == 6
    before = artifacts.scores.read_bytes()
    compute_scores(store(pool[:40:-1], pool[40::-1]))
    assert artifacts.scores.read_bytes() == before


def test_a_refresh_leaves_the_steps_of_old_parts_as_they_are(store, pool):
    artifacts = store(pool[:50])
    compute_scores(artifacts)
    (old,) = list_parts(artifacts.steps)
    inode = old.stat().st_ino
    assert len(compute_scores(store(pool[:50], pool[50:]), {"grace.alpha": 0.1})) == 60
    assert old.stat().st_ino == inode


@pytest.mark.parametrize("name", ["steps.parquet", "features.parquet"])
def test_a_corrupt_cache_entry_is_computed_again(store, pool, name):
    artifacts = store(pool)
    expected, steps = compute_scores(artifacts), pd.read_parquet(artifacts.steps)
    next(artifacts.cache.glob(f"debias/*/{name}")).write_bytes(b"torn")
    assert compute_scores(artifacts).equals(expected)
    assert pd.read_parquet(artifacts.steps).equals(steps)


def test_other_settings_take_effect_without_touching_the_stored_scores(store, pool):
    artifacts, values = store(pool), {"grace.alpha": 0.1, "aslec.opening_tokens": 2}
    stored = compute_scores(artifacts)
    changed = load_scores(settings_with(values), artifacts).set_index("id")
    assert pd.read_parquet(artifacts.scores).set_index("id").equals(stored)
    pd.testing.assert_frame_equal(changed, compute_scores(artifacts, values))
