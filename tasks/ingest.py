"""The ingest stage: read the pool into traces, and leave out duplicates and benchmark questions.

Reads: the files of `pool.paths` and their images, `evaluate.benchmarks`, and the quality gate's quarantine list.
Writes: `ingested.parquet`, `ingest_rejected.parquet`, `images/` and `sources.json`.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from stepsift.artifacts import Artifacts
from stepsift.data.benchmarks import HELD_OUT_FILE, Problem, read_benchmark
from stepsift.data.filters.pool_filtering import FilteredPool
from stepsift.data.filters.trace_filters import BenchmarkFilter, GoldFilter
from stepsift.data.parsing import ParsedFile, parse_pool
from stepsift.data.values import dump_json
from stepsift.errors import StepsiftError
from stepsift.settings import Settings
from stepsift.utils.console import format_count
from stepsift.utils.part_cache import PartCache
from stepsift.utils.storage import (
    atomic_write,
    compute_digest,
    link_file,
    read_json,
    read_table,
    write_json,
    write_table,
)

logger = logging.getLogger(__name__)


def run_ingest(settings: Settings, artifacts: Artifacts, max_rows: int | None = None) -> None:
    """Run the stage. With `max_rows`, read only that many rows of each file, for a preview."""
    benchmarks = _read_benchmarks(settings, artifacts)
    files = _remove_quarantined(parse_pool(settings.pool, artifacts.cache, max_rows), artifacts)
    if not (trace_count := sum(file.metadata["traces"] for file in files)):
        raise StepsiftError(f"The pool has no rows: {', '.join(settings.pool.paths)}.")

    cache = PartCache(artifacts.cache / "pool" / "cleaned")
    pool = FilteredPool([part for file in files for part in file.parts], cache)
    for path, problems in benchmarks.items():
        name = Path(path).name
        if name == HELD_OUT_FILE or settings.clean.benchmark_overlap:
            pool.apply_filter(
                BenchmarkFilter(name, [problem.prompt for problem in problems], name == HELD_OUT_FILE)
            )
    if settings.pool.question_id:
        pool.reject_whole_questions()
    if settings.clean.match_gold:
        pool.apply_filter(GoldFilter())
    # Deduplication comes last, so that a copy with a wrong gold cannot displace a good one.
    pool.reject_duplicates()
    if settings.clean.near_duplicates:
        pool.reject_near_duplicates(settings.clean.near_duplicate_similarity)

    pool.write_parts(artifacts.ingested)
    rejected = pa.concat_tables([*(read_table(file.rejected) for file in files), pool.build_rejected_table()])
    write_table(rejected.sort_by([("source", "ascending"), ("row", "ascending")]), artifacts.ingest_rejected)
    image_names = _link_images(files, artifacts.images)
    sources = {"files": [file.metadata for file in files], "traces": trace_count, "images": image_names}
    write_json(sources, artifacts.sources)
    cache.prune()
    if max_rows is None:
        _log_evaluation_rejections(rejected, trace_count)


def get_pool_state(settings: Settings, artifacts: Artifacts) -> dict[str, Any]:
    """Return digests of the stage's inputs other than settings and code.

    Only a file's rows tell which images it uses, so a new file is parsed here, and `run_ingest` finds it cached.
    """
    benchmarks = _read_benchmarks(settings, artifacts)
    files = parse_pool(settings.pool, artifacts.cache)
    return {
        "pool": {file.metadata["source"]: file.metadata["digest"] for file in files},
        "images": compute_digest([list(file.image_digests.values()) for file in files]),
        "benchmarks": {
            path: compute_digest(
                [(item.id, item.gold, item.solution, dump_json(item.record)) for item in problems]
            )
            for path, problems in benchmarks.items()
        },
    }


def _read_benchmarks(settings: Settings, artifacts: Artifacts) -> dict[str, list[Problem]]:
    image_directory = artifacts.cache / "pool" / "benchmark_images"
    return {
        path: read_benchmark(path, image_directory, settings.pool) for path in settings.evaluate.benchmarks
    }


def _remove_quarantined(files: list[ParsedFile], artifacts: Artifacts) -> list[ParsedFile]:
    path = artifacts.root / "quality" / "quarantined.json"
    sources = set(read_json(path)["sources"]) if path.exists() else set()
    return [file for file in files if file.metadata["source"] not in sources]


def _link_images(files: Sequence[ParsedFile], output_directory: Path) -> list[str]:
    paths = {path.name: path for file in files for path in file.images.iterdir()}
    with atomic_write(output_directory) as temporary_path:
        temporary_path.mkdir()
        for name, path in paths.items():
            link_file(path, temporary_path / name)
    return sorted(paths)


def _log_evaluation_rejections(rejected: pa.Table, trace_count: int) -> None:
    counts = Counter(rejected["reason"].to_pylist())
    for reason, description in (("held_out", "held-out"), ("benchmark_overlap", "benchmark")):
        if count := counts[reason]:
            logger.info(
                f"Left out {count:,} of {format_count(trace_count, 'trace')} ({count / trace_count:.1%}) "
                f"that answer {description} questions ({reason})."
            )
