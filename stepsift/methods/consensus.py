"""Agreement between the candidates of a question."""

import numpy as np
import pandas as pd

from stepsift.methods.segments import safe_divide
from stepsift.methods.sketches import EMPTY_BIN


def count_votes(answer_keys: pd.Series, question_index: np.ndarray, copy_count: np.ndarray) -> pd.DataFrame:
    """Return the votes of each trace's question, indexed like `answer_keys`.

    `votes` are those for the trace's own answer, `top_votes` those for the most frequent answer, and
    `total_votes` those for any answer. A trace votes once for each of its `copy_count` copies in the pool, and
    not at all if its key is null.
    """
    answer_index = pd.factorize(answer_keys)[0]
    weights = pd.Series(copy_count * (answer_index >= 0), answer_keys.index)
    votes = weights.groupby([question_index, answer_index]).transform("sum")
    return pd.DataFrame(
        {
            "votes": votes,
            "top_votes": votes.groupby(question_index).transform("max"),
            "total_votes": weights.groupby(question_index).transform("sum"),
        }
    )


def estimate_sibling_similarity(sketches: np.ndarray, question_index: np.ndarray) -> np.ndarray:
    """Return each trace's mean similarity to the other candidates of its question, from 0 to 1.

    It is the number of sketch bins that two traces share, over the geometric mean of their filled bins. A
    trace without siblings gets 0. The cost is linear in the number of candidates.
    """
    shared_bins = np.zeros(len(sketches))
    for column in sketches.T:
        group_index = pd.factorize(question_index * 256 + column)[0]
        shared_bins += (np.bincount(group_index)[group_index] - 1) * (column != EMPTY_BIN)
    filled_bins = np.count_nonzero(sketches, axis=1)
    sibling_count = np.bincount(question_index)[question_index] - 1
    sibling_bins = np.bincount(question_index, filled_bins)[question_index] - filled_bins
    return np.nan_to_num(safe_divide(shared_bins, np.sqrt(filled_bins * sibling_bins * sibling_count)))
