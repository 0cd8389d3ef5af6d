"""Diagnostics that show what each method favours in a pool, and how the subset differs from it."""

from typing import Any

import numpy as np
import pandas as pd

from stepsift.artifacts import Artifacts
from stepsift.methods.ranker import load_ranker
from stepsift.methods.segments import Segments
from stepsift.methods.selection import rank_traces
from stepsift.methods.subset import load_selection_table
from stepsift.schemas import OPENING_TOKENS
from stepsift.settings import Settings
from stepsift.settings.selection import METHODS, resolve_arm
from stepsift.utils.storage import list_parts, read_json, read_table

_BIN_COUNT = 20
_UNINFORMATIVE_METHODS = ("full", "random_candidate")


def diagnose_pool(
    settings: Settings, artifacts: Artifacts, table: pd.DataFrame | None = None
) -> dict[str, Any]:
    """Return JSON-like diagnostics. A metric that the pool is too small or too uniform to give is None.

    `table` is the result of `load_selection_table`, if the caller has it.
    """
    scores = table if table is not None else load_selection_table(settings, artifacts)
    unavailable = {method for method in METHODS if method in scores and scores[method].isna().all()}
    selects = {
        method: resolve_arm(method, settings.select, {}).select
        for method in METHODS
        if method not in {*unavailable, *_UNINFORMATIVE_METHODS}
    }
    values, subsets = {}, {}
    for name, select in (selects | {settings.select.label: settings.select}).items():
        ranking = rank_traces(scores, select, settings.seed).sort_values("id", ignore_index=True)
        values[name] = ranking["value"] * _get_sign(select.candidate_score or select.by or select.method)
        subsets[name] = ranking["selected"]
    selected = subsets[settings.select.label]
    return {
        "method": settings.select.label,
        "step_length": _bin_step_lengths(scores["step_length"], selected),
        **_average_likelihoods(artifacts),
        "fits": read_json(artifacts.fit)["fits"],
        "correlations": _compute_correlations(scores, values),
        # The fraction of the first subset that is also in the second.
        "overlap": {
            first: {second: _to_float(subsets[second][subsets[first]].mean()) for second in subsets}
            for first in subsets
        },
        "coverage": _measure_coverage(scores, selected),
        "warmup": _measure_warmup_bias(scores, subsets),
    }


def _get_sign(method: str) -> int:
    return -1 if method in METHODS and load_ranker(method).lower_is_better else 1


def _to_float(value: Any) -> float | None:
    return None if pd.isna(value) else float(value)


def _bin_step_lengths(step_length: pd.Series, selected: pd.Series) -> dict[str, Any]:
    """Count the traces in each bin of step length, on a logarithmic scale."""
    edges = np.geomspace(step_length.min() * 0.99, step_length.max() * 1.01, _BIN_COUNT + 1)
    view: dict[str, Any] = {"edges": edges.tolist()}
    for name, lengths in (("selected", step_length[selected]), ("unselected", step_length[~selected])):
        view |= {name: np.histogram(lengths, edges)[0].tolist(), f"{name}_mean": _to_float(lengths.mean())}
    return view


def _average_likelihoods(artifacts: Artifacts) -> dict[str, list[dict[str, Any]]]:
    """Return the mean log-probability of tokens, by their step's length and by their position in it."""
    by_length, by_position = [], np.zeros((2, OPENING_TOKENS + 1))
    for part in list_parts(artifacts.spans):
        spans = read_table(part, ["token_start", "token_end"])
        segments = Segments.from_tables(
            spans, read_table(artifacts.signals / part.name, ["logp_sum", "opening_logp"])
        )
        logp_sum, opening_logp = (
            segments.get_signal("logp_sum"),
            segments.get_signal("opening_logp", OPENING_TOKENS),
        )
        steps = pd.DataFrame({"steps": 1, "tokens": segments.token_count, "logp": logp_sum}).dropna()
        by_length.append(steps.groupby(np.floor(2 * np.log2(steps["tokens"]))).sum())
        sums, counts = np.nansum(opening_logp, 0), np.isfinite(opening_logp).sum(0)
        by_position[0] += [*sums, steps["logp"].sum() - sums.sum()]
        by_position[1] += [*counts, steps["tokens"].sum() - counts.sum()]
    positions = [*map(str, range(1, OPENING_TOKENS + 1)), "later"]
    return {
        "logp_by_step_length": [
            {"step_length": row.tokens / row.steps, "logp": row.logp / row.tokens, "steps": row.steps}
            for row in pd.concat(by_length).groupby(level=0).sum().itertuples()
        ],
        "logp_by_position": [
            {"position": position, "logp": total / count, "tokens": int(count)}
            for position, total, count in zip(positions, *by_position.tolist(), strict=True)
            if count
        ],
    }


def _compute_correlations(
    scores: pd.DataFrame, values: dict[str, pd.Series]
) -> dict[str, dict[str, float | None]]:
    """Return Spearman's ρ with the lengths, positive where longer is favoured, and the teachers' correlation ratio."""
    lengths = pd.DataFrame({"step_length": scores["step_length"], "total_length": scores["n_tokens"]})
    all_ranks = lengths.rank()
    teachers = scores["teacher"].astype("category")
    correlations = {}
    for method, value in values.items():
        ranks = value.dropna().rank()
        length_ranks = all_ranks if len(ranks) == len(value) else lengths.loc[ranks.index].rank()
        correlations[method] = {name: _correlate(ranks, column) for name, column in length_ranks.items()}
        teacher_means = ranks.groupby(teachers[ranks.index]).transform("mean").dropna()
        correlations[method]["teacher"] = _correlate(ranks[teacher_means.index], teacher_means)
    return correlations


def _correlate(a: pd.Series, b: pd.Series) -> float | None:
    return float(a.corr(b)) if a.min() < a.max() and b.min() < b.max() else None


def _measure_coverage(scores: pd.DataFrame, selected: pd.Series) -> dict[str, Any]:
    """Return the questions, teachers and difficulty in the pool and in the subset.

    A question counts as harder the higher its candidates' loss, the more steps they take and the less they
    agree. Each is averaged over all of the question's candidates, so that it does not reflect the choice.
    """
    features = pd.DataFrame(
        {"loss": -scores["logp"], "steps": scores["n_steps"], "agreement": scores["agreement"]}
    )
    questions = pd.Series(pd.factorize(scores["question_id"])[0])
    difficulty = features.astype(float).groupby(questions).transform("mean")
    return {
        name: {
            "traces": int(rows.sum()),
            "tokens": int(scores["n_tokens"][rows].sum()),
            "questions": int(questions[rows].nunique()),
            "teachers": scores["teacher"][rows].value_counts(normalize=True).sort_index().to_dict(),
            "difficulty": {name: _to_float(mean) for name, mean in difficulty[rows].mean().items()},
        }
        for name, rows in (("pool", pd.Series(True, index=scores.index)), ("subset", selected))
    }


def _measure_warmup_bias(scores: pd.DataFrame, subsets: dict[str, pd.Series]) -> dict[str, Any] | None:
    """Return, for each method, the bias of its score column in standard deviations, and the selection rates."""
    in_warmup = scores["in_warmup"]
    is_reference = scores["predates_warmup"] & ~in_warmup
    if not is_reference.any() or not in_warmup.any():
        return None
    methods = {}
    for method in subsets.keys() & set(scores.columns):
        raw = scores[method] * _get_sign(method)
        spread = raw[is_reference].std()
        methods[method] = {
            "lift": _to_float((raw[in_warmup].mean() - raw[is_reference].mean()) / spread)
            if spread > 0
            else None,
            "warmup_rate": float(subsets[method][in_warmup].mean()),
            "other_rate": float(subsets[method][is_reference].mean()),
        }
    return {"traces": int(in_warmup.sum()), "methods": dict(sorted(methods.items()))}
