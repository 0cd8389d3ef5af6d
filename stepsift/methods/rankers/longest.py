"""Control: the most response tokens."""

from stepsift.methods.ranker import Ranker

RANKER = Ranker(lambda scores, seed: scores["n_tokens"], uses_scorer=False)
