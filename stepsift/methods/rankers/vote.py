"""Majority vote: for random questions, a random candidate with the most frequent answer."""

from stepsift.methods.coverage import draw_uniform
from stepsift.methods.ranker import Ranker

RANKER = Ranker(
    lambda scores, seed: scores["votes"] + draw_uniform(scores["id"], seed),
    uses_scorer=False,
    strategy="questions",
)
