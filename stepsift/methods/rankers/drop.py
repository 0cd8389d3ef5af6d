"""ASLEC-drop: mean log-probability without each step's opening tokens."""

from stepsift.methods.ranker import Ranker

RANKER = Ranker.from_column("drop")
