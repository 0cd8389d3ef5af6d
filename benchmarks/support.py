"""Helpers that the selection benchmarks share."""

import gzip
import json
import multiprocessing
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from stepsift.artifacts import Artifacts
from stepsift.evaluation.statistics import compare_arms
from stepsift.settings import Settings
from stepsift.settings.file import override_settings
from stepsift.tasks.debias import run_debias
from stepsift.tasks.ingest import run_ingest
from stepsift.tasks.sample import run_sample
from stepsift.tasks.score import run_score
from stepsift.tasks.validate import run_validate
from stepsift.tasks.warmup import run_warmup
from stepsift.utils.logs import configure_logging

Row = dict[str, Any]


def read_rows(path: Path) -> list[Row]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def write_pool(rows: Iterable[Row], directory: Path, values: Mapping[str, Any]) -> tuple[Settings, Artifacts]:
    """Write the rows without their labels, teachers or golds, and return the settings and paths that score them."""
    path = directory.with_name(f"{directory.name}.jsonl")
    path.parent.mkdir(parents=True, exist_ok=True)
    texts = ({key: row[key] for key in ("question", "response", "steps") if key in row} for row in rows)
    path.write_text("".join(json.dumps(text) + "\n" for text in texts), encoding="utf-8")
    return override_settings(
        Settings(), {"pool.paths": [str(path)], **values}
    ), Artifacts.from_score_directory(directory)


def score_pool(settings: Settings, artifacts: Artifacts, scorer_directory: Path | None = None) -> None:
    """Run the stages from ingest to debias. Without `scorer_directory`, the scorer is warmed up on the pool."""
    if not artifacts.scoring.exists():
        run_ingest(settings, artifacts)
        run_validate(settings, artifacts)
        if scorer_directory is None:
            run_sample(settings, artifacts)
            run_warmup(settings, artifacts)
        run_score(settings, artifacts, scorer_directory)
    run_debias(settings, artifacts)


def join_labels(scores: pd.DataFrame, artifacts: Artifacts, rows: list[Row]) -> pd.DataFrame:
    """Add each trace's `row`, and the columns of that row that the scores lack."""
    labels = pd.DataFrame(rows, index=range(1, len(rows) + 1)).drop(columns=list(scores), errors="ignore")
    return scores.merge(
        pd.read_parquet(artifacts.traces, columns=["id", "row"]).join(labels, on="row"), on="id"
    )


def create_process_pool(worker_count: int) -> ProcessPoolExecutor:
    """Return workers that share the cores and the GPU. One small model keeps neither busy."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // worker_count)))
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    return ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"), configure_logging)


def format_difference(arm: list[np.ndarray], control: list[np.ndarray]) -> str:
    """Format a difference in points with its 95% interval. Each test set gives an array [seeds, questions]."""
    comparison = compare_arms(*([grades.astype(float) for grades in side] for side in (arm, control)))
    interval = (
        "" if comparison.low is None else f" ({100 * comparison.low:+.1f} to {100 * comparison.high:+.1f})"
    )
    return f"{100 * comparison.difference:+.1f}{interval}"


def print_table(title: str, rows: Mapping[str, Row]) -> None:
    """Print rows of named values as a Markdown table."""
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    print(f"\n| {title} | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name, row in rows.items():
        values = (row.get(column, "") for column in columns)
        cells = (f"{value:.3f}" if isinstance(value, float) else str(value) for value in values)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
