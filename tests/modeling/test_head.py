import numpy as np
import pytest
import torch

from stepsift.modeling.chunked_lm_head import ChunkedLmHead
from stepsift.modeling.lm_head import LmHead
from stepsift.modeling.tokenized_trace import compute_alignments
from tests.families import build_tiny_model


def score_one_token(head, hidden, target, tile_size=1):
    zero = np.array([0])
    return ChunkedLmHead(head, chunk_size=32, tile_size=tile_size)(
        hidden[None], zero, zero + target, zero + 1
    )


@pytest.mark.parametrize(
    ("transform", "logp", "gradient"),
    [
        ({"cap": 2.0}, -2.0638, (0.0617, -0.8730)),
        ({"scale": 0.25}, -1.3133, (0.1828, -0.1828)),
        ({}, -4.0181, (0.9820, -0.9820)),
    ],
)
def test_transforms_reach_the_log_probability_and_the_gradient(transform, logp, gradient):
    output = score_one_token(LmHead(torch.eye(2), None, **transform), torch.tensor([4.0, 0.0]), target=1)
    assert output.values[0, 0] == pytest.approx(logp, abs=1e-4)
    assert output.gradients[0] == pytest.approx(gradient, abs=1e-4)


@pytest.mark.parametrize(("logits", "logp"), [((8, 0), -0.000335), ((3, 1, 0, -90), -0.169846)])
def test_bfloat16_logits_are_normalized_in_float32(logits, logp):
    hidden = torch.tensor(logits, dtype=torch.bfloat16)
    weight = torch.eye(len(logits), dtype=torch.bfloat16)
    output = score_one_token(LmHead(weight, None), hidden, target=0, tile_size=4)
    assert output.values[0, 0] == pytest.approx(logp, rel=1e-4, abs=1e-6)
    assert output.gradients[0, 0] == pytest.approx(np.expm1(logp), rel=1e-2)


@pytest.mark.parametrize(
    ("family", "scale", "cap"),
    [("llama", 1, None), ("gemma2", 1, 2), ("cohere", 0.25, None), ("granite", 0.25, None)],
)
def test_the_transform_is_detected_by_probing(family, scale, cap):
    head = LmHead.from_model(build_tiny_model(family), torch.device("cpu"))
    assert (head.scale, head.cap) == (pytest.approx(scale), cap)


def test_cosines_of_known_gradients():
    a_ans, a_hist = compute_alignments(np.array([[5.0, 0], [0, 2], [0, 0], [-1, -1], [3, 0]]))
    np.testing.assert_allclose(a_ans, [1, 0, 0, -(0.5**0.5), np.nan], atol=1e-6)
    np.testing.assert_allclose(a_hist, [np.nan, 0, 0, -1, np.nan], atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tile_size", [1, 3, 4])
@pytest.mark.parametrize(("target", "rank", "brier"), [(0, 3, 0.9), (1, 1, 0.5), (2, 4, 1.1), (3, 2, 0.7)])
def test_rank_and_brier_score_of_a_known_distribution(target, rank, brier, tile_size, dtype):
    logits = torch.tensor([0.2, 0.4, 0.1, 0.3]).log().to(dtype)  # The sum of squares is 0.3.
    bias = torch.tensor([0.0, -1, 1, 0], dtype=dtype)
    output = score_one_token(LmHead(torch.eye(4, dtype=dtype), bias), logits - bias, target, tile_size)
    assert output.values[2, 0] == rank
    assert output.values[3, 0] == pytest.approx(brier, abs=1e-6 if dtype == torch.float32 else 1e-2)
