"""Score tables for testing selection without a model."""

import numpy as np
import pandas as pd

from stepsift.methods.selection import rank_traces
from stepsift.settings.selection import METHODS, SelectSettings

_NEUTRAL_COLUMNS = {
    **dict.fromkeys(("in_warmup", "truncated", "looping", "refusal"), False),
    **dict.fromkeys(("votes", "top_votes", "total_votes", "cluster"), 0),
    "n_tokens": 10,
    "predates_warmup": True,
    "matches_gold": None,
}


def build_table(values, candidates=1, **columns):
    """Return scores in which every method's column holds `values`."""
    rows = range(len(values))
    ids = {"id": [f"t{row:05}" for row in rows], "question_id": [f"q{row // candidates}" for row in rows]}
    return pd.DataFrame(ids | dict.fromkeys(METHODS, np.array(values, float)) | _NEUTRAL_COLUMNS | columns)


def select_rows(scores, seed=0, topics=None, ranker=None, **select):
    """Return the row numbers that are selected, in order. The default method is a plain top-k."""
    if topics is not None:
        scores = scores.sort_values("id").assign(**{select["quota_by"]: list(topics)})
    method = "sift" if ranker or select.keys() & {"by", "candidate_score"} else "grace"
    ranking = rank_traces(scores, SelectSettings(**{"method": method} | select), seed, ranker=ranker)
    return [int(id[1:]) for id in ranking["id"][ranking["selected"]]]
