from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepsift.methods.consensus import estimate_sibling_similarity
from stepsift.methods.features import measure_coherence
from stepsift.methods.sketches import compute_sketches

QUESTION = "Ann has 3 bags of 4 pears, eats 2 and sells the rest for 5 each. What does she earn?"
STEPS = [
    "Ann has 3 * 4 = 12 pears.",
    "She eats 2, which leaves 12 - 2 = 10.",
    "Selling them earns 10 * 5 = 50.",
]
ANSWER = "So she earns \\boxed{50}."


@pytest.fixture
def score_answers(score_rows, trace):
    """Return a function that scores one question's candidates, which differ in little but their answers."""

    def score(answers, gold=None):
        responses = [
            f"Method {chr(97 + index)} works.\nThe answer is {answer}."
            for index, answer in enumerate(answers)
        ]
        return score_rows([trace(response, gold=gold, logp=-1) for response in responses])

    return score


def test_a_flawed_copy_ranks_lower_even_as_the_only_candidate(score_rows, trace):
    versions = [
        [*STEPS, ANSWER],
        [*STEPS[::-1], ANSWER],
        [*STEPS, "The train covers 60 * 7 = 420 miles.", ANSWER],
        [*STEPS, "So she earns \\boxed{51}."],
        [STEPS[0], STEPS[2], ANSWER],
        [STEPS[0], *[STEPS[1]] * 3, STEPS[2], ANSWER],
        [*STEPS[:2] * 3, STEPS[2], ANSWER],
        [STEPS[0], STEPS[1] + " Let me see." * 6, STEPS[2], ANSWER],
        [*STEPS[:2], *(f"Could it be {n} pears? No, not {n}." for n in range(20, 26)), STEPS[2], ANSWER],
        STEPS[:2],
        [
            *STEPS,
            ANSWER,
            "Wait, I should go over each of those figures once more, starting with the number of",
        ],
        ["<think>" + STEPS[0], *STEPS[1:], ANSWER],
    ]
    rows = [trace("\n".join(lines), QUESTION + " " * index, logp=-1) for index, lines in enumerate(versions)]
    scores = score_rows(rows)
    assert (scores["sift"][0] > scores["sift"][1:] + 0.5).all(), scores["sift"]
    np.testing.assert_allclose(scores.filter(regex="^sift_").sum(axis=1), scores["sift"])


def test_repeated_text_earns_no_naturalness(score_rows, trace):
    clean, looping = (trace("one two three four\n" * n + "A: 1", logp=-2) for n in (1, 3))
    looping["logp_sum"][1:3] = [-2.01, -2.01]
    scores = score_rows([clean, looping])
    assert scores["logp"].is_monotonic_increasing
    assert scores["naturalness"].tolist() == pytest.approx([-2, -2])


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (["-7", "-7"], ["7"]),
        (["3.5"] * 3, ["3"]),
        (["0.5", "1/2", "\\boxed{\\frac{1}{2}}", "0.50"], ["2", "2"]),
    ],
)
def test_the_majority_wins_however_it_is_spelled(score_answers, right, wrong):
    sift = score_answers(right + wrong)["sift"]
    assert sift[: len(right)].min() > sift[len(right) :].max()


def test_the_gold_overrides_the_vote(score_answers):
    scores = score_answers([7, 7, 7, 9], gold="9.0")
    assert scores["sift"].argmax() == 3
    assert scores["eligibility"].tolist() == [*["wrong_by_gold"] * 3, "eligible"]


@pytest.mark.parametrize(
    ("answers", "wrong_count"),
    [([1, 1, 1, 2], 1), ([1, 1, 2], 0), ([1, 1, 1, 2, 2], 0), ([1, 1, 1, 2, 3, 4], 0)],
)
def test_only_a_clear_vote_makes_a_trace_ineligible(score_answers, answers, wrong_count):
    assert score_answers(answers)["eligibility"].eq("wrong_by_vote").sum() == wrong_count


def test_exact_duplicates_vote(score_rows, trace):
    right, wrong = trace("Add them.\nA: 7", logp=-2), trace("Sum them.\nA: 9", logp=-1)
    scores = score_rows([right, wrong], duplicates=[right, right])
    assert scores["votes"].tolist() == [3, 1]
    assert scores["eligibility"].tolist() == ["eligible", "wrong_by_vote"]


def test_a_conclusion_in_prose_is_not_truncation(score_rows, trace):
    endings = ["The answer is 9.", "So Tom has **9** eggs.", "So Tom has"]
    scores = score_rows(
        [trace(f"He has 5.\nHe gets 4, so 5 + 4 = 9.\n{end}", gold="9", logp=-1) for end in endings]
    )
    assert scores["eligibility"].tolist() == ["eligible", "eligible", "truncated"]
    assert scores["sift"][1] == pytest.approx(scores["sift"][0], abs=0.5)


def test_code_has_no_vote_and_ranks_above_a_refusal(score_rows, trace):
    code = "```python\ndef double(x):\n    return x * 2\n```"
    replies = [code, f"{code}\nThis takes O(1) time.", "I'm sorry, I cannot write that function.", code[:-8]]
    rows = [trace(f"<think>\nA draft:\n{code}\n</think>\n{reply}", logp=-1) for reply in replies]
    scores = score_rows(rows)
    assert scores["eligibility"].tolist() == ["eligible", "eligible", "refusal", "truncated"]
    assert scores["answer_key"].isna().all()
    assert scores["sift"][:2].min() > scores["sift"][2:].max()


def test_unrelated_rows_change_no_score(score_rows, trace):
    rows = [
        trace(f"{'word ' * n}{n % 7} is it.\nA: {n % 3}", f"question {n // 4}", "ab"[n % 2])
        for n in range(60)
    ]
    assert score_rows(rows)["sift"][:44].tolist() == score_rows(rows[:44])["sift"].tolist()


def test_sibling_similarity_approximates_the_jaccard_index_of_bigrams():
    random = np.random.default_rng(0)
    base = random.integers(10**6, size=400)
    texts = [
        np.where(random.random(400) < rate, random.integers(10**6, size=400), base)
        for rate in (0, 0.05, 0.3, 1)
    ]
    bigrams = [set(pairwise(text)) for text in texts]
    expected = [np.mean([len(a & b) / len(a | b) for b in bigrams if b is not a]) for a in bigrams]
    sketches = compute_sketches([*(" ".join(map(str, text)) for text in texts), "a lone candidate", ""])
    actual = estimate_sibling_similarity(sketches, np.array([0, 0, 0, 0, 1, 2]))
    assert actual == pytest.approx([*expected, 0, 0], abs=0.06)


@given(st.lists(st.text(max_size=8) | st.sampled_from(["9" * 400, "1.5", "1,000"]), min_size=1))
def test_any_text_has_a_finite_coherence(segments):
    assert np.isfinite(measure_coherence(frozenset({"1.5"}), segments))
