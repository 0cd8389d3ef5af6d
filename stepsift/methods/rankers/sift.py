"""The default: eligible traces only, each question's best by `sift`, spread over topics.

`sift` is already corrected for the warm-up.
"""

from stepsift.methods.ranker import Ranker

RANKER = Ranker(lambda scores, seed: scores["sift"], uses_scorer=False, strategy="coverage")
