"""How the traces that the pool's last change added differ from the earlier ones."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from stepsift.artifacts import Artifacts
from stepsift.utils.storage import CorruptFileError, read_table, write_table
from stepsift.utils.tables import is_in

logger = logging.getLogger(__name__)

_COLUMNS = ("sift", "grace", "casl", "logp", "entropy", "n_tokens", "n_steps")
# The Kolmogorov-Smirnov critical value at 0.05 / 7, because seven columns are tested at once.
_KS_CRITICAL_VALUE = 1.68
# In a large pool, even a negligible distance is significant.
_MIN_KS_DISTANCE = 0.1


def save_previous_ids(artifacts: Artifacts) -> None:
    """Save the pool's ids before a refresh.

    The ids of the pool before that are kept too, so that a run without new traces reports the same drift.
    """
    ids = _read_ids(artifacts.scores)
    if ids is None:
        return
    latest_path, earlier_path = _get_history_paths(artifacts)
    latest_ids = _read_ids(latest_path)
    if latest_ids is not None:
        if _are_same_ids(latest_ids, ids):
            return
        latest_path.replace(earlier_path)
    write_table(pa.table({"id": ids}), latest_path)


def measure_drift(artifacts: Artifacts, scores: pd.DataFrame) -> dict[str, Any] | None:
    """Compare new traces with old ones. `scores` needs `selected`. Return None before the pool's first change."""
    change = _find_last_change(artifacts, scores["id"])
    if change is None:
        return None
    is_new, removed_count = change
    # The scorer was trained on the warm-up traces, all of them old, which would appear as drift.
    is_unseen = ~scores["in_warmup"].to_numpy(bool)
    columns = {}
    for name in _COLUMNS:
        values = scores[name].to_numpy(float, na_value=np.nan)
        usable = is_unseen & np.isfinite(values)
        if (usable & is_new).any() and (usable & ~is_new).any():
            columns[name] = _compare_samples(
                np.sort(values[usable & ~is_new]), np.sort(values[usable & is_new])
            )
    return {
        "new_traces": int(is_new.sum()),
        "old_traces": int((~is_new).sum()),
        "removed_traces": removed_count,
        "new_selected": int(scores["selected"][is_new].sum()),
        "old_selected": int(scores["selected"][~is_new].sum()),
        "drifted": [name for name, column in columns.items() if column["drifted"]],
        "columns": columns,
    }


def _find_last_change(artifacts: Artifacts, ids: pd.Series) -> tuple[np.ndarray, int] | None:
    """Return a mask of the `ids` that the last change added, and the number of traces that it removed."""
    for path in _get_history_paths(artifacts):
        previous_ids = _read_ids(path)
        if previous_ids is not None and not _are_same_ids(previous_ids, ids):
            is_old = is_in(ids, previous_ids)
            return ~is_old, len(previous_ids) - int(is_old.sum())
    return None


def _compare_samples(old: np.ndarray, new: np.ndarray) -> dict[str, Any]:
    """Compare two sorted samples. Importing scipy.stats for the distance would take longer than all the rest."""
    values = np.concatenate([old, new])
    gaps = old.searchsorted(values, "right") / len(old) - new.searchsorted(values, "right") / len(new)
    distance = float(np.abs(gaps).max())
    critical_distance = _KS_CRITICAL_VALUE * np.sqrt(1 / len(old) + 1 / len(new))
    return {
        "old_mean": float(old.mean()),
        "new_mean": float(new.mean()),
        "shift": float((new.mean() - old.mean()) / old.std()) if old.std() else None,
        "distance": distance,
        "drifted": bool(distance > max(critical_distance, _MIN_KS_DISTANCE)),
    }


def _get_history_paths(artifacts: Artifacts) -> tuple[Path, Path]:
    return artifacts.cache / "drift" / "latest.parquet", artifacts.cache / "drift" / "earlier.parquet"


def _read_ids(path: Path) -> pd.Series | None:
    try:
        return read_table(path, ["id"]).to_pandas()["id"] if path.exists() else None
    except CorruptFileError as error:
        logger.debug(f"Drift is measured without {path}: {error}")
        return None


def _are_same_ids(ids: pd.Series, other_ids: pd.Series) -> bool:
    return len(ids) == len(other_ids) and bool(is_in(other_ids, ids).all())
