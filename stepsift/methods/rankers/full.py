"""Control: the whole pool. No budget applies to it."""

import pandas as pd

from stepsift.methods.ranker import Ranker

RANKER = Ranker(lambda scores, seed: pd.Series(0.0, index=scores.index), uses_scorer=False)
