"""Selecting and exporting a subset from a workspace or a score directory, without loading a model."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from stepsift.artifacts import Artifacts
from stepsift.data.export.preferences import write_preference_pairs
from stepsift.data.export.subset import FORMATS, write_subset
from stepsift.data.record_columns import list_record_columns
from stepsift.errors import StepsiftError, format_suggestion
from stepsift.methods.scores import load_scores
from stepsift.methods.subset import build_selection, select_preference_pairs
from stepsift.methods.user_rankers import RankerLike
from stepsift.settings import Settings
from stepsift.settings.file import override_settings, save_settings
from stepsift.settings.file_references import map_file_references
from stepsift.settings.selection import BUDGET_KEYS, METHODS
from stepsift.utils.exports import record_export
from stepsift.utils.storage import read_table
from stepsift.utils.tables import is_in
from stepsift.workspace.opening import is_workspace, open_results
from stepsift.workspace.ownership import check_export_path, check_outputs, remove_outputs

ORIGIN_COLUMNS = ["source", "row", "candidate"]

_SELECTION_SECTIONS = ("select", "grace", "aslec", "seed", "study")
_BUDGET_DEFAULTS = {f"select.{name}": None for name in (*BUDGET_KEYS, "per_question")}
_EXPORTED_SCORES = ("question_id", "eligibility", "n_tokens", "n_steps", *METHODS)


@dataclass(frozen=True)
class Export:
    path: Path
    format: str = "records"
    with_scores: bool = False


@dataclass(frozen=True)
class Subset:
    settings: Settings
    artifacts: Artifacts
    selection: pd.DataFrame
    """Every trace that was considered, in the order of selection."""
    pair_count: int | None = None
    """The number of preference pairs, if those were exported."""


def get_selected_ids(selection: pd.DataFrame) -> list[str]:
    return list(selection["id"][selection["selected"]])


def build_selection_settings(settings: Settings, overrides: Mapping[str, Any], **options: Any) -> Settings:
    """Apply `overrides` by dotted key and `options`, which are keys of `select` and are skipped where None.

    A budget among `options` replaces the whole stored budget.
    """
    values = dict(overrides)
    for key in values:
        if key.partition(".")[0] not in _SELECTION_SECTIONS:
            raise StepsiftError(
                f"{key} does not affect selection. Give it to `stepsift score` or `stepsift run`."
            )
    option_values = {f"select.{name}": value for name, value in options.items() if value is not None}
    for key in option_values.keys() & values.keys():
        raise StepsiftError(f"{key} is given twice, as an option and as a setting. Give it once.")
    defaults = _BUDGET_DEFAULTS if option_values.keys() & _BUDGET_DEFAULTS.keys() else {}
    values = map_file_references(values | option_values, lambda name: str(Path(name).expanduser().absolute()))
    return override_settings(settings, defaults | values)


def open_scores(directory: Path, last_selection: bool = True) -> tuple[Settings, Artifacts]:
    """Return `open_results`, with absolute paths, of a directory whose scoring has completed."""
    settings, artifacts = open_results(directory.expanduser().absolute(), last_selection)
    if not artifacts.scores.exists():
        command = f"stepsift run {directory} --until select" if is_workspace(directory) else "stepsift score"
        raise StepsiftError(
            f"{artifacts.scores} does not exist: scoring has not completed. Run `{command}` first."
        )
    return settings, artifacts


@contextmanager
def enter_workspace(directory: Path) -> Iterator[None]:
    """Work in `directory` if it is a workspace, whose settings name files and modules relative to it.

    Modules in the caller's working directory stay importable.
    """
    if not is_workspace(directory):
        yield
        return
    sys.path.append(working_directory := str(Path.cwd()))
    try:
        with chdir(directory):
            yield
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(working_directory)]


def select_subset(
    directory: Path,
    overrides: Mapping[str, Any],
    options: Mapping[str, Any],
    export: Export | None = None,
    ranker: RankerLike | None = None,
    table: pd.DataFrame | None = None,
) -> Subset:
    """Select from the results in `directory`, and write `export` if it is given. A workspace is not changed.

    `overrides` and `options` are as in `build_selection_settings`, `ranker` and `table` as in `build_selection`.
    """
    directory = directory.expanduser()
    stored_settings, artifacts = open_scores(directory, last_selection=False)
    settings = build_selection_settings(stored_settings, overrides, **options)
    if export and export.format not in (formats := (*FORMATS, "dpo")):
        raise StepsiftError(f"There is no format {export.format}.{format_suggestion(export.format, formats)}")
    export_path = check_export_path(export.path, directory, settings) if export else None
    # Settings cannot describe a selection by a function or from a table.
    is_saved = not is_workspace(directory) and ranker is None and table is None
    if is_saved:
        check_outputs(directory, [artifacts.last_selection])
    with enter_workspace(directory):
        selection = build_selection(settings, artifacts, ranker, table)
    pair_count = None
    if export and export_path:
        pair_count = _write_export(replace(export, path=export_path), settings, artifacts, selection, table)
    if is_saved:
        _save_last_selection(settings, artifacts, export_path)
    return Subset(settings, artifacts, selection, pair_count)


def _write_export(
    export: Export,
    settings: Settings,
    artifacts: Artifacts,
    selection: pd.DataFrame,
    table: pd.DataFrame | None,
) -> int | None:
    """Write and record the export. Return the number of preference pairs, if that is its format."""
    ids, pairs = get_selected_ids(selection), None
    if export.format == "dpo":
        pairs = select_preference_pairs(
            selection, read_table(artifacts.traces, ["id", "question_id"]).to_pandas()
        )
        if not pairs:
            raise StepsiftError(
                "No selected question has a worse candidate that was not selected, so there are no preference "
                "pairs. The pool needs several candidates for a question; select with --per-question 1."
            )
        ids = [trace_id for pair in pairs for trace_id in pair]
    scores = _collect_scores(ids, settings, artifacts, selection, table) if export.with_scores else None
    if pairs:
        write_preference_pairs(artifacts, pairs, export.path, scores=scores)
    else:
        write_subset(artifacts, ids, export.path, export.format, scores=scores)
    record_export(export.path)
    return len(pairs) if pairs else None


def _collect_scores(
    ids: list[str],
    settings: Settings,
    artifacts: Artifacts,
    selection: pd.DataFrame,
    table: pd.DataFrame | None,
) -> pd.DataFrame:
    """Return the rank and scores of `ids`, with the columns that the user added to `table` or changed in it."""
    stored = load_scores(settings, artifacts)
    names = [name for name in _EXPORTED_SCORES if name in stored and stored[name].notna().any()]
    scores = selection.loc[is_in(selection["id"], pd.Series(ids, dtype="str")), ["id", "rank", "value"]]
    scores = scores.merge(stored[["id", *names]], on="id")
    if table is None:
        return scores
    known = {*stored, *ORIGIN_COLUMNS, *list_record_columns(artifacts)}
    added = [name for name in table if name in names or str(name).removeprefix("record.") not in known]
    return scores.drop(columns=added, errors="ignore").merge(table[["id", *added]], on="id")


def _save_last_selection(settings: Settings, artifacts: Artifacts, export_path: Path | None) -> None:
    """Make `explain` and `report` describe this selection, and leave no other's report beside its export."""
    is_beside_report = export_path is not None and export_path.parent == artifacts.root.resolve()
    if is_beside_report and settings != open_results(artifacts.root)[0]:
        remove_outputs(artifacts.root, artifacts.list_outputs("report"))
    save_settings(settings, artifacts.last_selection)
