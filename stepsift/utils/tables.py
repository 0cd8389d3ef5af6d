"""Looking up traces by id in large tables."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from stepsift.utils.storage import list_parts, read_table


def is_in(ids: pd.Series, others: pd.Series) -> np.ndarray:
    """Return a mask of the `ids` that are in `others`. `Series.isin` would create a Python object for each."""
    return np.asarray(pc.is_in(pa.array(ids), value_set=pa.array(others)))


def find_rows(table: Path, ids: Sequence[str], columns: Sequence[str] | None = None) -> list[dict[str, Any]]:
    """Return the rows with these `ids`. Only the id column is read from a part that has none of them."""
    requested_ids = pa.array(ids, pa.string())
    rows = []
    for part in list_parts(table):
        mask = pc.is_in(read_table(part, ["id"])["id"], value_set=requested_ids)
        if pc.any(mask).as_py():
            rows += read_table(part, columns).filter(mask).to_pylist()
    return rows
