"""The sft stage: fine-tune the base model on one arm of the study.

Reads `arms/ARM-SEED.parquet`, `traces.parquet` and `images/`. Writes `models/ARM-SEED/`.
"""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from stepsift.artifacts import Artifacts
from stepsift.modeling.loading import resolve_model
from stepsift.settings import Settings
from stepsift.training.data import read_rows_by_id
from stepsift.training.fine_tuning import TRACE_COLUMNS, fine_tune_model
from stepsift.utils.storage import list_parts, read_table


def run_sft(settings: Settings, artifacts: Artifacts, arm: str, seed: int) -> None:
    """Fine-tune `sft.model`, or else `model.name`, on the traces of `arm` for `seed`."""
    traces = _ArmTraces(list_parts(artifacts.traces), read_table(artifacts.get_arm_path(arm, seed))["id"])
    base_directory = resolve_model(*settings.trained_model)
    output_directory = artifacts.get_model_directory(arm, seed)
    fine_tune_model(
        settings, "sft", seed, base_directory, traces, artifacts.images, artifacts.cache, output_directory
    )


class _ArmTraces:
    """An arm's traces, read from disk one part at a time on each iteration."""

    def __init__(self, parts: list[Path], ids: pa.ChunkedArray) -> None:
        self._parts, self._ids = parts, ids

    def __iter__(self) -> Iterator[pa.Table]:
        return (read_rows_by_id(part, self._ids, TRACE_COLUMNS) for part in self._parts)
