"""The table that `stepsift.score` returns, and finding the results that such a table came from."""

import logging
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import pandas as pd

from stepsift.api.subsets import ORIGIN_COLUMNS
from stepsift.artifacts import Artifacts
from stepsift.errors import StepsiftError
from stepsift.utils.console import format_count
from stepsift.utils.storage import read_table
from stepsift.workspace.opening import get_artifacts

logger = logging.getLogger(__name__)

_DIRECTORY_ATTRIBUTE = "stepsift_results"
# pandas drops a table's `attrs` in a merge, so this process's directories are remembered too.
_scored_directories: list[Path] = []


@cache
def _get_session_directory() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="stepsift-")


def create_temporary_directory() -> Path:
    """Create a directory that is deleted when the process exits."""
    return Path(mkdtemp(dir=_get_session_directory().name))


def build_score_table(artifacts: Artifacts, pool: Any = None) -> pd.DataFrame:
    """Return the scores in the pool's order, after the columns and with the index of an in-memory `pool`.

    A column of the pool that has a score's name becomes `record.NAME`.
    """
    origins = read_table(artifacts.traces, ["id", *ORIGIN_COLUMNS]).to_pandas()
    table = origins.merge(read_table(artifacts.scores).to_pandas(), on="id")
    table = table.sort_values(ORIGIN_COLUMNS, ignore_index=True)
    if rejected_count := len(read_table(artifacts.rejected, ["reason"])):
        logger.info(
            f"{format_count(rejected_count, 'trace')} rejected, with the reasons in {artifacts.rejected}"
        )
    if pool is not None:
        table = _join_pool_columns(table, pool)
    directory = artifacts.root.resolve()
    table.attrs[_DIRECTORY_ATTRIBUTE] = str(directory)
    _scored_directories.append(directory)
    return table


def _join_pool_columns(scores: pd.DataFrame, pool: Any) -> pd.DataFrame:
    if not isinstance(pool, pd.DataFrame):
        pool = pool.to_pandas() if hasattr(pool, "to_pandas") else pd.DataFrame(list(pool))
    records = pool.iloc[scores["row"] - 1]
    scores = scores.set_axis(records.index)
    if "source" in records:  # The scores' own is the name of a temporary file.
        scores = scores.drop(columns="source")
    shared_names = [name for name in records if name in scores]
    equal_names = [
        name for name in shared_names if records[name].astype(object).equals(scores[name].astype(object))
    ]
    records = records.drop(columns=equal_names).rename(
        columns={name: f"record.{name}" for name in shared_names}
    )
    return pd.concat([records, scores], axis="columns")


def check_score_table(table: pd.DataFrame) -> None:
    """Raise StepsiftError unless `table` has at least one row, and one row for each trace."""
    if "id" not in table:
        raise StepsiftError("The table has no column id. Pass the one that stepsift.score returned.")
    if table.empty:
        raise StepsiftError("The table has no rows.")
    if (duplicates := table["id"][table["id"].duplicated()]).size:
        raise StepsiftError(
            f"The table has several rows for the trace {duplicates.iloc[0]}. Keep one of each."
        )


def find_results_directory(table: pd.DataFrame, directory: Path | None = None) -> Path | None:
    """Return the directory that has all of the table's traces, or None if there is none.

    Without `directory`, the table's `attrs` and this process's calls of `score` name the candidates. One whose
    `logp` equals the table's is preferred, since the same pool may have been scored with several models.
    """
    check_score_table(table)
    hinted = [Path(name)] if (name := table.attrs.get(_DIRECTORY_ATTRIBUTE)) else []
    matches = []
    for candidate in [directory] if directory else dict.fromkeys([*hinted, *reversed(_scored_directories)]):
        if not (path := get_artifacts(candidate).scores).exists():
            continue
        stored = read_table(path, ["id", "logp"]).to_pandas()
        positions = pd.Index(stored["id"]).get_indexer(table["id"])
        if (positions >= 0).all():
            if "logp" not in table or stored["logp"].take(positions).set_axis(table.index).equals(
                table["logp"]
            ):
                return candidate
            matches.append(candidate)
    if directory and not matches:
        raise StepsiftError(f"{directory} does not have the scores of all of the table's ids.")
    return next(iter(matches), None)
