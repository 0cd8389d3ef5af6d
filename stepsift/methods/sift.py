"""`sift`: the score that ranks the candidates of a question.

It depends only on the trace and on the other candidates of its question, so unrelated rows never change it.
"""

import numpy as np
import pandas as pd

from stepsift.methods.warmup_bias import remove_warmup_bias

_WEIGHTS = {"agreement": 6.0, "consensus": 2.0, "coherence": 1.0, "fluency": 2.0, "loops": 4.0, "ending": 2.0}
# An unknown answer counts as this many votes, and one that contradicts the gold as this fraction of them all.
_UNKNOWN_ANSWER_VOTES = 0.5
_WRONG_ANSWER_FRACTION = 0.01
_DEFECT_SIZE = 4


def compute_sift(features: pd.DataFrame) -> pd.DataFrame:
    """Return the `sift_*` terms, and their sum as `sift`. Without signals, the scorer's parts are 0."""
    vote_fraction = features["votes"].clip(lower=_UNKNOWN_ANSWER_VOTES) / features["total_votes"]
    gold_fraction = features["matches_gold"].astype(float).clip(lower=_WRONG_ANSWER_FRACTION)
    has_signals = features["naturalness"].notna().all()
    naturalness, end_logp = (
        remove_warmup_bias(features[name].astype(float), features) if has_signals else 0.0
        for name in ("naturalness", "end_logp")
    )
    terms = pd.DataFrame(
        {
            "agreement": np.log(gold_fraction.fillna(vote_fraction.clip(upper=1))),
            "consensus": features["sibling_similarity"],
            "coherence": features["coherence"],
            "fluency": naturalness - np.log1p(-end_logp) / 2,
            "loops": 1 - np.sqrt(1 + features["loop_size"]),
            "ending": -1.0 * ~features["ends_with_answer"]
            - _DEFECT_SIZE * (features["truncated"] | features["refusal"]),
        },
        dtype=float,
    )
    weighted = (terms * pd.Series(_WEIGHTS)).add_prefix("sift_")
    return weighted.assign(sift=weighted.sum(axis=1))
