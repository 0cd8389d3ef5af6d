"""How the subset covers the pool's topics, which are the selection's clusters of questions."""

from typing import Any

import numpy as np
import pandas as pd

from stepsift.artifacts import Artifacts
from stepsift.methods.embeddings import load_embeddings
from stepsift.prompt import Prompt
from stepsift.utils.tables import find_rows

_MAX_LISTED_TOPICS = 12
_MAX_MAP_POINTS = 1000
_MAX_EXAMPLE_LENGTH = 200


def summarize_topics(artifacts: Artifacts, pool: pd.DataFrame) -> dict[str, Any] | None:
    """Count the topics, and describe the largest ones. Return None if the selection formed none."""
    questions = _collect_questions(pool)
    if questions.empty:
        return None
    topics = questions.groupby("cluster").agg(
        questions=("id", "size"), selected_questions=("selected", "sum"), id=("id", "first")
    )
    largest = topics.sort_values("questions", ascending=False, kind="stable").head(_MAX_LISTED_TOPICS)
    rows = find_rows(artifacts.traces, largest["id"].tolist(), ["id", "prompt"])
    examples = {row["id"]: " ".join(Prompt.from_json(row["prompt"]).question.split()) for row in rows}
    return {
        "count": len(topics),
        "selected": int((topics["selected_questions"] > 0).sum()),
        "largest": [
            {
                "cluster": int(topic.Index),
                "questions": int(topic.questions),
                "selected_questions": int(topic.selected_questions),
                "example": examples[topic.id][:_MAX_EXAMPLE_LENGTH],
            }
            for topic in largest.itertuples()
        ],
    }


def project_questions(artifacts: Artifacts, pool: pd.DataFrame) -> pd.DataFrame | None:
    """Project a sample of the questions onto the first two principal components of their embeddings.

    Returns:
        The columns `x`, `y`, `cluster` and `selected`, or None if there are no topics or under three questions.
    """
    sample = _collect_questions(pool).sort_values("question_id").head(_MAX_MAP_POINTS)
    if len(sample) < 3:
        return None
    embeddings = load_embeddings(artifacts, sample["id"]).astype(float)
    embeddings -= embeddings.mean(axis=0)
    x, y = np.linalg.svd(embeddings, full_matrices=False).Vh[:2] @ embeddings.T
    return sample[["cluster", "selected"]].assign(x=x, y=y)


def _collect_questions(pool: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each question that has a topic. `selected` is whether any of its candidates is."""
    clustered = pool.loc[pool["cluster"].notna(), ["question_id", "id", "cluster", "selected"]]
    return clustered.groupby("question_id", sort=False, as_index=False).agg(
        id=("id", "first"), cluster=("cluster", "first"), selected=("selected", "any")
    )
