"""The Python interface. It runs the same code as the commands of the same names."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from stepsift.api.pages import Page, capture_output, explain_trace, preview_report
from stepsift.api.score_directory import lock_score_directory, score_pool, warn_of_unused_settings
from stepsift.api.subsets import Export, build_selection_settings, get_selected_ids, select_subset
from stepsift.api.tables import build_score_table, create_temporary_directory, find_results_directory
from stepsift.data.export.subset import read_subset_frame
from stepsift.data.readers.frames import is_in_memory_pool, save_frame
from stepsift.errors import StepsiftError
from stepsift.methods.ranker import Ranker
from stepsift.methods.selection import rank_traces
from stepsift.methods.subset import check_selection
from stepsift.methods.user_rankers import RankerLike
from stepsift.settings import Settings
from stepsift.settings.file import override_settings
from stepsift.utils.logs import configure_logging
from stepsift.utils.storage import read_table
from stepsift.workspace.opening import get_artifacts

if TYPE_CHECKING:
    from datasets import Dataset

logger = logging.getLogger(__name__)

Location = str | PathLike[str]

# The value of `select.by` for a function. It is also a valid expression without column references.
_RANKER_LABEL = "'function'"
_RESULTS_ADVICE = "Pass the directory that stepsift.score wrote (its `out`)"


def score(
    pool: Location | Sequence[Location] | pd.DataFrame | Dataset | Sequence[Mapping[str, Any]],
    model: Location,
    out: Location | None = None,
    settings: Mapping[str, Any] | None = None,
) -> pd.DataFrame:
    """Score every trace of a pool with `model` as it is, without a warm-up.

    Args:
        pool: Files, directories, globs or hf:// datasets; or a DataFrame, a `datasets.Dataset` or a list of dicts.
        model: A Hub name or a directory.
        out: A directory for the results, so that the next call scores only what is new. Without it they are kept
            in a temporary directory until the process exits.
        settings: Values by the dotted keys of params.yaml, such as `{"steps.split": "line"}`.

    Returns:
        One row for each valid trace, in the pool's order, with its `id`, `source`, `row` (from 1), `candidate`
        and scores. The rows of an in-memory pool keep their columns and their index.
    """
    configure_logging()
    overrides = dict(settings or {})
    for key, argument in {"pool.paths": "pool", "model.name": "model"}.items():
        if key in overrides:
            raise StepsiftError(f"Give {key} as the argument `{argument}`, not in `settings`.")
    score_settings = override_settings(Settings(), overrides | {"model.name": fspath(model)})
    warn_of_unused_settings(overrides)
    directory = create_temporary_directory() if out is None else Path(out).expanduser()
    is_in_memory = is_in_memory_pool(pool)
    with ExitStack() as stack:
        if is_in_memory:
            artifacts = stack.enter_context(lock_score_directory(directory))
            overrides = {
                "pool.paths": [str(save_frame(pool, artifacts.cache))],
                "pool.image_root": score_settings.pool.image_root or str(Path.cwd()),
            }
        else:
            paths: Any = [pool] if isinstance(pool, str | PathLike) else pool
            overrides = {"pool.paths": [fspath(path) for path in paths]}
        artifacts = score_pool(override_settings(score_settings, overrides), directory)
        return build_score_table(artifacts, pool if is_in_memory else None)


def select(
    scores: Location | pd.DataFrame,
    method: str | RankerLike | None = None,
    *,
    by: str | RankerLike | None = None,
    candidate_score: str | RankerLike | None = None,
    where: str | None = None,
    ratio: float | None = None,
    count: int | None = None,
    token_budget: int | None = None,
    per_question: int | None = None,
    out: Location | None = None,
    format: str = "records",
    with_scores: bool = False,
    results: Location | None = None,
    settings: Mapping[str, Any] | None = None,
) -> pd.DataFrame:
    """Select a subset without loading a model. A workspace is not changed.

    Args:
        scores: A score directory or a workspace; or the table that `score` returned, filtered or extended.
        method: A method's name. A function or a `Ranker` here is taken as `by`.
        by: Keep the traces with the highest value of a column, an SQL expression, `module:function`, a function
            of the table, or a `Ranker`.
        candidate_score: As `by`, but used only to choose each question's candidate within the default method.
        where: An SQL condition. Only traces that satisfy it are considered.
        ratio: The fraction of the traces to keep. `count` and `token_budget` are alternatives.
        per_question: The most candidates to keep of one question.
        out: A .jsonl, .json or .parquet file to export the pool's records to.
        format: The layout of `out`: records, trl, sharegpt or dpo.
        with_scores: Whether each record in `out` gets its scores, and the columns added to the table.
        results: The directory that a table came from, if this process did not score it.
        settings: Values of `select`, `grace`, `aslec` and `seed`, by dotted key.

    Returns:
        The selected rows of the table, or for a directory the pool's own records, in the order of selection.
    """
    configure_logging()
    overrides = settings or {}
    options, ranker = _extract_ranker({"method": method, "by": by, "candidate_score": candidate_score})
    options |= {"where": where, "ratio": ratio, "count": count}
    options |= {"token_budget": token_budget, "per_question": per_question}
    if out is None and (format != "records" or with_scores):
        raise StepsiftError("`format` and `with_scores` describe the file `out`. Give `out` too.")
    export = None if out is None else Export(Path(out), format, with_scores)
    if not isinstance(scores, pd.DataFrame):
        if results is not None:
            raise StepsiftError(
                "`results` says where a table came from. Omit it when `scores` is a directory."
            )
        subset = select_subset(Path(scores), overrides, options, export, ranker)
        return read_subset_frame(subset.artifacts, get_selected_ids(subset.selection))

    if any(key.startswith(("grace.", "aslec.")) for key in overrides):
        raise StepsiftError(
            f"grace and aslec settings cannot change a table's scores. {_RESULTS_ADVICE} instead."
        )
    table = scores.reset_index(drop=True)
    if directory := find_results_directory(table, None if results is None else Path(results).expanduser()):
        selection = select_subset(directory, overrides, options, export, ranker, table).selection
    elif export:
        raise StepsiftError(
            f"The records of the table's traces were not found. {_RESULTS_ADVICE} as `results`."
        )
    else:
        selection = _select_from_table(
            table, build_selection_settings(Settings(), overrides, **options), ranker
        )
    return scores.iloc[pd.Index(table["id"]).get_indexer(get_selected_ids(selection))]


def _extract_ranker(options: dict[str, Any]) -> tuple[dict[str, Any], RankerLike | None]:
    """Separate a function or `Ranker` from the ranking `options`, since settings can hold only its label."""
    given = {name: value for name, value in options.items() if value is not None}
    if all(isinstance(value, str) for value in given.values()):
        return given, None
    if given.get("method") == "sift" and "candidate_score" in given:
        del given["method"]
    if len(given) > 1:
        raise StepsiftError(f"Give only one of {' and '.join(f'`{name}`' for name in given)}.")
    ((name, ranker),) = given.items()
    if not (callable(ranker) or isinstance(ranker, Ranker)):
        raise StepsiftError(f"`{name}` must be text, a function or a Ranker, not {type(ranker).__name__}.")
    return {"by" if name == "method" else name: _RANKER_LABEL}, ranker


def _select_from_table(table: pd.DataFrame, settings: Settings, ranker: RankerLike | None) -> pd.DataFrame:
    if settings.select.needs_embeddings:
        raise StepsiftError(
            f"select.targets and select.max_similarity need embeddings. {_RESULTS_ADVICE} as `results`."
        )
    try:
        return check_selection(
            rank_traces(table, settings.select, settings.seed, ranker=ranker), settings.select
        )
    except KeyError as error:
        raise StepsiftError(f"The table has no column {error}. {_RESULTS_ADVICE} as `results`.") from error


def explain(
    scores: Location | pd.DataFrame,
    trace: str | pd.Series,
    *,
    out: Location | None = None,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> Page:
    """Explain why one trace was kept, dropped or rejected, step by step. The result displays inline.

    Args:
        scores: A score directory, a workspace, or a table from `score`, which stands for its directory.
        trace: An id, a prefix of one, `FILE:ROW`, or a row of the table.
        out: A file to export the page to.
        settings: As in `select`.
        options: Keys of `select`, such as `method`, `by` or `ratio`. Without any, the explanation is of the
            workspace's selection, or of the last `select` on the score directory.
    """
    from stepsift.reports.explain import print_explanation, render_explanation_html

    configure_logging()
    query = str(trace["id"] if isinstance(trace, pd.Series) else trace)
    explanation = explain_trace(
        _get_directory(scores), query, settings or {}, options, Path(out) if out else None
    )
    return Page(render_explanation_html(explanation), capture_output(print_explanation, explanation))


def report(
    scores: Location | pd.DataFrame,
    *,
    out: Location | None = None,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> Page:
    """Build the report of a selection. The result displays inline, and only `out` is written.

    The arguments are as in `explain`.
    """
    from stepsift.reports.summary import print_metrics

    configure_logging()
    preview = preview_report(_get_directory(scores), settings or {}, options, Path(out) if out else None)
    return Page(preview.html, capture_output(print_metrics, preview.metrics), preview.metrics)


def _get_directory(scores: Location | pd.DataFrame) -> Path:
    if not isinstance(scores, pd.DataFrame):
        return Path(scores).expanduser()
    if (directory := find_results_directory(scores)) is None:
        raise StepsiftError(
            f"The results that the table came from were not found. {_RESULTS_ADVICE} instead."
        )
    if len(scores) < (trace_count := len(read_table(get_artifacts(directory).scores, ["id"]))):
        logger.warning(
            f"This describes a selection from all {trace_count:,} traces, not from the table's {len(scores):,}. "
            "Restrict it with `where`."
        )
    return directory
