import numpy as np
import pytest
import torch
from PIL import Image

from stepsift.modeling.loading import load_model
from stepsift.modeling.reference import compute_reference_scores
from stepsift.modeling.scorer import Scorer
from stepsift.modeling.tokenized_trace import TokenizedTrace
from stepsift.prompt import Prompt
from stepsift.tokenization.encoder import Encoder
from tests.modeling.support import DEVICES, assert_close_in_bfloat16, assert_close_in_float32
from tests.tiny_vision import save_tiny_qwen3_vl, save_tiny_smolvlm

RESPONSES = ["It is red. " * 12 + "The answer is red.", "Look at it. " * 10 + "The answer is blue."]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("save", [save_tiny_smolvlm, save_tiny_qwen3_vl])
def test_images_match_the_reference_and_are_encoded_once(save, device, tmp_path):
    save(tmp_path / "model")
    rng = np.random.default_rng(0)
    for name, shape in {"a.png": (64, 96, 3), "b.png": (64, 96, 3), "c.png": (128, 64, 3)}.items():
        Image.fromarray(rng.integers(0, 255, shape, np.uint8)).save(tmp_path / name)
    encoder, traces = Encoder(tmp_path / "model", images=tmp_path), []
    for names in (["a.png"], ["b.png"], ["c.png", "a.png"], []):
        content = [*({"type": "image", "image": name} for name in names), {"type": "text", "text": "Colour?"}]
        prompt = Prompt([{"role": "user", "content": content if names else "Colour?"}])
        for encoded_trace in encoder.encode(
            [prompt] * 2, RESPONSES, [[11, 22, len(text)] for text in RESPONSES]
        ):
            traces.append(
                TokenizedTrace(
                    encoded_trace.tokens,
                    encoded_trace.n_prompt,
                    np.array(encoded_trace.token_ends),
                    tuple(encoded_trace.images),
                )
            )
    reference_model = load_model(tmp_path / "model", torch.float32, device)
    expected = [compute_reference_scores(reference_model, trace, encoder.image_inputs) for trace in traces]
    assert abs(expected[0].logp - expected[2].logp).max() > 1e-3

    encoded_images = []

    def image_inputs(names):
        encoded_images.append(names)
        return encoder.image_inputs(names)

    for dtype, check in (("float32", assert_close_in_float32), ("bfloat16", assert_close_in_bfloat16)):
        scorer = Scorer(tmp_path / "model", dtype, image_inputs, traces[0], device)
        assert scorer.backend.description.startswith("packed")
        encoded_images.clear()
        check(scorer.score_traces(traces), expected)
        assert sorted(encoded_images) == [("a.png",), ("b.png",), ("c.png", "a.png")]
