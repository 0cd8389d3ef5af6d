"""Mean log-probability, also known as GRAPE."""

from stepsift.methods.ranker import Ranker

RANKER = Ranker.from_column("logp")
