"""Correcting the scores of the traces that the scorer was trained on."""

import numpy as np
import pandas as pd

from stepsift.artifacts import Artifacts
from stepsift.utils.storage import read_table
from stepsift.utils.tables import is_in


def mark_warmup_traces(ids: pd.Series, artifacts: Artifacts) -> dict[str, np.ndarray]:
    """Return the columns `in_warmup`, and `predates_warmup` for the pool that the sample was drawn from."""
    sample_path, population_path = (
        artifacts.warmup_sample / f"{name}.parquet" for name in ("traces", "population")
    )
    if not sample_path.exists():
        return {"in_warmup": np.zeros(len(ids), bool), "predates_warmup": np.zeros(len(ids), bool)}
    sample = read_table(sample_path, ["id", "source"]).to_pandas()
    if population_path.exists():
        population = read_table(population_path).to_pandas()["id"]
    else:  # A sample of release 0.1.0 identifies its population only by the files that it came from.
        traces = read_table(artifacts.traces, ["id", "source"]).to_pandas()
        population = traces["id"][traces["source"].isin(sample["source"].unique())]
    return {"in_warmup": is_in(ids, sample["id"]), "predates_warmup": is_in(ids, population)}


def remove_warmup_bias(values: pd.Series, scores: pd.DataFrame) -> pd.Series:
    """Lower each warm-up trace to the value at its quantile among the traces that could have been drawn instead.

    The sample is random, so without training both groups would have one distribution. Training only raises a
    value, so none is raised here. Higher `values` are better. `scores` has the columns of `mark_warmup_traces`.
    """
    in_warmup = scores["in_warmup"]
    trained = values[in_warmup].dropna()
    if trained.empty or not len(
        reference := np.sort(values[~in_warmup & scores["predates_warmup"]].dropna())
    ):
        return values
    quantiles = (trained.rank() - 0.5) / len(trained)
    expected = np.interp(quantiles, (np.arange(len(reference)) + 0.5) / len(reference), reference)
    corrected = values.copy()
    corrected[trained.index] = np.minimum(trained, expected)
    return corrected
