"""The score stage: one forward pass over each trace that has no usable signals.

Reads `spans.parquet`, `images/` and the scorer (`scorer/`, or `model.name` if there was no warm-up).
Writes `signals.parquet`, aligned with `spans.parquet`, and `scoring.json`, the counts and the backend.
"""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stepsift.artifacts import Artifacts
from stepsift.modeling.loading import compute_weights_digest
from stepsift.scoring.job import Executor, ScoringJob, find_image_probe
from stepsift.scoring.recheck import compare_signals
from stepsift.scoring.shards import Shards, get_tokens_per_shard
from stepsift.scoring.signal_cache import SignalCache, populate_cache
from stepsift.scoring.signals import SIGNAL_VERSION, build_null_signals, list_extended_scores
from stepsift.settings import Settings
from stepsift.training.scorer import get_scorer_directory
from stepsift.utils.console import format_count, track_progress
from stepsift.utils.storage import (
    atomic_write,
    compute_digest,
    list_parts,
    read_table,
    write_json,
    write_table,
)

logger = logging.getLogger(__name__)

_RECHECK_SAMPLE_SIZE = 16


def run_score(settings: Settings, artifacts: Artifacts, model_directory: Path | None = None) -> None:
    """Write the signals of every valid trace. `model_directory` overrides the scorer."""
    populate_cache(artifacts)
    keys_by_part = {part: read_table(part, ["key"])["key"] for part in list_parts(artifacts.spans)}
    if not settings.score.runs_model:
        summary = _write_null_signals(artifacts, keys_by_part)
    else:
        model_directory = model_directory or get_scorer_directory(settings, artifacts)
        with _start_executor(settings) as executor:
            summary = _write_signals(settings, artifacts, keys_by_part, model_directory, executor)
    write_json(summary, artifacts.scoring)


def _write_null_signals(artifacts: Artifacts, keys_by_part: dict[Path, pa.ChunkedArray]) -> dict[str, Any]:
    """The cache is neither read nor changed, so the result does not depend on earlier runs."""
    with atomic_write(artifacts.signals) as temporary_path:
        temporary_path.mkdir()
        for part, keys in keys_by_part.items():
            write_table(build_null_signals(keys), temporary_path / part.name)
    trace_count = sum(map(len, keys_by_part.values()))
    logger.info(f"Skipping the forward pass for {format_count(trace_count, 'trace')} (score.engine=none).")
    counts = {"traces_scored": 0, "traces_reused": 0, "traces_skipped": trace_count}
    return counts | dict.fromkeys(["scorer", "dtype", "path", "libraries"])


def _write_signals(
    settings: Settings,
    artifacts: Artifacts,
    keys_by_part: dict[Path, pa.ChunkedArray],
    model_directory: Path,
    executor: Executor,
) -> dict[str, Any]:
    weights_digest = compute_weights_digest(model_directory)
    dtype, libraries = executor.resolve_dtype(settings.score.dtype), executor.get_library_versions()
    job = ScoringJob(
        model_directory,
        dtype,
        artifacts.images,
        window=settings.score.window,
        attention=settings.score.attention,
    )
    cache = SignalCache(
        artifacts, compute_digest(weights_digest, dtype, SIGNAL_VERSION), job.window, libraries
    )
    keys = pa.chunked_array([chunk for keys in keys_by_part.values() for chunk in keys.chunks], pa.string())

    if score_names := list_extended_scores(settings):
        _exclude_incomplete_signals(cache, keys, score_names)
    while unchecked := cache.find_unchecked(keys):
        _recheck_sample(cache, *unchecked, artifacts, keys_by_part, job, executor)

    masks = {part: cache.find_missing(part_keys) for part, part_keys in keys_by_part.items()}
    scored_count = sum(int(mask.sum()) for mask in masks.values())
    backend_description = None
    if scored_count:
        with (
            track_progress("Scoring", scored_count) as advance,
            _score_rows(masks, artifacts, job, executor) as results,
        ):
            for description, signals in results:
                cache.add_shard(signals)
                if description != backend_description:
                    logger.info(f"Scoring {format_count(scored_count, 'trace')} in {dtype} ({description}).")
                    backend_description = description
                advance(len(signals))

    cache.write_output(
        ((part.name, part_keys) for part, part_keys in keys_by_part.items()), artifacts.signals
    )
    return {
        "traces_scored": scored_count,
        "traces_reused": len(keys) - scored_count,
        "traces_skipped": 0,
        "scorer": weights_digest,
        "dtype": dtype,
        "path": backend_description,
        "libraries": libraries,
    }


def _exclude_incomplete_signals(cache: SignalCache, keys: pa.ChunkedArray, score_names: list[str]) -> None:
    was_missing = cache.find_missing(keys)
    cache.exclude_incomplete()
    if excluded_count := int((cache.find_missing(keys) & ~was_missing).sum()):
        logger.warning(
            f"A new forward pass is needed for the {format_count(excluded_count, 'trace')} that stepsift 0.1.0 "
            "scored. It stored no token ranks, Brier scores, high-entropy sums or embeddings, and the selection "
            f"settings need {' and '.join(score_names)}."
        )


def _recheck_sample(
    cache: SignalCache,
    libraries: str,
    keys: pa.ChunkedArray,
    artifacts: Artifacts,
    keys_by_part: dict[Path, pa.ChunkedArray],
    job: ScoringJob,
    executor: Executor,
) -> None:
    """Rescore a sample of the `keys` whose signals other `libraries` computed, and record whether they agree."""
    # Keys are hashes, so the lowest are a random sample.
    sample = keys.take(pc.bottom_k_unstable(keys, _RECHECK_SAMPLE_SIZE)).combine_chunks()
    masks = {part: np.asarray(pc.is_in(part_keys, sample)) for part, part_keys in keys_by_part.items()}
    logger.info(f"Rechecking {len(sample)} of {format_count(len(keys), 'trace')} scored with {libraries}.")
    with _score_rows(masks, artifacts, replace(job, window=None), executor) as results:
        recomputed = pa.concat_tables(signals for _, signals in results).sort_by("key")
    spans = pa.concat_tables(_read_rows(masks)).sort_by("key")
    differences = compare_signals(spans, cache.read_signals(spans["key"]), recomputed, job.dtype)
    if differences:
        logger.warning(
            f"A new forward pass is needed for the {format_count(len(keys), 'trace')} scored with {libraries}. "
            f"The installed versions give other results: {differences[0]}."
        )
    cache.record_recheck(libraries, agrees=not differences)


@contextmanager
def _score_rows(
    masks: dict[Path, np.ndarray], artifacts: Artifacts, job: ScoringJob, executor: Executor
) -> Iterator[Iterator[tuple[str, pa.Table]]]:
    """Yield the results of `Executor.score_shards` for the rows that `masks` selects in each part of the spans."""
    spill_path = artifacts.cache / "pending.arrow"
    artifacts.cache.mkdir(parents=True, exist_ok=True)
    try:
        tokens_per_shard = get_tokens_per_shard(job.model_directory, executor.on_gpu)
        shards = Shards.from_spans(_read_rows(masks), spill_path, tokens_per_shard)
        job = replace(job, image_probe=find_image_probe(_read_rows(masks)))
        with closing(executor.score_shards(job, shards)) as results:
            yield results
    finally:
        spill_path.unlink(missing_ok=True)


def _read_rows(masks: dict[Path, np.ndarray]) -> Iterator[pa.Table]:
    return (read_table(part).filter(mask) for part, mask in masks.items() if mask.any())


def _start_executor(settings: Settings) -> AbstractContextManager[Executor]:
    # Both executors import PyTorch, which score.engine=none does not need.
    if settings.score.engine == "ray":
        from stepsift.scoring.executors.ray_cluster import start_ray_executor

        return start_ray_executor(settings.ray)
    from stepsift.scoring.executors.local import LocalExecutor

    return nullcontext(LocalExecutor())
