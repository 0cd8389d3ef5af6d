import numpy as np
import pyarrow as pa
import pytest

from stepsift.modeling.tokenized_trace import TokenScores
from stepsift.schemas import SPANS
from stepsift.scoring.signals import build_signal_table, project_embedding


@pytest.mark.parametrize(
    ("token_count", "expected"), [(1, 0), (200, 199), (201, 200 + 199), (600, 599 + 598 + 597)]
)
def test_high_entropy_sum_covers_the_top_half_percent_of_response_tokens(token_count, expected):
    values = np.ones((4, token_count + 1))
    values[1] = [
        *np.random.default_rng(0).permutation(token_count),
        1e6,
    ]  # The end-of-turn token is not scored.
    scores = TokenScores.from_token_values(values, np.ones((1, 4)), np.ones(4))
    row = {
        "id": "a",
        "key": "a",
        "tokens": [1] * (token_count + 2),
        "n_prompt": 1,
        "token_end": [token_count],
    }
    signals = build_signal_table(pa.Table.from_pylist([row], SPANS), [scores], None)
    assert signals["high_entropy_sum"].to_pylist() == [expected]


def test_the_projection_is_fixed_and_approximately_preserves_distances():
    assert project_embedding(np.eye(256, dtype=np.float32)[0])[:2] * 128**0.5 == pytest.approx(
        [1.764052, 0.400157], abs=1e-5
    )
    vectors = np.random.default_rng(0).normal(size=(20, 2560)).astype(np.float32)
    projected = np.stack(list(map(project_embedding, vectors)))
    assert projected.shape == (20, 128)
    ratios = np.linalg.norm(np.diff(projected, axis=0), axis=1) / np.linalg.norm(
        np.diff(vectors, axis=0), axis=1
    )
    np.testing.assert_allclose(ratios, 1, atol=0.2)
