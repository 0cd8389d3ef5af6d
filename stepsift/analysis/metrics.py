"""The contents of metrics.json."""

from typing import Any

import numpy as np
import pandas as pd

from stepsift.analysis.columns import summarize_user_columns
from stepsift.analysis.drift import measure_drift
from stepsift.analysis.ranked_pool import is_selection_saved
from stepsift.analysis.topics import summarize_topics
from stepsift.artifacts import Artifacts
from stepsift.evaluation.study import collect_study_results, get_headline_arm, list_missing_evaluations
from stepsift.methods.diagnosis import diagnose_pool
from stepsift.methods.eligibility import ELIGIBLE
from stepsift.settings import Settings
from stepsift.utils.redaction import redact
from stepsift.utils.storage import read_table

_HISTOGRAM_BINS = 24
_DEFECTS = {
    "wrong": ("wrong_by_gold", "wrong_by_vote"),
    "truncated": ("truncated",),
    "looping": ("looping",),
    "refusal": ("refusal",),
}


def collect_metrics(
    settings: Settings, artifacts: Artifacts, table: pd.DataFrame, pool: pd.DataFrame
) -> dict[str, Any]:
    """Return a run's metrics, from whichever evaluations exist.

    Args:
        table: The result of `load_selection_table`.
        pool: The result of `rank_pool` for that table.
    """
    arms = collect_study_results(settings, artifacts, pool)
    return {
        "headline": get_headline_arm(arms),
        "arms": arms,
        "not_evaluated": list_missing_evaluations(settings, arms),
        "selection": {
            "method": redact(settings.select.label),
            "saved": is_selection_saved(settings, artifacts, pool),
        },
        "pool": compute_funnel(artifacts, pool),
        "quality": measure_quality(pool),
        "topics": summarize_topics(artifacts, pool),
        "histograms": {
            "value": _compute_histogram(pool["value"], pool["selected"], logarithmic=False),
            "n_tokens": _compute_histogram(pool["n_tokens"], pool["selected"], logarithmic=True),
        },
        "columns": summarize_user_columns(artifacts, pool),
        "drift": measure_drift(artifacts, pool),
        "diagnosis": diagnose_pool(settings, artifacts, table),
    }


def compute_funnel(artifacts: Artifacts, pool: pd.DataFrame) -> dict[str, Any]:
    """Count the traces from those read to those selected, with the counts by exclusion reason."""
    rejection_reasons = read_table(artifacts.rejected, ["reason"]).to_pandas()["reason"]
    selected, eligible = pool["selected"], pool["eligibility"] == ELIGIBLE
    return {
        "read": len(pool) + len(rejection_reasons),
        "rejected": len(rejection_reasons),
        "valid": len(pool),
        "eligible": int(eligible.sum()),
        "selected": int(selected.sum()),
        "selected_best_candidates": int((selected & pool["candidate_rank"].eq(1)).sum()),
        "tokens": int(pool["n_tokens"].sum()),
        "selected_tokens": int(pool["n_tokens"][selected].sum()),
        "questions": int(pool["question_id"].nunique()),
        "eligible_questions": int(pool["question_id"][eligible].nunique()),
        "selected_questions": int(pool["question_id"][selected].nunique()),
        "rejected_by_reason": _count_values(rejection_reasons),
        "ineligible_by_reason": _count_values(pool["eligibility"][~eligible]),
        "outranked_by_reason": _count_values(pool["why"][eligible & ~selected]),
        "unselected_by_reason": _count_values(pool["why"][~selected]),
    }


def measure_quality(pool: pd.DataFrame) -> dict[str, dict[str, int]]:
    """Count each defect, all of them (`flawed`) and the answers that match a gold, in the pool and the subset."""
    flags = pd.DataFrame({name: pool["defect"].isin(labels) for name, labels in _DEFECTS.items()})
    flags = flags.assign(flawed=flags.any(axis=1), matches_gold=pool["matches_gold"].eq(True))
    return {
        name: {column: int(count) for column, count in rows.sum().items()}
        for name, rows in (("pool", flags), ("subset", flags[pool["selected"]]))
    }


def _compute_histogram(
    column: pd.Series, selected: pd.Series, *, logarithmic: bool
) -> dict[str, list] | None:
    values = column.to_numpy(float, na_value=np.nan)
    finite = np.isfinite(values)
    if not finite.any():
        return None
    if logarithmic:
        # Edges between integers, so that no bin is too narrow to contain one.
        edges = (
            np.unique(np.geomspace(max(values.min(), 1), values.max() + 1, _HISTOGRAM_BINS + 1).round()) - 0.5
        )
    else:
        # The outermost bins include the tails, which would otherwise compress all other bins.
        limits = np.quantile(values[finite], [0.005, 0.995])
        edges = np.histogram_bin_edges(limits, _HISTOGRAM_BINS if not np.isclose(*limits) else 1)
    values = values.clip(edges[0], edges[-1])
    return {
        "edges": edges.tolist(),
        "pool": np.histogram(values[finite], edges)[0].tolist(),
        "subset": np.histogram(values[finite & selected.to_numpy()], edges)[0].tolist(),
    }


def _count_values(values: pd.Series) -> dict[str, int]:
    """Return the count of each value, most frequent first."""
    counts = sorted(values.value_counts().items(), key=lambda item: (-item[1], item[0]))
    return {str(value): int(count) for value, count in counts if count}
