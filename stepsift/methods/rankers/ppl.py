"""Perplexity."""

from stepsift.methods.ranker import Ranker

RANKER = Ranker.from_column("ppl", lower_is_better=True)
