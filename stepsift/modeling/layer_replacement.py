"""Replaces a model's common layers with fused equivalents.

A replacement is kept only if it matches the original layer on random input, so a model family with its own
variant of a layer keeps its own code.
"""

import inspect
import logging
import sys
from collections.abc import Callable
from typing import Any

import torch

from stepsift.modeling.attention.interface import current_attention
from stepsift.modeling.kernels import dispatch
from stepsift.modeling.kernels.linear import build_linear, is_packable
from stepsift.modeling.self_check import require_close, run_self_check

# Bounds the memory for a long trace. Smaller chunks are slower, since each reads all the weights.
_MLP_CHUNK_SIZE = 2048


class RmsNorm(torch.nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.weight = layer.weight
        self._epsilon = layer.variance_epsilon if hasattr(layer, "variance_epsilon") else layer.eps
        # Some families multiply by the weight, and others by one plus the weight.
        self._gain = layer(torch.full(layer.weight.shape, 1e4, device=layer.weight.device)).float()

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        rows = hidden.reshape(-1, len(self._gain)).contiguous()
        return dispatch.apply_rms_norm(rows, self._gain, self._epsilon).view(hidden.shape)


class GatedMlp(torch.nn.Module):
    """down(silu(gate(x)) · up(x)), with the activation and the product applied by the linear layers."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.gate, self.up, self.down = (
            build_linear(linear.weight, linear.bias)
            for linear in (layer.gate_proj, layer.up_proj, layer.down_proj)
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return _apply_in_chunks(
            lambda rows: self.down(self.up.forward_and_multiply(rows, self.gate(rows, "swish"))), hidden
        )


class GpuGatedMlp(torch.nn.Module):
    """down(silu(gate(x)) · up(x)), with one Triton kernel for the activation and the product."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.gate, self.up, self.down = layer.gate_proj, layer.up_proj, layer.down_proj

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.down(dispatch.load_gpu_kernels().apply_silu_gate(self.gate(hidden), self.up(hidden)))


class GeluMlp(torch.nn.Module):
    """down(gelu(up(x))), as in most vision encoders, with the activation applied by the linear layer."""

    def __init__(self, up: Any, down: Any) -> None:
        super().__init__()
        self.up, self.down = (build_linear(linear.weight, linear.bias) for linear in (up, down))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return _apply_in_chunks(lambda rows: self.down(self.up(rows, "gelu", "tanh")), hidden)


def _apply_in_chunks(mlp: Callable[[torch.Tensor], torch.Tensor], hidden: torch.Tensor) -> torch.Tensor:
    rows = hidden.flatten(0, -2)
    if len(rows) <= 2 * _MLP_CHUNK_SIZE:
        return mlp(hidden)
    return torch.cat([mlp(chunk) for chunk in rows.split(_MLP_CHUNK_SIZE)]).unflatten(0, hidden.shape[:-1])


@torch.no_grad()
def replace_layers(backbone: torch.nn.Module) -> None:
    """Replace the linear layers, MLPs, RMS norms and rotary embeddings of `backbone`, in place, for inference."""
    is_equivalent: dict[type, bool] = {torch.nn.Linear: True}

    def replace_children(parent: torch.nn.Module) -> None:
        for name, layer in list(parent.named_children()):
            fused, input_size = _build_fused_layer(layer)
            if fused is not None and type(layer) not in is_equivalent:
                probe = _generate_noise(1, 16, input_size).to(next(layer.parameters()))
                is_equivalent[type(layer)] = _check_equivalence(type(layer).__name__, layer, fused, probe)
            if fused is not None and is_equivalent[type(layer)]:
                setattr(parent, name, fused)
            else:
                replace_children(layer)

    if dispatch.has_kernels(weight := next(backbone.parameters())):
        for module_name in {type(layer).__module__ for layer in backbone.modules()}:
            _patch_rotary(sys.modules[module_name], weight)
    replace_children(backbone)


def _build_fused_layer(layer: Any) -> tuple[torch.nn.Module | None, int]:
    """Return a candidate to replace `layer`, if there is one, and the size of its input."""
    if len(inspect.signature(layer.forward).parameters) != 1:
        return None, 0
    if type(layer) is torch.nn.Linear and is_packable(layer.weight):
        return build_linear(layer.weight, layer.bias), layer.in_features
    children = dict(layer.named_children())
    is_gated = children.keys() == {"gate_proj", "up_proj", "down_proj", "act_fn"}
    if is_gated and "SiLU" in type(layer.act_fn).__name__ and type(layer.up_proj) is torch.nn.Linear:
        if is_packable(weight := layer.up_proj.weight):
            return GatedMlp(layer), layer.up_proj.in_features
        if weight.is_cuda and dispatch.has_kernels(weight):
            return GpuGatedMlp(layer), layer.up_proj.in_features
    linears = [
        child for child in children.values() if type(child) is torch.nn.Linear and is_packable(child.weight)
    ]
    if (len(children), len(linears)) == (3, 2) and any(map(_is_tanh_gelu, children.values())):
        return GeluMlp(*linears), linears[0].in_features
    is_norm = type(layer).__name__.endswith("RMSNorm") and {"variance_epsilon", "eps"} & vars(layer).keys()
    if (
        is_norm
        and getattr(getattr(layer, "weight", None), "ndim", 0) == 1
        and dispatch.has_kernels(layer.weight)
    ):
        return RmsNorm(layer), len(layer.weight)
    return None, 0


def _is_tanh_gelu(layer: torch.nn.Module) -> bool:
    """The variants of GELU differ by less than the tolerance of `_check_equivalence`."""
    values = torch.linspace(-4, 4, 33)
    expected = torch.nn.functional.gelu(values, approximate="tanh")
    return "GELU" in type(layer).__name__ and torch.allclose(layer(values), expected, atol=1e-6)


def _patch_rotary(module: Any, weight: torch.Tensor) -> None:
    """Replace `apply_rotary_pos_emb` in a transformers module, for the device and the dtype of `weight`.

    All models of a family share that function, so the replacement calls the original except when scoring a pack.
    """
    original = vars(module).get("apply_rotary_pos_emb")
    if original is None or getattr(original, "__module__", None) == __name__:
        return

    def apply_rotary(*arguments: Any, **options: Any) -> Any:
        is_scoring = current_attention.get(None) and not torch.is_grad_enabled()
        is_fusable = is_scoring and len(arguments) == 4 and not options and _can_fuse_rotary(*arguments)
        return (_apply_fused_rotary if is_fusable else original)(*arguments, **options)

    probes = [_generate_noise(*shape).to(weight) for shape in [(1, 2, 16, 8)] * 2 + [(1, 16, 8)] * 2]
    if _check_equivalence(
        "rotary embedding", lambda *x: original(*x)[0], lambda *x: _apply_fused_rotary(*x)[0], *probes
    ):
        module.apply_rotary_pos_emb = apply_rotary


def _can_fuse_rotary(query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> bool:
    return dispatch.has_kernels(query) and cos.dtype == query.dtype and cos.shape == (1, *query.shape[2:])


def _apply_fused_rotary(
    query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> list[torch.Tensor]:
    rotated = (dispatch.apply_rotary(states[0].transpose(0, 1), cos[0], sin[0]) for states in (query, key))
    return [states.transpose(0, 1)[None] for states in rotated]


def _generate_noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _check_equivalence(
    name: str, original: Callable[..., Any], fused: Callable[..., Any], *inputs: torch.Tensor
) -> bool:
    def check() -> None:
        expected = original(*inputs).float()
        # The outputs are normalized, since those of a small layer can lie below the check's absolute tolerance.
        scale = expected.square().mean().sqrt().clamp(min=1e-30)
        require_close("its output", fused(*inputs).float() / scale, expected / scale, 0.02, scale=1.0)

    # Many families have a variant of their own, so a mismatch is routine.
    return run_self_check(f"the fused {name}", check, logging.DEBUG)
