"""From stored signals to the scores of each trace and each step."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from stepsift.artifacts import Artifacts
from stepsift.grading.grader import LIBRARIES, Grader
from stepsift.methods.aslec import compute_casl
from stepsift.methods.consensus import count_votes, estimate_sibling_similarity
from stepsift.methods.coverage import assign_topics
from stepsift.methods.eligibility import classify_eligibility
from stepsift.methods.features import extract_features
from stepsift.methods.grace import compute_step_scores
from stepsift.methods.papers import compute_lark, compute_paper_scores
from stepsift.methods.segments import Segments, flatten_lists
from stepsift.methods.sift import compute_sift
from stepsift.methods.sketches import SKETCH_SIZE
from stepsift.methods.warmup_bias import mark_warmup_traces
from stepsift.schemas import SIGNALS
from stepsift.settings import Settings
from stepsift.utils.code_version import compute_code_version
from stepsift.utils.console import track_progress
from stepsift.utils.part_cache import PartCache
from stepsift.utils.storage import compute_digest, compute_file_digest, list_parts, read_json, read_table

logger = logging.getLogger(__name__)

FEATURES_FILE = "features.parquet"
STEPS_FILE = "steps.parquet"

_SCORES_VERSION = 2
"""Raise this when the columns of `scores.parquet` change. Older tables are then recomputed from their signals."""
_LEADING_COLUMNS = [
    *("id", "n_tokens", "n_steps", "in_warmup", "logp", "ppl", "entropy", "first", "drop"),
    *("casl", "grace", "sift", "local_lp", "question_id", "teacher", "split", "eligibility", "cluster"),
]


def load_scores(settings: Settings, artifacts: Artifacts) -> pd.DataFrame:
    """Return the stored scores, or recompute them in memory if they were made with other settings."""
    if not artifacts.fit.exists() or read_json(artifacts.fit)["settings"] == get_scoring_settings(settings):
        return read_table(artifacts.scores).to_pandas()
    cache, features = create_feature_cache(artifacts), []
    with Grader() as grader:
        for name, key in iterate_part_keys(settings, artifacts):
            if cache.is_valid(key):
                features.append(read_table(cache.get_entry(key) / FEATURES_FILE))
            else:
                features.append(compute_part_tables(name, settings, artifacts, grader)[0])
    return compute_pool_scores(features, settings, artifacts)[0]


def get_scoring_settings(settings: Settings) -> dict[str, Any]:
    """Return the values that `fit.json` records, and that the stored scores depend on."""
    return settings.model_dump(include={"grace", "aslec"}) | {"version": _SCORES_VERSION}


def create_feature_cache(artifacts: Artifacts) -> PartCache:
    return PartCache(artifacts.cache / "debias")


def iterate_part_keys(settings: Settings, artifacts: Artifacts) -> Iterator[tuple[str, str]]:
    """Yield the file name and the cache key of each part of the pool, and report progress."""
    code_version = compute_code_version(__name__, libraries=LIBRARIES)
    parts = list_parts(artifacts.spans)
    with track_progress("Debiasing", len(parts)) as advance:
        for part in parts:
            digests = list(map(compute_file_digest, _list_part_inputs(part.name, artifacts)))
            yield part.name, compute_digest(code_version, settings.aslec.opening_tokens, digests)
            advance(1)


def compute_part_tables(
    name: str, settings: Settings, artifacts: Artifacts, grader: Grader
) -> tuple[pa.Table, pa.Table]:
    """Return one part's trace features, which do not depend on other traces, and its rows of `steps.parquet`."""
    traces_path, spans_path, signals_path = _list_part_inputs(name, artifacts)
    traces = read_table(
        traces_path, ["id", "question_id", "teacher", "gold", "prompt", "response", "truncated"]
    )
    span_columns = ["char_start", "char_end", "token_start", "token_end"]
    spans = read_table(spans_path, ["split", *span_columns])
    signals = read_table(signals_path, [column for column in SIGNALS.names if column != "embedding"])
    segments = Segments.from_tables(spans, signals)
    trace_features, step_features = extract_features(traces, spans, segments, grader)
    features = {
        **{column: traces[column] for column in ("id", "question_id", "teacher")},
        "split": spans["split"],
        **compute_paper_scores(segments, settings.aslec.opening_tokens),
        **trace_features,
    }
    step_scores = {
        "logp": segments.get_signal("logp_sum") / segments.token_count,
        **{column: segments.get_signal(column) for column in ("a_ans", "a_hist")},
        **step_features,
    }
    steps = {
        "id": traces["id"].take(segments.trace_index),
        "step": segments.step_index.astype(np.int32),
        "kind": pa.array(["step", "answer"]).take(segments.is_answer.astype(np.int8)),
        **{column: flatten_lists(spans[column]) for column in span_columns},
        **{
            column: pa.array(values.astype(np.float32), from_pandas=True)
            for column, values in step_scores.items()
        },
    }
    return pa.table(features), pa.table(steps)


def compute_pool_scores(
    part_features: list[pa.Table], settings: Settings, artifacts: Artifacts
) -> tuple[pd.DataFrame, list[dict[str, Any]]]:
    """Add the scores that depend on other traces. Return the table in the order of ids, and `casl`'s fits."""
    # Sums over the pool then round alike, however its rows and parts are ordered.
    features = pa.concat_tables(part_features, promote_options="permissive").sort_by("id")
    sketches = flatten_lists(features["sketch"]).reshape(-1, SKETCH_SIZE)
    scores = features.drop_columns("sketch").to_pandas()
    question_index = pd.factorize(scores["question_id"])[0]
    votes = count_votes(scores["answer_key"], question_index, _count_copies(features["id"], artifacts))
    candidate_count = np.bincount(question_index)[question_index]
    scores = scores.join(votes).assign(
        **mark_warmup_traces(scores["id"], artifacts),
        agreement=((votes["votes"] - 1).clip(lower=0) / (votes["total_votes"] - 1).clip(lower=1)).where(
            candidate_count > 1
        ),
        sibling_similarity=estimate_sibling_similarity(sketches, question_index),
        grace=compute_step_scores(scores["mean_a_ans"], scores["mean_a_hist"], settings.grace.alpha),
        lark=compute_lark(scores["brier"].to_numpy(), scores["logp"].to_numpy(), question_index),
        cluster=assign_topics(scores, artifacts),
    )
    scores["casl"], fits = compute_casl(scores, settings.aslec)
    if (deficient_count := sum(fit["rank_deficient"] for fit in fits)) and scores["logp"].notna().any():
        scope = f" for {deficient_count} of {len(fits)} teachers" if len(fits) > 1 else ""
        logger.warning(f"The fit behind casl is rank-deficient{scope} (too few distinct traces), so c is 0.")
    scores = scores.join(compute_sift(scores)).assign(eligibility=classify_eligibility(scores))
    return scores[[*_LEADING_COLUMNS, *scores.columns.drop(_LEADING_COLUMNS)]], fits


def _list_part_inputs(name: str, artifacts: Artifacts) -> list[Path]:
    return [table / name for table in (artifacts.traces, artifacts.spans, artifacts.signals)]


def _count_copies(ids: pa.ChunkedArray, artifacts: Artifacts) -> np.ndarray:
    """Return how often each trace occurs in the pool. Deduplication must not change a vote."""
    rejected = read_table(artifacts.rejected, ["id", "reason"])
    duplicates = pc.index_in(
        rejected["id"].filter(pc.equal(rejected["reason"], "duplicate")), ids
    ).drop_null()
    return 1 + np.bincount(duplicates.to_numpy(), minlength=len(ids))
