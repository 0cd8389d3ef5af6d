"""The pool's scores, joined with the selection that the settings give."""

import pandas as pd

from stepsift.artifacts import Artifacts
from stepsift.methods.selection import rank_traces
from stepsift.methods.subset import load_selection_table
from stepsift.settings import Settings
from stepsift.settings.file import load_settings
from stepsift.utils.storage import read_table


def load_ranked_pool(settings: Settings, artifacts: Artifacts) -> pd.DataFrame:
    """Load the stored scores, and return `rank_pool` of them."""
    return rank_pool(settings, load_selection_table(settings, artifacts))


def rank_pool(settings: Settings, table: pd.DataFrame) -> pd.DataFrame:
    """Return the columns of selection.parquet and of scores.parquet for these settings, in the order of selection.

    `eligibility` is the selection's decision. `defect` is the scores' `eligibility`, which holds whether or not
    the method acts on it.
    """
    selection = rank_traces(table, settings.select, settings.seed)
    scores = table.assign(defect=table["eligibility"]).drop(
        columns=selection.columns.drop("id"), errors="ignore"
    )
    return selection.merge(scores, "left", "id")


def is_selection_saved(settings: Settings, artifacts: Artifacts, pool: pd.DataFrame) -> bool:
    """Return whether the subset of `pool` is the one that was last written. If not, it is a preview."""
    if not artifacts.selection.exists():
        # `stepsift select` on a score directory saves its settings and no table.
        return artifacts.last_selection.exists() and load_settings(artifacts.last_selection) == settings
    saved = read_table(artifacts.selection, ["id", "selected"])
    return saved["id"].filter(saved["selected"]).to_pylist() == pool["id"][pool["selected"]].tolist()
