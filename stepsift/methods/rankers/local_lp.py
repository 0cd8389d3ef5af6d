"""Local LP: log-probability given only the prompt and the last few steps."""

from stepsift.methods.ranker import Ranker

RANKER = Ranker.from_column("local_lp", setting="score.local_lp=true")
