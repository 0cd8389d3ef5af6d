"""A selection method is a module in `rankers/` that defines `RANKER`. Its file name is the method's name."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from stepsift.errors import StepsiftError


@dataclass(frozen=True)
class Ranker:
    value: Callable[[pd.DataFrame, int], pd.Series | np.ndarray]
    """Computes each trace's value from the scores table and a seed. A null value is never selected."""
    lower_is_better: bool = False
    uses_scorer: bool = True
    """Whether the value comes from the scorer and must be corrected for the warm-up."""
    strategy: Literal["top", "questions", "coverage"] = "top"
    """`top` takes the best values. `questions` takes the best candidate of each question, in a seeded order of the
    questions. `coverage` also applies the eligibility rules and spreads the questions over topics."""

    @classmethod
    def from_column(cls, name: str, lower_is_better: bool = False, setting: str | None = None) -> Ranker:
        """Rank by a score of the forward pass. If the pool lacks it, the error advises `setting`."""

        def get_values(scores: pd.DataFrame, seed: int) -> pd.Series:
            if len(scores) and scores[name if setting else "logp"].isna().all():
                raise StepsiftError(
                    f"No trace has the score {name}, which needs a forward pass. "
                    f"Score again with --set {setting or 'score.engine=local'}."
                )
            return scores[name]

        return cls(get_values, lower_is_better)


def load_ranker(method: str) -> Ranker:
    """Import the ranker of a method in `rankers/`."""
    ranker: Ranker = importlib.import_module(f"stepsift.methods.rankers.{method}").RANKER
    return ranker
