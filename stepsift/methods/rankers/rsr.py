"""Rank-surprisal ratio: summed token ranks, clipped at 100, over summed surprisal."""

from stepsift.methods.ranker import Ranker

RANKER = Ranker.from_column("rsr", lower_is_better=True, setting="select.method=rsr")
