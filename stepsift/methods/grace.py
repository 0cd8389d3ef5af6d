"""GRACE's score of a step."""

import numpy as np
from numpy.typing import ArrayLike


def compute_step_scores(a_ans: ArrayLike, a_hist: ArrayLike, alpha: float) -> np.ndarray:
    """Return α·a_ans + (1 − α)·a_hist. A first step, whose `a_hist` is NaN, scores its `a_ans`."""
    a_ans, a_hist = np.asarray(a_ans, float), np.asarray(a_hist, float)
    return alpha * a_ans + (1 - alpha) * np.where(np.isnan(a_hist), a_ans, a_hist)
