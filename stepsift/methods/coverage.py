"""The third decision of the default selection: spreading the budget over questions and topics."""

import numpy as np
import pandas as pd
import xxhash

from stepsift.artifacts import Artifacts
from stepsift.methods.embeddings import EmbeddingReader

_MAX_TOPICS = 64
_MIN_QUESTIONS_PER_TOPIC = 32
# Ranking further within the better half would favour a topic's easiest questions.
_TIED_FRACTION = 0.5


def draw_uniform(keys: pd.Series, seed: int, salt: str = "random") -> np.ndarray:
    """Return a number in [0, 1) for each key. It depends on that key alone, so it is stable as the pool grows."""
    hashes = (xxhash.xxh3_64_intdigest(f"{salt} {seed} {key}".encode()) for key in keys.tolist())
    return np.fromiter(hashes, np.uint64, len(keys)) / 2**64


def assign_topics(scores: pd.DataFrame, artifacts: Artifacts) -> np.ndarray:
    """Return each trace's topic: the index of the landmark question that is nearest to its question.

    The landmarks are the questions with the lowest hashes. Unlike k-means centroids they stay in place when the
    pool grows, except for the few that a new question replaces, and they need no stored state.
    """
    question_index, question_ids = pd.factorize(scores["question_id"])
    trace_ids = scores["id"].iloc[np.unique(question_index, return_index=True)[1]]
    topic_count = min(len(question_ids) // _MIN_QUESTIONS_PER_TOPIC, _MAX_TOPICS)
    topics = np.zeros(len(question_ids), np.int32)
    if topic_count > 1:
        reader = EmbeddingReader(artifacts)
        landmarks = reader.read(
            trace_ids.iloc[np.argsort(draw_uniform(question_ids, 0, "topic"))[:topic_count]]
        )
        for positions, embeddings in reader.iterate(trace_ids):
            topics[positions] = (embeddings.astype(float) @ landmarks.T).argmax(axis=1)
    return topics[question_index]


def order_for_coverage(candidate_rank: np.ndarray, topics: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Return the order in which to select traces that are given best first.

    Every question's best candidate precedes any second one. Within such a round, any prefix holds each topic in
    proportion to its size. A topic gives its better half in the order of `draws`, and then the rest best first.
    """
    group_index = pd.factorize(candidate_rank * (topics.max(initial=0) + 1) + topics)[0]
    quantile = compute_group_quantiles(group_index)
    order = np.lexsort((draws, np.maximum(quantile, _TIED_FRACTION)))
    turn = compute_group_quantiles(group_index[order])
    return order[np.lexsort((turn, candidate_rank[order]))]


def count_predecessors(group_index: np.ndarray) -> np.ndarray:
    """Return, for each row, the number of earlier rows in its group."""
    return pd.Series(group_index).groupby(group_index, sort=False).cumcount().to_numpy()


def compute_group_quantiles(group_index: np.ndarray) -> np.ndarray:
    """Return each row's position within its group, scaled to lie between 0 and 1."""
    return (count_predecessors(group_index) + 0.5) / np.bincount(group_index)[group_index]
