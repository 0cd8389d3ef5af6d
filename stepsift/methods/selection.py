"""From scores to a subset: eligibility, the order of the traces, the caps, and then the budget."""

import math
from fractions import Fraction

import numpy as np
import pandas as pd

from stepsift.errors import StepsiftError, format_suggestion
from stepsift.methods.coverage import count_predecessors, draw_uniform, order_for_coverage
from stepsift.methods.eligibility import ELIGIBILITY, ELIGIBLE, FILTERED, classify_eligibility
from stepsift.methods.ranker import Ranker, load_ranker
from stepsift.methods.user_rankers import RankerLike, evaluate_condition, resolve_ranker
from stepsift.methods.warmup_bias import remove_warmup_bias
from stepsift.settings.selection import SelectSettings

REASONS = {
    ELIGIBLE: "among the best within the budget",
    "truncated": "is truncated",
    "looping": "is looping",
    "refusal": "is a refusal",
    "wrong_by_gold": "contradicts the gold answer",
    "wrong_by_vote": "contradicts a clear majority of its question's candidates",
    FILTERED: "does not satisfy select.where",
    "no_score": "has no score by this method",
    "redundant": "a similar question was preferred",
    "question_full": "better candidates of its question were kept",
    "quota_full": "better traces filled its quota",
    "budget_full": "better traces filled the budget",
}
"""The values of the column `why`. The first keys are those of `ELIGIBILITY`, in its order."""
_SELECTED = 0
_FILTERED, _NO_SCORE, _REDUNDANT, _QUESTION_FULL, _QUOTA_FULL, _BUDGET_FULL = range(
    len(ELIGIBILITY) - 1, len(REASONS)
)
QUOTA_PREFIX = "quota:"
"""A column with this prefix holds the user's own values for `select.quota_by`, where a score has the same name."""


def rank_traces(
    table: pd.DataFrame,
    select: SelectSettings,
    seed: int,
    *,
    ranker: RankerLike | None = None,
) -> pd.DataFrame:
    """Return every trace in the order of selection.

    The columns are `id`, `rank` (from 1), `value`, `selected`, `why`, `eligibility`, `candidate_rank` (from 1 within
    the question), `best_candidate` and `cluster`. `value` is the ranking score, corrected for the warm-up.

    Args:
        table: The scores, and any columns that `select` names, as `load_selection_table` returns them.
        ranker: Replaces `select.by`, or `select.candidate_score` if that is set.
    """
    table = (table if table["id"].is_monotonic_increasing else table.sort_values("id")).reset_index(drop=True)
    strategy, value_ranker = _resolve_strategy(select, ranker)
    sign = -1 if value_ranker.lower_is_better else 1
    score = sign * pd.Series(value_ranker.value(table, seed), table.index, float)
    if value_ranker.uses_scorer:
        score = remove_warmup_bias(score, table)

    eligibility = np.zeros(len(table), np.int8)
    if strategy == "coverage":
        eligibility = classify_eligibility(table, select.exclude).codes.copy()
    if select.where:
        eligibility[~evaluate_condition(select.where, table)] = _FILTERED
    reason = np.where((eligibility == _SELECTED) & score.isna(), _NO_SCORE, eligibility)
    if select.max_similarity is not None:
        reason[(reason == _SELECTED) & (table["redundancy"] > select.max_similarity)] = _REDUNDANT

    # The sort is stable, so ties stay in the order of their ids.
    order = np.lexsort((-score, reason != _SELECTED))
    question_index = pd.factorize(table["question_id"])[0]
    candidate_rank = np.empty(len(table), np.int64)
    candidate_rank[order] = count_predecessors(question_index[order]) + 1
    queue, rest = np.split(order, [np.count_nonzero(reason == _SELECTED)])
    winners = queue[candidate_rank[queue] == 1]
    queue = _order_queue(queue, table, candidate_rank, strategy, select, seed)
    if select.method != "full" or select.by or ranker:
        _apply_limits(reason, queue, table, question_index, select)
    if strategy != "top":
        has_selected = np.bincount(question_index, reason == _SELECTED)[question_index] > 0
        reason[(reason == _BUDGET_FULL) & has_selected] = _QUESTION_FULL

    order = np.concatenate([queue, rest])
    best_candidate = (
        table["id"].iloc[winners].set_axis(question_index[winners]).reindex(question_index[order])
    )
    return pd.DataFrame(
        {
            "id": table["id"].array.take(order),
            "rank": np.arange(1, len(order) + 1),
            "value": sign * score.to_numpy()[order],
            "selected": reason[order] == _SELECTED,
            "why": pd.Categorical.from_codes(reason[order], list(REASONS.values())),
            "eligibility": pd.Categorical.from_codes(eligibility[order], ELIGIBILITY),
            "candidate_rank": candidate_rank[order],
            "best_candidate": best_candidate.array,
            "cluster": table["cluster"].to_numpy()[order],
        }
    )


def _resolve_strategy(select: SelectSettings, ranker: RankerLike | None) -> tuple[str, Ranker]:
    """Return the selection strategy, and the ranker that gives the values."""
    method = load_ranker(select.method)
    if select.candidate_score:
        return method.strategy, resolve_ranker(ranker or select.candidate_score)
    if source := ranker or select.by:
        return "top", resolve_ranker(source)
    return method.strategy, method


def _order_queue(
    queue: np.ndarray,
    table: pd.DataFrame,
    candidate_rank: np.ndarray,
    strategy: str,
    select: SelectSettings,
    seed: int,
) -> np.ndarray:
    """Reorder the selectable rows, which are given best first, as the strategy takes them."""
    if select.targets:
        return queue[
            np.lexsort((table[f"target_rank:{select.targets}"].to_numpy()[queue], candidate_rank[queue]))
        ]
    if strategy == "top":
        return queue
    question_index, question_ids = pd.factorize(table["question_id"].iloc[queue])
    draws = draw_uniform(question_ids, seed, "question")[question_index]
    if strategy == "questions":
        return queue[np.lexsort((draws, candidate_rank[queue]))]
    return queue[order_for_coverage(candidate_rank[queue], table["cluster"].to_numpy()[queue], draws)]


def _apply_limits(
    reason: np.ndarray,
    queue: np.ndarray,
    table: pd.DataFrame,
    question_index: np.ndarray,
    select: SelectSettings,
) -> None:
    """Set the `reason` of the queued rows that a cap or the budget excludes."""
    labels = _get_quota_labels(table, select.quota_by) if select.quota_by else None
    has_quotas = bool(select.quota or select.quotas)
    if labels is not None and has_quotas:
        _apply_quotas(reason, queue, labels, question_index, select)
    elif select.per_question:
        reason[queue[count_predecessors(question_index[queue]) >= select.per_question]] = _QUESTION_FULL
    queue = queue[reason[queue] == _SELECTED]
    is_in_scope = reason != _FILTERED
    if labels is not None and not has_quotas:
        # Any prefix of this order holds each label in proportion to its count in the pool.
        label_index = pd.factorize(labels)[0]
        turn = (count_predecessors(label_index[queue]) + 0.5) / np.bincount(label_index, is_in_scope)[
            label_index[queue]
        ]
        queue = queue[np.argsort(turn, kind="stable")]
    if select.token_budget is not None:
        capacity = int(
            np.count_nonzero(np.cumsum(table["n_tokens"].to_numpy()[queue]) <= select.token_budget)
        )
    else:
        capacity = get_trace_budget(select, int(is_in_scope.sum())) or len(queue)
    reason[queue[capacity:]] = _BUDGET_FULL


def get_trace_budget(select: SelectSettings, trace_count: int) -> int | None:
    """Return how many of `trace_count` traces the count or the ratio allows, or None if neither applies."""
    if select.effective_ratio is None:
        return select.count
    # In floating point, 0.07 * 100 is above 7.
    return math.ceil(Fraction(str(select.effective_ratio)) * trace_count)


def _get_quota_labels(table: pd.DataFrame, names: list[str]) -> pd.Series:
    """Return each trace's values of the columns `names`, as the keys of `select.quotas` spell them."""
    labels = []
    for name in names:
        if (column := table.get(QUOTA_PREFIX + name, table.get(name))) is None:
            raise StepsiftError(
                f"select.quota_by names the unknown column {name}.{format_suggestion(name, table)}"
            )
        text = column.convert_dtypes().astype("string")
        labels.append((text.str.lower() if column.dtype == bool else text).fillna("null"))
    return labels[0].str.cat(labels[1:], sep="/") if labels[1:] else labels[0]


def _apply_quotas(
    reason: np.ndarray,
    queue: np.ndarray,
    labels: pd.Series,
    question_index: np.ndarray,
    select: SelectSettings,
) -> None:
    remaining = dict.fromkeys(labels.unique(), select.quota or len(labels))
    for label in select.quotas.keys() - remaining.keys():
        raise StepsiftError(
            f"select.quotas names {label}, which no trace has as its {'/'.join(select.quota_by)}."
            + format_suggestion(label, remaining)
        )
    remaining |= select.quotas
    # The caps interact: a trace that one of them excludes must not count against the other.
    question_remaining = [select.per_question or len(labels)] * len(labels)
    for row, question, label in zip(
        queue.tolist(), question_index[queue].tolist(), labels.iloc[queue], strict=True
    ):
        if not question_remaining[question]:
            reason[row] = _QUESTION_FULL
        elif not remaining[label]:
            reason[row] = _QUOTA_FULL
        else:
            question_remaining[question] -= 1
            remaining[label] -= 1
