"""The select stage: scores to the subset and the arms of the study.

Reads `scores.parquet`, `fit.json`, `traces.parquet` and `sources.json`.
Writes `selection.parquet`, `subset.jsonl` and `arms/`.
"""

import pyarrow as pa

from stepsift.artifacts import Artifacts
from stepsift.data.export.subset import write_subset
from stepsift.methods.arms import select_arms
from stepsift.methods.selection import rank_traces
from stepsift.methods.subset import check_selection, load_selection_table
from stepsift.settings import Settings
from stepsift.utils.storage import atomic_write, write_table


def run_select(settings: Settings, artifacts: Artifacts) -> None:
    """Write the subset that `settings.select` describes, and the ids that each arm trains on."""
    table = load_selection_table(settings, artifacts)
    selection = check_selection(rank_traces(table, settings.select, settings.seed), settings.select)
    write_table(pa.Table.from_pandas(selection, preserve_index=False), artifacts.selection)
    write_subset(artifacts, selection["id"][selection["selected"]].tolist(), artifacts.subset)
    with atomic_write(artifacts.arms) as arms_directory:
        for (name, seed), ids in select_arms(settings, table).items():
            write_table(
                pa.table({"id": pa.array(ids, pa.string())}),
                arms_directory / artifacts.get_arm_path(name, seed).name,
            )
