"""The fused kernels against the same operations in float32 PyTorch."""

import os
import subprocess
import sys

import pytest
import torch
from transformers.models.siglip.modeling_siglip import SiglipMLP, SiglipVisionConfig

from stepsift.modeling.kernels import dispatch
from stepsift.modeling.kernels.linear import BlasLinear, PackedLinear, is_packable
from stepsift.modeling.layer_replacement import GatedMlp, GeluMlp, GpuGatedMlp, RmsNorm, replace_layers
from stepsift.modeling.lm_head import LmHead
from tests.families import build_tiny_model
from tests.modeling.support import DEVICES, requires_gpu

LINEAR_HEAD = LmHead(torch.empty(0), None)


def generate_noise(*shape, device):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, torch.bfloat16)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("count", "width"), [(1, 8), (77, 128), (5, 2560), (3, 5120)])
def test_rms_norm(count, width, device):
    rows, gain = generate_noise(count, width, device=device), generate_noise(width, device=device).float()
    expected = torch.nn.functional.rms_norm(rows.float(), [width], gain, 0.1)
    torch.testing.assert_close(
        dispatch.apply_rms_norm(rows, gain, 0.1).float(), expected, rtol=5e-3, atol=1e-6
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("heads", "dim"), [(1, 8), (9, 80), (32, 128)])
def test_rotary(heads, dim, device):
    states, (cos, sin) = (
        generate_noise(7, heads, dim, device=device),
        generate_noise(2, 7, dim, device=device),
    )
    first, second = states.float().chunk(2, dim=-1)
    expected = states.float() * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]
    torch.testing.assert_close(
        dispatch.apply_rotary(states, cos, sin).float(), expected, rtol=5e-3, atol=1e-6
    )


@requires_gpu
def test_silu_gate_on_a_gpu():
    gates, values = 10 * generate_noise(2, 7, 1001, device="cuda")
    expected = torch.nn.functional.silu(gates.float()) * values
    torch.testing.assert_close(
        dispatch.load_gpu_kernels().apply_silu_gate(gates, values).float(), expected, rtol=5e-3, atol=1e-6
    )


@requires_gpu
def test_without_a_c_compiler_a_gpu_falls_back_to_pytorch_operations(tmp_path):
    script = "from stepsift.modeling.kernels import dispatch; assert dispatch.load_gpu_kernels() is None"
    environment = os.environ | {"CC": str(tmp_path / "none"), "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, check=True, capture_output=True, text=True
    )
    assert "Not using Triton kernels" in result.stderr


@requires_gpu
def test_the_gpu_kernels_pass_their_self_check():
    assert dispatch.load_gpu_kernels() is not None


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("dtype", "sum_tolerance", "tolerance"), [(torch.bfloat16, 2e-4, 5e-3), (torch.float32, 2e-6, 1e-5)]
)
@pytest.mark.parametrize(("spread", "shift", "width"), [(1, 0, 7), (30, 0, 16384), (3, -100, 333)])
def test_exponentiate_logits(spread, shift, width, dtype, sum_tolerance, tolerance, device):
    torch.manual_seed(0)
    logits = (torch.randn(5, width) * spread + shift).to(device, dtype)
    thresholds = logits[:, 3].float().clone()
    expected_exponentials, expected = dispatch.exponentiate_with_torch(
        logits.float(), thresholds, LINEAR_HEAD
    )
    exponentials, statistics = dispatch.exponentiate_logits(logits, thresholds, LINEAR_HEAD)
    torch.testing.assert_close(statistics, expected, rtol=sum_tolerance, atol=1e-6)
    assert statistics[4].tolist() == expected[4].tolist()
    torch.testing.assert_close(exponentials.float(), expected_exponentials, rtol=tolerance, atol=1e-20)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("value", [float("nan"), -float("nan"), float("inf")])
def test_a_logit_that_is_not_finite_propagates(value, dtype, device):
    logits = torch.zeros(1, 100, dtype=dtype, device=device)
    logits[0, 40] = value
    _, statistics = dispatch.exponentiate_logits(logits, torch.zeros(1, device=device), LINEAR_HEAD)
    assert not statistics.isfinite().all()


def test_masked_softmax():
    torch.manual_seed(0)
    scores = (torch.randn(2, 5, 3, 70) * 20).bfloat16()
    is_masked, expected = torch.rand(5, 40) < 0.5, scores.float()
    dispatch.apply_masked_softmax(expected, is_masked, 0.125)
    dispatch.apply_masked_softmax(scores, is_masked, 0.125)
    torch.testing.assert_close(scores.float(), expected, rtol=5e-3, atol=1e-20)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "mlp_is_fused"), [("llama", True), ("gemma", False)])
def test_only_equivalent_layers_are_replaced(family, mlp_is_fused, device):
    backbone = build_tiny_model(family).to(device, torch.bfloat16).model
    if device.type == "cpu" and not is_packable(backbone.embed_tokens.weight):
        pytest.skip("needs oneDNN with bfloat16")
    replace_layers(backbone)
    assert isinstance(backbone.norm, RmsNorm)
    assert isinstance(backbone.layers[1].mlp, GatedMlp | GpuGatedMlp) == mlp_is_fused


@pytest.mark.parametrize(
    ("activation", "is_fused"),
    [("gelu_pytorch_tanh", True), ("gelu_new", True), ("gelu", False), ("quick_gelu", False)],
)
@torch.no_grad()
def test_a_vision_mlp_keeps_its_gelu_variant(activation, is_fused):
    config = SiglipVisionConfig(hidden_size=24, intermediate_size=40, hidden_act=activation)
    encoder, tiles = (
        torch.nn.Sequential(SiglipMLP(config)),
        3 * generate_noise(5, 1024, 24, device="cpu").float(),
    )
    if not is_packable(encoder[0].fc1.weight):
        pytest.skip("needs oneDNN")
    expected = encoder(tiles)
    replace_layers(encoder)
    assert isinstance(encoder[0], GeluMlp) == is_fused
    torch.testing.assert_close(encoder(tiles), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_sum_rows_by_group(dtype):
    torch.manual_seed(0)
    rows, weights, groups = torch.rand(50, 333).to(dtype), torch.rand(50), torch.randint(5, (50,))
    expected = torch.zeros(8, 333).index_add_(0, groups, rows.float() * weights[:, None])
    sums = dispatch.sum_rows_by_group(rows, weights, groups, 8)
    torch.testing.assert_close(sums.float(), expected, rtol=5e-3, atol=0)


@pytest.mark.parametrize("layer_class", [PackedLinear, BlasLinear])
@torch.no_grad()
def test_linear_layers_apply_their_activation_and_product(layer_class):
    torch.manual_seed(0)
    reference, inputs, factor = torch.nn.Linear(24, 40), torch.randn(5, 24), torch.randn(5, 40)
    if layer_class is PackedLinear and not is_packable(reference.weight):
        pytest.skip("needs oneDNN")
    layer, expected = layer_class(reference.weight, reference.bias), reference(inputs)
    torch.testing.assert_close(layer(inputs), expected)
    torch.testing.assert_close(layer(inputs, "swish"), torch.nn.functional.silu(expected))
    torch.testing.assert_close(
        layer(inputs, "gelu", "tanh"), torch.nn.functional.gelu(expected, approximate="tanh")
    )
    torch.testing.assert_close(layer.forward_and_multiply(inputs, factor), expected * factor)
