"""Control: a hash of the seed and the id, so that the order of traces is stable as the pool grows."""

from stepsift.methods.coverage import draw_uniform
from stepsift.methods.ranker import Ranker

RANKER = Ranker(lambda scores, seed: draw_uniform(scores["id"], seed), uses_scorer=False)
