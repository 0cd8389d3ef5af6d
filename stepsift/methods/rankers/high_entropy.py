"""High-entropy sum: the summed entropy of the 0.5% of tokens with the highest entropy."""

from stepsift.methods.ranker import Ranker

RANKER = Ranker.from_column("high_entropy", setting="select.method=high_entropy")
