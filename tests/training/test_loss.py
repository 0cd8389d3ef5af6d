import numpy as np
import pytest
import torch

from stepsift.modeling.lm_head import LmHead
from stepsift.modeling.loading import get_default_device, load_model
from stepsift.modeling.tokenized_trace import build_tokenized_trace
from stepsift.prompt import Prompt
from stepsift.tokenization.encoder import Encoder
from stepsift.training.cross_entropy import compute_token_losses, compute_weighted_loss
from stepsift.training.loss import ResponseLoss, compute_response_losses
from tests.families import FAMILIES, VOCABULARY_SIZE, build_tiny_model

DEVICE = get_default_device()
# MiniCPM3 scales the head's input, so it needs its own logits.
MINICPM3 = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 8,
    "dim_model_base": 8,
}


def build_traces(*lengths):
    """Build traces with a common prefix, like that of a system prompt."""
    generator = np.random.default_rng(1)
    return [
        build_tokenized_trace(np.append([9, 8, 7], generator.integers(VOCABULARY_SIZE, size=n - 3)), 5)
        for n in lengths
    ]


def compute_reference_loss(model, trace):
    tokens = torch.tensor(trace.tokens, dtype=torch.long, device=DEVICE)
    logits = model(tokens[None, :-1], use_cache=False).logits[0, trace.n_prompt - 1 :]
    return torch.nn.functional.cross_entropy(logits, tokens[trace.n_prompt :], reduction="sum")


def compute_loss_and_gradient(model, losses):
    model.zero_grad()
    total = 0
    for loss in losses:
        loss.backward()
        total += loss.item()
    return total, torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def assert_reference_gradient(loss, batch, tolerance=1e-4, autocast=False):
    expected, expected_gradient = compute_loss_and_gradient(
        loss.model, (compute_reference_loss(loss.model, trace) for trace in batch)
    )
    forward = torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast)(loss)
    passes = [[batch[index] for index in indices] for indices in loss.plan_passes(batch, 1000)]
    actual, actual_gradient = compute_loss_and_gradient(
        loss.model, (forward(traces, 1.0) for traces in passes)
    )
    assert actual == pytest.approx(expected, rel=tolerance)
    assert (actual_gradient - expected_gradient).norm() < tolerance * expected_gradient.norm()
    return len(passes)


@pytest.mark.parametrize("family", [*FAMILIES, "minicpm3", "mamba"])
def test_every_family_gets_the_gradient_of_its_own_forward_pass(family):
    model = build_tiny_model(family, **MINICPM3 if family == "minicpm3" else {}).to(DEVICE)
    passes = assert_reference_gradient(ResponseLoss(model), build_traces(12, 70, 7, 30))
    assert passes == {"qwen3_5_text": 4, "minicpm3": 4, "mamba": 4, "phi3": 2}.get(family, 1)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_long_traces_get_the_same_gradient_with_activation_checkpointing(family):
    loss = ResponseLoss(build_tiny_model(family).to(DEVICE)).train()
    loss.set_activation_checkpointing(True)
    assert_reference_gradient(loss, build_traces(600, 30))


def test_bfloat16_products_stay_close():
    assert_reference_gradient(
        ResponseLoss(build_tiny_model("llama").to(DEVICE)),
        build_traces(12, 40, 70),
        tolerance=0.05,
        autocast=True,
    )


def test_repeated_and_nested_traces_each_count():
    (trace,) = build_traces(20)
    assert_reference_gradient(
        ResponseLoss(build_tiny_model("llama").to(DEVICE)),
        [trace, trace, build_tokenized_trace(trace.tokens[:12], 5)],
    )


def test_the_head_over_many_chunks_equals_autograd():
    torch.manual_seed(0)
    hidden, weight, bias = (
        torch.randn(*shape, requires_grad=True) for shape in ((1100, 8), (1300, 8), (1300,))
    )
    targets, token_weights, head = (
        torch.randint(1300, (1100,)),
        torch.rand(1100),
        LmHead(weight, bias, 0.5, 3.0),
    )
    reference = torch.nn.functional.cross_entropy(
        head.transform(hidden @ weight.T + bias), targets, reduction="none"
    )
    torch.testing.assert_close(compute_token_losses(hidden.detach(), targets, head), reference)
    actual = torch.autograd.grad(
        2 * compute_weighted_loss(hidden, targets, token_weights, head), (hidden, weight, bias)
    )
    expected = torch.autograd.grad(2 * (reference * token_weights).sum(), (hidden, weight, bias))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_no_logits_are_saved_for_the_backward_pass():
    saved_shapes = []
    loss = ResponseLoss(build_tiny_model("llama").to(DEVICE))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved_shapes.append(tensor.shape), lambda _: None
    ):
        loss(build_traces(100), 1.0)
    assert saved_shapes
    assert not any(VOCABULARY_SIZE in shape for shape in saved_shapes)


def test_mean_response_losses_keep_the_input_order(byte_model):
    model, encoder = load_model(byte_model, torch.float32, DEVICE), Encoder(byte_model)
    encoded = encoder.encode(
        [Prompt.from_question(text) for text in "bca"], ["Short.", "Rather longer.", "x"]
    )
    expected = [
        compute_reference_loss(model, trace).item() / (len(trace.tokens) - trace.n_prompt)
        for trace in encoded
    ]
    assert compute_response_losses(model, encoder, encoded) == pytest.approx(expected, abs=1e-4)
    assert compute_response_losses(model, encoder, []) == []
