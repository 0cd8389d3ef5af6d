"""How the user's own columns are distributed in the pool and in the subset."""

import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from stepsift.artifacts import Artifacts
from stepsift.data.record_columns import list_record_columns, read_raw_values, read_record_columns
from stepsift.utils.redaction import redact

SAMPLE_SIZE = 5000
_SCREENING_SAMPLE_SIZE = 100
_MAX_COLUMNS = 12
_MAX_LISTED_VALUES = 8
_MAX_DISTINCT_VALUES = 100
_MAX_VALUE_LENGTH = 80
_MISSING = "(missing)"
_IDENTIFIER_NAME = re.compile(r"(?:^|[\W_])(?:id|idx|index)$", re.IGNORECASE)


def summarize_user_columns(artifacts: Artifacts, pool: pd.DataFrame) -> dict[str, dict[str, Any]]:
    """Summarize the records' numeric and categorical columns, on up to `SAMPLE_SIZE` traces of each side.

    Returns:
        For each column, either `quartiles` or `fractions` (by value), each with a `pool` and a `subset` entry.
        Columns of free text, of identifiers or with a single value are omitted.
    """
    samples = {"pool": _sample_ids(pool["id"]), "subset": _sample_ids(pool["id"][pool["selected"]])}
    names = _list_scalar_columns(artifacts, samples["pool"][:_SCREENING_SAMPLE_SIZE])
    frame = (
        read_record_columns(artifacts, names, [*samples["pool"], *samples["subset"]])
        .to_pandas()
        .set_index("id")
    )
    summaries = ((name, _summarize_column(frame[name], samples)) for name in names)
    return dict([(name, summary) for name, summary in summaries if summary][:_MAX_COLUMNS])


def _sample_ids(ids: pd.Series) -> list[str]:
    """Return the smallest ids. They are hashes, so this is a uniform sample that is stable between runs."""
    array = pa.array(ids, pa.string())
    return array.take(pc.bottom_k_unstable(array, SAMPLE_SIZE)).to_pylist()


def _list_scalar_columns(artifacts: Artifacts, ids: list[str]) -> list[str]:
    """List the columns in which these traces have only numbers and short texts, so that no long text is loaded."""

    def is_scalar(value: Any) -> bool:
        return isinstance(value, int | float) or (isinstance(value, str) and len(value) <= _MAX_VALUE_LENGTH)

    names = [name for name in list_record_columns(artifacts) if not _IDENTIFIER_NAME.search(name)]
    columns = read_raw_values(artifacts, names, ids)
    return [
        name for name, values in columns.items() if all(value is None or is_scalar(value) for value in values)
    ]


def _summarize_column(column: pd.Series, samples: dict[str, list[str]]) -> dict[str, Any] | None:
    sides = {side: column.loc[ids] for side, ids in samples.items()}
    distinct_count = sides["pool"].nunique()
    if distinct_count > _MAX_LISTED_VALUES and pd.api.types.is_numeric_dtype(column):
        finite = {side: values[np.isfinite(values)] for side, values in sides.items()}
        return {
            "quartiles": {
                side: values.quantile([0.25, 0.5, 0.75]).tolist() if len(values) else None
                for side, values in finite.items()
            }
        }
    if not 2 <= distinct_count <= min(_MAX_DISTINCT_VALUES, sides["pool"].count() / 4):
        return None
    labels = column.convert_dtypes().astype("string").fillna(_MISSING)
    fractions = pd.DataFrame(
        {side: labels.loc[ids].value_counts(normalize=True) for side, ids in samples.items()}
    )
    listed = fractions.fillna(0).sort_index().sort_values("pool", ascending=False, kind="stable")
    return {
        "fractions": {
            side: listed[side].head(_MAX_LISTED_VALUES).rename(redact).to_dict() for side in samples
        }
    }
