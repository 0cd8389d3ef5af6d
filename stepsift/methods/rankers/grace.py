"""GRACE: how well the steps' gradients align with the answer's and with earlier steps'."""

from stepsift.methods.ranker import Ranker

RANKER = Ranker.from_column("grace")
