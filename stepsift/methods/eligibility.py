"""The first decision of the default selection: which traces are certainly unfit to train on."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from stepsift.settings.selection import DEFECTS

ELIGIBLE = "eligible"
FILTERED = "filtered"
ELIGIBILITY = (ELIGIBLE, *DEFECTS, FILTERED)


def classify_eligibility(scores: pd.DataFrame, excluded: Sequence[str] = DEFECTS) -> pd.Categorical:
    """Return `eligible` for each trace, or the first of the `excluded` defects that it has.

    A vote is clear against a trace if another answer has the absolute majority and over twice its votes. A gold
    overrides the vote, and a trace with an unknown answer is never wrong.
    """
    votes, top_votes = scores["votes"], scores["top_votes"]
    is_outvoted = (votes > 0) & (top_votes > 2 * votes) & (2 * top_votes > scores["total_votes"])
    has_defect = {
        "truncated": scores["truncated"],
        "looping": scores["looping"],
        "refusal": scores["refusal"],
        "wrong_by_gold": scores["matches_gold"].eq(False),
        "wrong_by_vote": is_outvoted & scores["matches_gold"].isna(),
    }
    conditions = [has_defect[name].to_numpy(bool, na_value=False) & (name in excluded) for name in DEFECTS]
    return pd.Categorical.from_codes(np.select(conditions, list(range(1, len(DEFECTS) + 1))), ELIGIBILITY)
