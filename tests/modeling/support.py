import numpy as np
import pytest
import torch

from stepsift.modeling.tokenized_trace import TokenizedTrace
from tests.families import VOCABULARY_SIZE

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = [
    pytest.param(torch.device("cpu"), id="cpu"),
    pytest.param(torch.device("cuda", 0), id="gpu", marks=requires_gpu),
]


def generate_traces(
    question_count=3, candidate_count=3, max_length=90, seed=0, vocabulary_size=VOCABULARY_SIZE
):
    """Questions share a system prompt. Some candidates share their first tokens, and some are prefixes of others."""
    rng = np.random.default_rng(seed)
    system_prompt = rng.integers(3, vocabulary_size, 6)
    traces = []
    for _ in range(question_count):
        prompt = np.concatenate([system_prompt, rng.integers(3, vocabulary_size, rng.integers(1, 30))])
        responses = [
            rng.integers(3, vocabulary_size, rng.integers(8, max_length)) for _ in range(candidate_count)
        ]
        responses[-1][:3] = responses[0][:3]
        for response in [*responses, responses[0][:5], responses[0][:1]]:
            ends = np.unique([*rng.integers(1, len(response) + 1, 4), len(response)])
            traces.append(
                TokenizedTrace(np.concatenate([prompt, response, [2]]).astype(np.int32), len(prompt), ends)
            )
    return traces


def assert_close_in_float32(actual, expected, tolerance=1e-4):
    for scores, reference in zip(actual, expected, strict=True):
        for name in ("logp", "entropy", "brier", "end_logp", "a_ans", "a_hist", "embedding"):
            np.testing.assert_allclose(
                getattr(scores, name), getattr(reference, name), atol=tolerance, rtol=0, err_msg=name
            )
    # Rounding swaps the occasional pair of nearly equal logits.
    rank_errors = np.concatenate([abs(a.rank - b.rank) for a, b in zip(actual, expected, strict=True)])
    assert rank_errors.max() <= (2 if tolerance else 0)
    assert rank_errors.sum() <= 1 + 0.02 * len(rank_errors)


def assert_close_in_bfloat16(actual, expected, tolerance=0.05):
    """Bounds the mean absolute error over a trace's segments, so that opposite signs do not cancel."""
    for scores, reference in zip(actual, expected, strict=True):
        if len(scores.logp) < 30:
            continue
        for name, scale in (("logp", 1), ("entropy", 1), ("brier", 1), ("rank", reference.rank.max())):
            assert np.abs(getattr(scores, name) - getattr(reference, name)).mean() < tolerance * scale, name
        for name in ("a_ans", "a_hist"):
            cosines, reference_cosines = getattr(scores, name), getattr(reference, name)
            is_defined = ~np.isnan(reference_cosines)
            assert (~np.isnan(cosines) == is_defined).all(), name
            assert np.abs(cosines - reference_cosines)[is_defined].sum() <= tolerance * is_defined.sum(), name
        embedding_error = np.linalg.norm(scores.embedding - reference.embedding)
        assert embedding_error < tolerance * np.linalg.norm(reference.embedding)
