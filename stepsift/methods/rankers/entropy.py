"""Lowest mean entropy of the next-token distribution first."""

from stepsift.methods.ranker import Ranker

RANKER = Ranker.from_column("entropy", lower_is_better=True)
