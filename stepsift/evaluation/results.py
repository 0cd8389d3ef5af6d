"""What an evaluation stores: every generation, and each benchmark's metrics."""

import logging
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from stepsift.artifacts import Artifacts
from stepsift.utils.storage import atomic_write, compute_digest, read_table, write_json, write_table

logger = logging.getLogger(__name__)

GENERATIONS_FILE = "generations.parquet"
RESULTS_FILE = "results.json"

GENERATIONS = pa.schema(
    {
        "benchmark": pa.string(),
        "problem": pa.int32(),  # index among the benchmark's evaluated questions
        "sample": pa.int32(),  # 0 is the greedy answer
        "question": pa.large_string(),
        "gold": pa.string(),
        "text": pa.large_string(),
        "n_tokens": pa.int32(),
        "finished": pa.bool_(),
        "answer": pa.string(),
        "outcome": pa.string(),  # `grader.Outcome`
        "correct": pa.bool_(),
    }
)


def compute_benchmark_metrics(generations: pd.DataFrame) -> dict[str, Any]:
    """Compute the metrics of one benchmark. Every question is in the denominator, whatever its outcome."""
    greedy = generations[generations["sample"] == 0]
    sampled = generations[generations["sample"] > 0].groupby("problem")["correct"]
    k = int(generations["sample"].max())
    return {
        "questions": len(greedy),
        "accuracy": float(greedy["correct"].mean()),
        "k": k,
        "mean_at_k": float(sampled.mean().mean()) if k else None,
        "pass_at_k": float(sampled.any().mean()) if k else None,
        "cut_off_rate": float((~generations["finished"]).mean()),
        "no_answer_rate": float((generations["outcome"] == "no_answer").mean()),
        "unknown_rate": float((generations["outcome"] == "unknown").mean()),
        "mean_tokens": float(generations["n_tokens"].mean()),
        "bad_references": int((greedy["outcome"] == "bad_reference").sum()),
        "too_long": int((greedy["outcome"] == "too_long").sum()),
        "timeouts": int((generations["outcome"] == "timeout").sum()),
    }


def compute_subset_digest(artifacts: Artifacts, arm: str | None, seed: int) -> str | None:
    """Return a digest of the traces that an arm trains on, by which a report detects a stale evaluation."""
    if arm is None or not artifacts.get_arm_path(arm, seed).exists():
        return None
    return compute_digest(read_table(artifacts.get_arm_path(arm, seed))["id"].to_pylist())


def write_evaluation(
    rows: list[dict[str, Any]],
    benchmarks: dict[str, dict[str, Any]],
    metadata: dict[str, Any],
    directory: Path,
) -> None:
    """Write `GENERATIONS_FILE` and `RESULTS_FILE` to `directory`, atomically.

    Args:
        rows: The rows of `GENERATIONS`.
        benchmarks: For each benchmark's name, the fields to store beside the metrics of its rows.
        metadata: The top-level fields of `RESULTS_FILE`.
    """
    generations = pa.Table.from_pylist(rows, GENERATIONS)
    frame = generations.drop_columns(["question", "text"]).to_pandas()
    results = {
        name: fields | compute_benchmark_metrics(frame[frame["benchmark"] == name])
        for name, fields in benchmarks.items()
    }
    with atomic_write(directory) as temporary_path:
        write_table(generations, temporary_path / GENERATIONS_FILE)
        write_json(metadata | {"benchmarks": results}, temporary_path / RESULTS_FILE)
    for name, metrics in results.items():
        logger.info(
            f"{directory.name} on {name}: {metrics['accuracy']:.1%} of {metrics['questions']:,} correct, "
            f"{metrics['cut_off_rate']:.0%} truncated"
        )
