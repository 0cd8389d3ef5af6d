"""Confidence intervals for a difference in accuracy. docs/verdicts.md has the formulas."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import ndtri, stdtrit

CONFIDENCE = 0.95
MIN_SEEDS = 2
"""The number of seeds that each arm needs for an estimate of its seed variance."""

_UPPER_QUANTILE = (1 + CONFIDENCE) / 2
_MIN_SIZE_RATIO = 0.75


@dataclass(frozen=True)
class Comparison:
    """A difference in accuracy, as a fraction, with the bounds of its interval if it has one."""

    difference: float
    low: float | None
    high: float | None
    verdict: Literal["better", "worse", "inconclusive"]


def are_similar_sizes(size: float, other_size: float) -> bool:
    """Return whether two subsets are close enough in size for one to be the other's control."""
    return min(size, other_size) >= _MIN_SIZE_RATIO * max(size, other_size)


def compare_arms(arm: Sequence[np.ndarray], control: Sequence[np.ndarray]) -> Comparison:
    """Compare the expected accuracy of two arms, treating both questions and training seeds as samples.

    Args:
        arm: One array per benchmark, of shape (seeds, questions), with 1 for a correct answer and 0 otherwise.
        control: The same for the control. Questions are paired. Seeds are not, so their numbers may differ.

    Returns:
        The difference, averaged over benchmarks. If either arm has a single seed, the seed variance is
        unknown: there is no interval, and the verdict is inconclusive.
    """
    arms = [[np.asarray(matrix, float) for matrix in matrices] for matrices in (arm, control)]
    differences = [first.mean(axis=0) - second.mean(axis=0) for first, second in zip(*arms, strict=True)]
    seed_counts = np.array([len(matrices[0]) for matrices in arms])
    if seed_counts.min() < MIN_SEEDS:
        return Comparison(_average_benchmarks(differences), None, None, "inconclusive")

    centre, question_variance = _estimate_paired_mean(differences)
    seed_variances = np.array([_estimate_seed_variance(matrices) for matrices in arms])
    residual_variance = sum(_estimate_residual_variance(matrices) for matrices in arms)
    # The residual is part of both estimates. It is subtracted from the questions' part, because Student's t
    # holds only for the whole variance between seeds.
    squared_margin = ndtri(_UPPER_QUANTILE) ** 2 * max(question_variance - residual_variance, 0)
    if seed_variances.any():
        degrees_of_freedom = seed_variances.sum() ** 2 / (seed_variances**2 / (seed_counts - 1)).sum()
        squared_margin += stdtrit(degrees_of_freedom, _UPPER_QUANTILE) ** 2 * seed_variances.sum()
    # Seeds that agree by chance must not give a narrower interval than the questions alone.
    margin = max(np.sqrt(squared_margin), ndtri(_UPPER_QUANTILE) * np.sqrt(question_variance))
    return _build_comparison(_average_benchmarks(differences), centre, margin)


def compare_models(model: Sequence[np.ndarray], baseline: Sequence[np.ndarray]) -> Comparison:
    """Compare two fixed sets of weights, for which only the questions are a sample.

    Each argument has one array per benchmark, of shape (questions,), with 1 for a correct answer. With one
    benchmark this is Bonett and Price's interval for paired proportions.
    """
    differences = [
        np.subtract(first, second, dtype=float) for first, second in zip(model, baseline, strict=True)
    ]
    centre, variance = _estimate_paired_mean(differences)
    return _build_comparison(
        _average_benchmarks(differences), centre, ndtri(_UPPER_QUANTILE) * np.sqrt(variance)
    )


def _average_benchmarks(differences: Sequence[np.ndarray]) -> float:
    return float(np.mean([by_question.mean() for by_question in differences]))


def _estimate_paired_mean(differences: Sequence[np.ndarray]) -> tuple[float, float]:
    """Return the adjusted mean of per-question differences, and its variance over samples of questions."""
    # A pseudo-count of one win and one loss keeps a few unanimous questions from giving a variance of zero.
    padded = [np.append(by_question, [1, -1]) for by_question in differences]
    variance = sum(by_question.var() / len(by_question) for by_question in padded) / len(padded) ** 2
    return _average_benchmarks(padded), float(variance)


def _estimate_seed_variance(matrices: Sequence[np.ndarray]) -> float:
    """Return the variance of an arm's mean accuracy over samples of seeds."""
    accuracies = np.mean([matrix.mean(axis=1) for matrix in matrices], axis=0)
    return float(accuracies.var(ddof=1) / len(accuracies))


def _estimate_residual_variance(matrices: Sequence[np.ndarray]) -> float:
    """Return what the interaction of seeds and questions adds to the variance of an arm's mean accuracy."""
    variance = 0.0
    for matrix in matrices:
        seed_count, question_count = matrix.shape
        residuals = matrix - matrix.mean(axis=0) - matrix.mean(axis=1, keepdims=True) + matrix.mean()
        variance += (residuals**2).sum() / ((seed_count - 1) * max(question_count - 1, 1) * matrix.size)
    return variance / len(matrices) ** 2


def _build_comparison(difference: float, centre: float, margin: float) -> Comparison:
    low, high = float(max(centre - margin, -1)), float(min(centre + margin, 1))
    return Comparison(difference, low, high, "better" if low > 0 else "worse" if high < 0 else "inconclusive")
