"""Linear layers for inference on a CPU, which also apply an activation or an element-wise product."""

import torch
from torch.nn.functional import gelu, linear, silu


def is_packable(weight: torch.Tensor) -> bool:
    """Return whether `PackedLinear` supports the device and the dtype of `weight`."""
    return (
        weight.device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and (weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


class PackedLinear(torch.nn.Module):
    """Reorders its weights for oneDNN once, instead of at every call. `activation` and `variant` are oneDNN's."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 1024)
        self.bias = None if bias is None else bias.detach()

    def forward(self, inputs: torch.Tensor, activation: str = "none", variant: str = "") -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, activation, [], variant)

    def forward_and_multiply(self, inputs: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise.binary(inputs, factor, self.weight, self.bias, "mul")


class BlasLinear(torch.nn.Module):
    """The interface of `PackedLinear` on PyTorch's own matrix product."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.weight = weight.detach()
        self.bias = None if bias is None else bias.detach()

    def forward(self, inputs: torch.Tensor, activation: str = "none", variant: str = "") -> torch.Tensor:
        output = linear(inputs, self.weight, self.bias)
        if activation == "swish":
            return silu(output, inplace=True)
        return gelu(output, approximate=variant) if activation == "gelu" else output

    def forward_and_multiply(self, inputs: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
        return linear(inputs, self.weight, self.bias).mul_(factor)


def build_linear(weight: torch.Tensor, bias: torch.Tensor | None) -> PackedLinear | BlasLinear:
    """Return the faster linear layer for inputs of hundreds of rows or more, on any device."""
    # In float32 with AVX2, MKL's product is faster than oneDNN's.
    prefers_blas = (
        weight.dtype == torch.float32
        and torch.backends.cpu.get_cpu_capability() == "AVX2"
        and torch.backends.mkl.is_available()
    )
    return (PackedLinear if is_packable(weight) and not prefers_blas else BlasLinear)(weight, bias)
