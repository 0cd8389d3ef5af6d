"""The published scores that depend on one trace alone."""

import numpy as np

from stepsift.methods.grace import compute_step_scores
from stepsift.methods.segments import Segments, safe_divide


def compute_paper_scores(segments: Segments, opening_tokens: int) -> dict[str, np.ndarray]:
    """Return columns with one entry per trace. A score is NaN where its signals are missing.

    `mean_a_ans` and `mean_a_hist` are GRACE's score at α = 1 and α = 0, from which any other α follows.
    """

    def sum_signal(name: str) -> np.ndarray:
        return segments.sum_by_trace(segments.get_signal(name))

    def average_grace(alpha: float) -> np.ndarray:
        step_scores = compute_step_scores(segments.get_signal("a_ans"), segments.get_signal("a_hist"), alpha)
        return safe_divide(segments.sum_by_trace(np.where(segments.is_answer, 0, step_scores)), step_count)

    token_count, step_count = segments.sum_by_trace(segments.token_count), segments.segment_count - 1
    logp_sum = sum_signal("logp_sum")
    opening_sum, opening_count = map(segments.sum_by_trace, segments.sum_opening_tokens(opening_tokens))
    return {
        "n_tokens": token_count.astype(np.int64),
        "n_steps": step_count,
        "step_length": token_count / segments.segment_count,
        "logp": logp_sum / token_count,
        "ppl": np.exp(-logp_sum / token_count),
        "entropy": sum_signal("entropy_sum") / token_count,
        "local_lp": sum_signal("local_logp") / segments.segment_count,
        "first": opening_sum / opening_count,
        "drop": safe_divide(logp_sum - opening_sum, token_count - opening_count),
        "z": opening_count / token_count,
        "mean_a_ans": average_grace(1),
        "mean_a_hist": average_grace(0),
        "rsr": safe_divide(sum_signal("rank_sum"), -logp_sum),
        "brier": sum_signal("brier_sum") / token_count,
        "high_entropy": segments.signals["high_entropy_sum"].to_numpy().astype(float),
    }


def compute_lark(brier: np.ndarray, logp: np.ndarray, question_index: np.ndarray) -> np.ndarray:
    """Return LARK's 2B − rL, where L is −`logp` and r is ΣB / ΣL over the candidates of each question."""
    brier_sum, loss_sum = (
        np.bincount(question_index, np.where(np.isfinite(brier), values, 0)) for values in (brier, -logp)
    )
    return 2 * brier + safe_divide(brier_sum, loss_sum)[question_index] * logp
