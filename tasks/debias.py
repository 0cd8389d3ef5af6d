"""The debias stage: stored signals to scores.

Reads `traces.parquet`, `spans.parquet`, `rejected.parquet`, `signals.parquet` and `warmup_sample`.
Writes `steps.parquet`, `scores.parquet` and `fit.json`.
"""

from functools import partial
from pathlib import Path

import pyarrow as pa

from stepsift.artifacts import Artifacts
from stepsift.grading.grader import Grader
from stepsift.methods.scores import (
    FEATURES_FILE,
    STEPS_FILE,
    compute_part_tables,
    compute_pool_scores,
    create_feature_cache,
    get_scoring_settings,
    iterate_part_keys,
)
from stepsift.settings import Settings
from stepsift.utils.storage import atomic_write, link_file, read_table, remove_path, write_json, write_table


def run_debias(settings: Settings, artifacts: Artifacts) -> None:
    """Score every step and every trace. Only the parts that changed are read again."""

    def write_part(name: str, directory: Path) -> None:
        features, steps = compute_part_tables(name, settings, artifacts, grader)
        write_table(features, directory / FEATURES_FILE)
        write_table(steps, directory / STEPS_FILE)

    cache, part_features = create_feature_cache(artifacts), []
    with Grader() as grader, atomic_write(artifacts.steps) as steps_directory:
        steps_directory.mkdir()
        for name, key in iterate_part_keys(settings, artifacts):
            entry = cache.get_or_compute(key, partial(write_part, name))
            link_file(entry / STEPS_FILE, steps_directory / name)
            part_features.append(read_table(entry / FEATURES_FILE))
    scores, fits = compute_pool_scores(part_features, settings, artifacts)
    # fit.json is written last, so that it never describes other scores than the stored ones.
    remove_path(artifacts.fit)
    write_table(pa.Table.from_pandas(scores, preserve_index=False), artifacts.scores)
    write_json({"settings": get_scoring_settings(settings), "fits": fits}, artifacts.fit)
    cache.prune()
