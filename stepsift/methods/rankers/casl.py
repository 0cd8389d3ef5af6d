"""ASLEC-casl: mean log-probability without the fitted effect of step length."""

from stepsift.methods.ranker import Ranker

RANKER = Ranker.from_column("casl")
