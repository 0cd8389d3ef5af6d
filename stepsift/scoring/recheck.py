"""Recomputes a sample of stored signals, to check that the scorer reproduces them."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from stepsift.artifacts import Artifacts
from stepsift.schemas import MAX_RANK
from stepsift.scoring.job import ScoringJob, find_image_probe
from stepsift.settings import Settings
from stepsift.utils.storage import list_parts, read_json, read_table

_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.05}


def recheck_signals(
    settings: Settings, artifacts: Artifacts, model_directory: Path, sample_size: int
) -> list[str]:
    """Rescore up to `sample_size` traces, and return a message for each stored signal that differs.

    The sample is scored in float32, so that only the stored values have rounding errors.
    """
    spans, stored = sample_scored_traces(artifacts, sample_size, settings.seed)
    if not len(spans):
        return []
    from stepsift.scoring.worker import ScoringWorker

    dtype = read_json(artifacts.scoring)["dtype"] if artifacts.scoring.exists() else settings.score.dtype
    job = ScoringJob(model_directory, "float32", artifacts.images, find_image_probe([spans]))
    (recomputed,) = ScoringWorker(job).score_shards([spans])
    return [
        f"{artifacts.signals.name}: {message}."
        for message in compare_signals(spans, stored, recomputed, dtype)
    ]


def compare_signals(spans: pa.Table, stored: pa.Table, recomputed: pa.Table, dtype: str) -> list[str]:
    """Return a message for each signal whose mean absolute error over a trace exceeds the tolerance of `dtype`.

    The three tables are aligned. Errors are taken per segment, so opposite signs do not cancel. A signal that is
    null in `stored` is not compared.
    """
    messages = []
    for trace, old, new in zip(spans.to_pylist(), stored.to_pylist(), recomputed.to_pylist(), strict=True):
        token_count, step_count = trace["token_end"][-1], len(trace["token_end"]) - 1
        # Rounding errors average out over a trace, so one with few tokens or steps gets a larger tolerance.
        tolerance = _TOLERANCES.get(dtype, _TOLERANCES["bfloat16"]) * max(1, np.sqrt(32 / token_count))
        divisors = {
            "logp_sum": token_count,
            "entropy_sum": token_count,
            "a_ans": max(step_count, 2),
            "a_hist": max(step_count - 1, 2),
            # The scale of a rank is MAX_RANK, and a near tie changes it by 1 in any precision.
            "rank_sum": MAX_RANK * token_count,
            "brier_sum": token_count,
            "high_entropy_sum": new["high_entropy_sum"],
            "embedding": np.abs(new["embedding"]).sum(),
        }
        for name, divisor in divisors.items():
            if old.get(name) is None:
                continue
            error = _sum_absolute_errors(old[name], new[name]) / max(divisor, 1)
            if not error <= tolerance:
                messages.append(f"{name} of trace {trace['id']} has a mean absolute error of {error:.3g}")
    return messages


def _sum_absolute_errors(stored: list[float] | float, recomputed: list[float] | float) -> float:
    """Return NaN if the shapes differ, or if an entry is NaN on one side only."""
    old, new = np.array(stored, float, ndmin=1), np.array(recomputed, float, ndmin=1)
    if old.shape != new.shape:
        return np.nan
    return float(np.abs(old - new)[~(np.isnan(old) & np.isnan(new))].sum())


def sample_scored_traces(
    artifacts: Artifacts, sample_size: int, seed: int, max_tokens: int | None = None
) -> tuple[pa.Table, pa.Table]:
    """Return the spans and the stored signals of a seeded sample of the traces that have had a forward pass."""
    span_parts, signal_parts = list_parts(artifacts.spans), list_parts(artifacts.signals)
    eligible = []
    for part_index, (span_part, signal_part) in enumerate(zip(span_parts, signal_parts, strict=True)):
        spans = read_table(span_part, ["n_prompt", "token_end"])
        lengths = spans["n_prompt"].to_numpy() + [ends[-1] for ends in spans["token_end"].to_numpy()]
        is_scored = np.asarray(read_table(signal_part, ["end_logp"])["end_logp"].is_valid(), bool)
        rows = np.flatnonzero(is_scored & (lengths <= (max_tokens or np.inf)))
        eligible.append(np.column_stack([np.full(len(rows), part_index), rows]))
    part_indices, rows = np.random.default_rng(seed).permutation(np.concatenate(eligible))[:sample_size].T
    spans, signals = (
        pa.concat_tables(
            read_table(parts[index]).take(rows[part_indices == index]) for index in sorted({0, *part_indices})
        )
        for parts in (span_parts, signal_parts)
    )
    return spans, signals
