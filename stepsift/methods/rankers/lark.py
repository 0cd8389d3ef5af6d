"""LARK: twice the mean Brier score, minus the loss scaled by the question's ratio of the two."""

from stepsift.methods.ranker import Ranker

RANKER = Ranker.from_column("lark", setting="select.method=lark")
