"""ASLEC-casl: the fitted effect of step length on mean log-probability."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from stepsift.settings.selection import AslecSettings

# Columns that differ by less than this, relative to their size, differ by rounding alone.
_RANK_TOLERANCE = 1e-9


def compute_casl(scores: pd.DataFrame, aslec: AslecSettings) -> tuple[pd.Series, list[dict[str, Any]]]:
    """Return each trace's `casl`, and the fits behind it: one for the pool, or one for each teacher."""
    columns = scores[["logp", "first", "drop", "z"]]
    groups = columns.groupby(scores["teacher"], dropna=False) if aslec.per_teacher else [(None, columns)]
    effect = pd.Series(0.0, index=scores.index)
    fits = []
    for teacher, group in groups:
        fit = _fit_least_squares(group.dropna(), aslec.intercept)
        effect[group.index] = fit["c"]
        fits.append({"teacher": None if pd.isna(teacher) else teacher, **fit})
    return scores["logp"] - effect * scores["z"], fits


def _fit_least_squares(rows: pd.DataFrame, intercept: bool) -> dict[str, Any]:
    """Return the coefficients, with 95% intervals where there are more traces than coefficients."""
    terms = rows[["first", "drop", "z"]].assign(**({"intercept": 1.0} if intercept else {}))
    design, target = terms.to_numpy(), rows["logp"].to_numpy()
    estimates, _, rank, _ = np.linalg.lstsq(design, target, rcond=_RANK_TOLERANCE)
    if rank < design.shape[1]:
        return {"traces": len(rows), "rank_deficient": True, "c": 0.0, "coefficients": {}}

    coefficients = {
        name: {"estimate": float(estimate), "low": None, "high": None}
        for name, estimate in zip(terms.columns, estimates, strict=True)
    }
    if degrees_of_freedom := len(rows) - design.shape[1]:
        variance = np.square(target - design @ estimates).sum() / degrees_of_freedom
        errors = np.sqrt(variance * np.square(np.linalg.pinv(design)).sum(axis=1))
        for entry, estimate, margin in zip(
            coefficients.values(), estimates, stdtrit(degrees_of_freedom, 0.975) * errors, strict=True
        ):
            entry.update(low=float(estimate - margin), high=float(estimate + margin))
    c = coefficients["z"]["estimate"]
    return {"traces": len(rows), "rank_deficient": False, "c": c, "coefficients": coefficients}
