"""Control: one random candidate of random questions."""

from stepsift.methods.coverage import draw_uniform
from stepsift.methods.ranker import Ranker

RANKER = Ranker(
    lambda scores, seed: draw_uniform(scores["id"], seed), uses_scorer=False, strategy="questions"
)
