import numpy as np
import pytest
from scipy.stats import ttest_ind

from benchmarks.verdicts import Scenario, simulate_verdicts
from stepsift.evaluation.statistics import Comparison, compare_arms, compare_models


def build_pair(wins, losses, ties):
    return [np.repeat([1, 0, 0], [wins, losses, ties])], [np.repeat([0, 1, 0], [wins, losses, ties])]


def build_arm(*correct_counts, question_count=1000):
    return np.arange(question_count) < np.array(correct_counts)[:, None]


def test_two_models_get_the_interval_of_bonett_and_price():
    wins, losses, n = 20, 8, 100
    p, q = (wins + 1) / (n + 2), (losses + 1) / (n + 2)
    margin = 1.959964 * np.sqrt((p + q - (p - q) ** 2) / (n + 2))
    result = compare_models(*build_pair(wins, losses, n - wins - losses))
    assert (result.difference, result.low, result.high) == pytest.approx(
        (0.12, p - q - margin, p - q + margin)
    )
    assert result.verdict == "better"
    assert compare_models(*build_pair(losses, wins, 72)).verdict == "worse"


@pytest.mark.parametrize("counts", [(3, 0, 0), (0, 0, 50), (1, 0, 0)])
def test_few_questions_are_inconclusive_however_many_seeds_agree(counts):
    (model,), (baseline,) = build_pair(*counts)
    for result in (compare_models([model], [baseline]), compare_arms([[model] * 5], [[baseline] * 5])):
        assert result.verdict == "inconclusive"
        assert result.low < result.difference <= result.high


@pytest.mark.parametrize(("arm", "control"), [([900], [100]), ([900, 900, 900], [100]), ([900], [100, 100])])
def test_one_seed_gives_no_interval_and_no_verdict(arm, control):
    result = compare_arms([build_arm(*arm)], [build_arm(*control)])
    assert result == Comparison(pytest.approx(0.8), None, None, "inconclusive")


def test_one_outlying_seed_does_not_make_an_arm_better():
    control = [build_arm(400, 400, 400)]
    assert compare_arms([build_arm(700, 400, 400)], control).verdict == "inconclusive"
    assert compare_arms([build_arm(700, 700, 700)], control).verdict == "better"
    assert compare_arms(control, [build_arm(700, 700, 700)]).verdict == "worse"


def test_with_many_questions_the_interval_is_welchs():
    arm, control = np.array([0.79, 0.78, 0.73, 0.70, 0.78]), np.array([0.74, 0.66, 0.71])
    matrices = (
        [build_arm(*(accuracies * 100_000).round(), question_count=100_000)] for accuracies in (arm, control)
    )
    result = compare_arms(*matrices)
    expected = ttest_ind(arm, control, equal_var=False).confidence_interval()
    assert (result.low, result.high) == pytest.approx(expected, abs=1e-4)


def test_benchmarks_have_equal_weight():
    arm = [build_arm(5, 5, question_count=10), build_arm(0, 0)]
    assert compare_arms(arm, [np.zeros_like(matrix) for matrix in arm]).difference == 0.25


@pytest.mark.parametrize(("seed_count", "deviation"), [(1, 6), (2, 2), (2, 6), (3, 0), (3, 6), (5, 4)])
def test_equal_arms_rarely_get_a_verdict(seed_count, deviation):
    rates = simulate_verdicts(Scenario(seed_count, deviation, deviation, question_count=300), trial_count=600)
    assert sum(rates.values()) <= (0.06 if seed_count > 1 else 0)


def test_six_seeds_usually_detect_eight_points():
    rates = simulate_verdicts(Scenario(6, 3.5, 3.5, effect=8), trial_count=200)
    assert rates["better"] > 0.85 and rates["worse"] == 0
