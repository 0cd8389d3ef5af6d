"""Converts spans to the scorer's input, and its per-token output to the signals that are stored."""

import math
from collections.abc import Iterable
from functools import cache
from importlib.metadata import version

import numpy as np
import pyarrow as pa

from stepsift.errors import StepsiftError
from stepsift.modeling.tokenized_trace import TokenizedTrace, TokenScores
from stepsift.schemas import HIGH_ENTROPY_FRACTION, MAX_EMBEDDING_SIZE, MAX_RANK, OPENING_TOKENS, SIGNALS
from stepsift.settings import Settings
from stepsift.settings.selection import list_required_scores

SIGNAL_VERSION = 1
"""Increment this when a signal's definition changes. Every user's pool is then rescored."""

SCORED_COLUMNS = ["id", "question_id", "key", "tokens", "n_prompt", "token_end", "images"]
"""The columns of `schemas.SPANS` that scoring reads."""

_EXTENDED_SCORES = frozenset({"rsr", "lark", "high_entropy", "embedding"})


def list_extended_scores(settings: Settings) -> list[str]:
    """Return the scores that `settings` require and that need a column which release 0.1.0 did not store."""
    return sorted(list_required_scores(settings.select, settings.study) & _EXTENDED_SCORES)


def get_score_fingerprint(settings: Settings) -> dict[str, object]:
    """Return what the score stage's output depends on, besides its input files, its parameters and the model."""
    if not settings.score.runs_model:
        return {"runs_model": False}
    return {
        "version": SIGNAL_VERSION,
        "libraries": get_library_versions(),
        "needs_extended_signals": bool(list_extended_scores(settings)),
    }


def get_library_versions() -> str:
    """Return the installed versions of the libraries that compute the signals, without importing them."""
    return ", ".join(f"{library} {version(library)}" for library in ("torch", "transformers"))


def build_tokenized_traces(spans: pa.Table) -> list[TokenizedTrace]:
    """Return one trace per row of `spans`."""
    tokens, ends = (spans[name].to_numpy() for name in ("tokens", "token_end"))
    images = (tuple(names or ()) for names in spans["images"].to_pylist())
    return list(map(TokenizedTrace, tokens, spans["n_prompt"].to_pylist(), ends, images, strict=True))


def build_signal_table(
    spans: pa.Table, scores: list[TokenScores], window_scores: Iterable[list[TokenScores]] | None
) -> pa.Table:
    """Reduce the `scores` of each row of `spans` to a row of `schemas.SIGNALS`.

    `window_scores` holds the scores of each row's `build_windowed_traces`, or is None without `local_lp`.
    """
    windows: Iterable[list[TokenScores] | None] = window_scores or [None for _ in scores]
    rows = list(map(_reduce_scores, spans["id"], build_tokenized_traces(spans), scores, windows, strict=True))
    columns = {name: pa.array([row[name] for row in rows]) for name in SIGNALS.names if name != "key"}
    return pa.table({"key": spans["key"], **columns}).cast(SIGNALS)


def build_null_signals(keys: pa.ChunkedArray) -> pa.Table:
    """Return the signals of traces that have had no forward pass."""
    columns = [keys if field.name == "key" else pa.nulls(len(keys), field.type) for field in SIGNALS]
    return pa.table(columns, schema=SIGNALS)


def _reduce_scores(
    trace_id: pa.Scalar, trace: TokenizedTrace, scores: TokenScores, windows: list[TokenScores] | None
) -> dict[str, object]:
    starts, ends = trace.segment_starts, trace.segment_ends
    values = (scores.logp, scores.entropy, scores.end_logp, scores.a_ans[:-1], scores.embedding)
    if not all(np.isfinite(value).all() for value in values):
        raise StepsiftError(
            f"The model gave a value that is not finite for trace {trace_id}. Its weights may be corrupt, "
            "or it may need --set score.dtype=float32."
        )

    def sum_by_segment(token_values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(token_values, starts, dtype=np.float64)

    logp_sum = sum_by_segment(scores.logp)
    local_logp = None
    if windows is not None:
        local_logp = logp_sum / (ends - starts)
        local_logp[len(ends) - len(windows) :] = [window.logp.mean() for window in windows]
    opening = starts[:, None] + np.arange(OPENING_TOKENS)
    high_entropy_count = math.ceil(HIGH_ENTROPY_FRACTION * len(scores.entropy))
    return {
        "end_logp": scores.end_logp,
        "logp_sum": logp_sum,
        "logp_min": np.minimum.reduceat(scores.logp, starts),
        "entropy_sum": sum_by_segment(scores.entropy),
        "a_ans": scores.a_ans,
        "a_hist": scores.a_hist,
        "local_logp": local_logp,
        "opening_logp": np.where(
            opening < ends[:, None], scores.logp.take(opening, mode="clip"), np.nan
        ).ravel(),
        "rank_sum": sum_by_segment(np.minimum(scores.rank, MAX_RANK)),
        "brier_sum": sum_by_segment(scores.brier),
        "high_entropy_sum": float(np.sort(scores.entropy)[-high_entropy_count:].sum(dtype=np.float64)),
        "embedding": project_embedding(scores.embedding),
    }


def project_embedding(embedding: np.ndarray) -> np.ndarray:
    """Reduce `embedding` to at most `MAX_EMBEDDING_SIZE` dimensions, approximately preserving dot products."""
    if len(embedding) <= MAX_EMBEDDING_SIZE:
        return embedding
    # Unlike a matrix product, einsum starts no BLAS threads, which would compete with the scorer's.
    return np.einsum("h,hd->d", embedding, _build_projection(len(embedding)))


@cache
def _build_projection(hidden_size: int) -> np.ndarray:
    # NumPy guarantees the stream of RandomState across versions, so stored and new embeddings stay comparable.
    gaussian = np.random.RandomState(0).standard_normal((hidden_size, MAX_EMBEDDING_SIZE))
    return (gaussian / math.sqrt(MAX_EMBEDDING_SIZE)).astype(np.float32)
