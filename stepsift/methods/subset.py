"""Selecting from stored scores, joined with the columns of the user's records."""

import logging
from collections.abc import Iterable

import pandas as pd

from stepsift.artifacts import Artifacts
from stepsift.data.record_columns import list_record_columns, read_record_columns
from stepsift.errors import StepsiftError
from stepsift.methods.eligibility import ELIGIBLE, FILTERED
from stepsift.methods.scores import load_scores
from stepsift.methods.selection import QUOTA_PREFIX, REASONS, get_trace_budget, rank_traces
from stepsift.methods.user_rankers import RankerLike
from stepsift.settings import Settings
from stepsift.settings.selection import DEFECTS, METHODS, SelectSettings, is_function_name, resolve_arm
from stepsift.utils.storage import read_table

logger = logging.getLogger(__name__)

_TRACE_COLUMNS = ("source", "row", "gold")
_SHARED_COLUMNS = ("teacher", "question_id", "gold")
"""These come from the user's column of the same name, so they are not ambiguous."""
_MOSTLY_INELIGIBLE_FRACTION = 0.8


def build_selection(
    settings: Settings,
    artifacts: Artifacts,
    ranker: RankerLike | None = None,
    table: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """Return the table of `rank_traces` for the stored scores.

    Args:
        ranker: A function or `Ranker`, as `rank_traces` takes it.
        table: Restricts the selection to its `id`s. Its other columns add to the stored ones or replace them.
    """
    columns = load_selection_table(settings, artifacts, table, all_columns=ranker is not None)
    return check_selection(
        rank_traces(columns, settings.select, settings.seed, ranker=ranker), settings.select
    )


def load_selection_table(
    settings: Settings, artifacts: Artifacts, table: pd.DataFrame | None = None, all_columns: bool = False
) -> pd.DataFrame:
    """Return the scores, with every column that `settings.select` or an arm of the study needs."""
    arms = [resolve_arm(name, settings.select, settings.study.variants) for name in settings.study.arms]
    selects = [settings.select, *(arm.select for arm in arms)]
    scores = load_scores(settings, artifacts)
    if any(select.needs_embeddings for select in selects):
        from stepsift.methods.similarity import QuestionSpace

        space = QuestionSpace(scores, artifacts)
        if any(select.max_similarity is not None for select in selects):
            scores["redundancy"] = space.measure_redundancy()
        for targets_path in {select.targets for select in selects if select.targets}:
            scores[f"target_rank:{targets_path}"] = space.rank_by_targets(settings, targets_path)
    provided = set() if table is None else set(table)
    scores = _join_record_columns(scores, artifacts, selects, provided, all_columns)
    if table is None:
        return scores
    return scores.drop(columns=list(provided & set(scores) - {"id"})).merge(table, on="id")


def check_selection(selection: pd.DataFrame, select: SelectSettings) -> pd.DataFrame:
    """Return `selection`, after logging why it is smaller than its budget. Raise if no trace can be selected."""
    in_scope = selection[selection["eligibility"] != FILTERED]
    if in_scope.empty and select.where:
        raise StepsiftError(f"No trace satisfies select.where: {select.where}")
    defect_counts = in_scope["eligibility"].value_counts()[list(DEFECTS)]
    listing = ", ".join(f"{name} {count:,}" for name, count in defect_counts.items() if count)
    summary = f"{defect_counts.sum():,} of {len(in_scope):,} traces are ineligible ({listing})."
    advice = "Check the pool's golds and endings with `stepsift explain`, or shorten select.exclude."
    if len(in_scope) and not in_scope["eligibility"].eq(ELIGIBLE).any():
        raise StepsiftError(f"Nothing can be selected: {summary} {advice}")
    if defect_counts.sum() > _MOSTLY_INELIGIBLE_FRACTION * len(in_scope):
        logger.warning(f"{summary} {advice}")
    if unscored_count := selection["why"].eq(REASONS["no_score"]).sum():
        logger.warning(
            f"{unscored_count:,} of {len(selection):,} traces have no {select.label} score to select by."
        )
    selected_count, budget = selection["selected"].sum(), get_trace_budget(select, len(in_scope))
    if budget and selected_count < budget:
        cause = summary if listing else "No more pass the filters and caps."
        logger.warning(f"Selected {selected_count:,} traces, fewer than the budget of {budget:,}. {cause}")
    elif not selected_count and select.token_budget:
        logger.warning(f"The best trace alone exceeds select.token_budget ({select.token_budget:,}).")
    return selection


def _join_record_columns(
    scores: pd.DataFrame,
    artifacts: Artifacts,
    selects: list[SelectSettings],
    provided: set[str],
    all_columns: bool,
) -> pd.DataFrame:
    """Add the referenced columns of the records. `record.NAME` and `scores.NAME` resolve a name that both have."""
    sources = {
        source for select in selects for source in (select.by, select.candidate_score, select.where) if source
    }
    quota_names = {name for select in selects for name in select.quota_by} - provided
    if not (sources or quota_names or all_columns):
        return scores

    record_names = set(list_record_columns(artifacts))
    references = set(_list_references(sources, {*record_names, *scores, *provided})) - provided
    if ambiguous := (references & record_names & set(scores)) - set(_SHARED_COLUMNS):
        name = min(ambiguous)
        raise StepsiftError(
            f"The pool and the scores both have a column {name}. Write record.{name} or scores.{name}."
        )
    if all_columns or any(map(is_function_name, sources)):
        references |= {f"record.{name}" if name in scores else name for name in record_names} | set(
            _TRACE_COLUMNS
        )
    aliases = {
        name: name if name in record_names else name.removeprefix("record.")
        for name in references - set(scores)
    }
    aliases |= {QUOTA_PREFIX + name: name for name in quota_names - set(_SHARED_COLUMNS)}
    aliases |= {name: name for name in quota_names & {"gold"}}
    score_aliases = {
        alias: name.removeprefix("scores.") for alias, name in aliases.items() if name not in record_names
    }
    from_scores = {alias: scores[name] for alias, name in score_aliases.items() if name in scores}
    aliases = {alias: name for alias, name in aliases.items() if alias not in from_scores}
    from_traces = {name for name in aliases.values() if name in _TRACE_COLUMNS and name not in record_names}
    from_records = sorted(set(aliases.values()) - from_traces)
    columns = read_table(artifacts.traces, ["id", *from_traces]).to_pandas()
    positions = pd.Index(columns["id"]).get_indexer(scores["id"])
    values = {name: columns[name] for name in from_traces}
    if from_records:
        records = read_record_columns(artifacts, from_records)
        values |= {
            name: column.to_pandas() for name, column in zip(from_records, records.columns[1:], strict=True)
        }
    return scores.assign(
        **from_scores, **{alias: values[name].array.take(positions) for alias, name in aliases.items()}
    )


def _list_references(sources: Iterable[str], column_names: set[str]) -> Iterable[str]:
    for source in sources:
        if source in column_names:
            yield source
        elif source not in METHODS and not is_function_name(source):
            from stepsift.methods.expressions import list_column_references

            yield from list_column_references(source)


def select_preference_pairs(selection: pd.DataFrame, scores: pd.DataFrame) -> list[tuple[str, str]]:
    """Pair each selected question's best trace with its lowest-ranked candidate that was not selected.

    A question whose candidates were all selected, or tie with its best, gives no pair.
    """
    candidates = selection[selection["eligibility"] != FILTERED].merge(scores[["id", "question_id"]], on="id")
    chosen = candidates[candidates["selected"]].drop_duplicates("question_id")
    rest = candidates[~candidates["selected"]].sort_values("candidate_rank")
    pairs = chosen.merge(
        rest.drop_duplicates("question_id", keep="last"), on="question_id", suffixes=("", "_rejected")
    )
    is_ineligible = pairs["eligibility_rejected"] != ELIGIBLE
    has_lower_value = pairs["value_rejected"].notna() & (pairs["value"] != pairs["value_rejected"])
    is_worse = (pairs["candidate_rank_rejected"] > pairs["candidate_rank"]) & (
        is_ineligible | has_lower_value
    )
    return list(zip(pairs["id"][is_worse], pairs["id_rejected"][is_worse], strict=True))
