"""The sample stage: draw the warm-up sample, and keep it while the pool changes.

Reads `traces.parquet` and `images/`. Writes `warmup_sample/`, which is pinned because a new sample gives a new
scorer, and a new scorer rescores the whole pool.
"""

import math
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from stepsift.artifacts import Artifacts
from stepsift.prompt import Prompt
from stepsift.settings import Settings
from stepsift.training.data import read_rows_by_id
from stepsift.utils.storage import (
    atomic_write,
    compute_digest,
    link_file,
    list_parts,
    read_json,
    read_table,
    write_json,
    write_table,
)

TRACES_FILE = "traces.parquet"
IMAGES_DIRECTORY = "images"
POPULATION_FILE = "population.parquet"
"""The ids of all traces that the sample was drawn from."""
_SETTINGS_FILE = "drawn_for.json"


def run_sample(settings: Settings, artifacts: Artifacts) -> None:
    """Copy a seeded fraction of the traces and their images, unless a sample for these settings exists."""
    ratio = settings.warmup.ratio if settings.score.runs_model else 0.0
    sample_settings = {"seed": settings.seed, "warmup": {"ratio": ratio, "draw": settings.warmup.draw}}
    settings_path = artifacts.warmup_sample / _SETTINGS_FILE
    if settings_path.exists() and _get_sample_key(read_json(settings_path)) == _get_sample_key(
        sample_settings
    ):
        return

    ids = read_table(artifacts.traces, ["id"])["id"]
    sample_size = math.ceil(Fraction(str(ratio)) * len(ids))
    salt = ("warmup", settings.seed, settings.warmup.draw)
    hashes = np.fromiter((compute_digest(salt, trace_id.as_py()) for trace_id in ids), "S32", len(ids))
    sampled_ids = ids.take(np.argsort(hashes)[:sample_size])
    parts = (read_rows_by_id(part, sampled_ids) for part in list_parts(artifacts.traces))
    sample = pa.concat_tables(parts).sort_by("id")
    image_names = {name for prompt in sample["prompt"] for name in Prompt.from_json(prompt.as_py()).images}
    with atomic_write(artifacts.warmup_sample) as temporary_path:
        (temporary_path / IMAGES_DIRECTORY).mkdir(parents=True)
        for name in image_names:
            link_file(artifacts.images / name, temporary_path / IMAGES_DIRECTORY / name)
        write_table(sample, temporary_path / TRACES_FILE)
        if sample_size:
            write_table(pa.table({"id": ids.sort()}), temporary_path / POPULATION_FILE)
        write_json(sample_settings, temporary_path / _SETTINGS_FILE)


def _get_sample_key(values: dict[str, Any]) -> tuple[int, float, int]:
    """Return the settings that decide the sample. A stored file may hold others too."""
    return values["seed"], values["warmup"]["ratio"], values["warmup"]["draw"]
