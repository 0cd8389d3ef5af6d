"""A model's LM head as a matrix and an element-wise function, so that it can run in tiles."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class LmHead:
    """logits = cap · tanh(scale · (h Wᵀ + bias) / cap), or without the tanh if `cap` is None."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    scale: float = 1.0
    cap: float | None = None

    def transform(self, logits: torch.Tensor) -> torch.Tensor:
        """Apply the scale and the soft cap to the output of the linear layer."""
        if self.cap is not None:
            return self.cap * torch.tanh(logits * (self.scale / self.cap))
        return logits if self.scale == 1 else logits * self.scale

    def compute_derivative(self, transformed: torch.Tensor) -> torch.Tensor | float:
        """Return the derivative of `transform`, given its result."""
        return self.scale if self.cap is None else self.scale * (1 - (transformed / self.cap) ** 2)

    @property
    def is_plain(self) -> bool:
        return self.cap is None and self.scale == 1

    @classmethod
    def from_model(cls, model: Any, device: torch.device) -> LmHead | None:
        """Detect the scale and the cap of `model`'s logits. Return None if it applies any other function.

        Model families name these parameters differently, so this passes probe logits through the model's own
        code instead of reading its configuration.
        """
        layer = model.get_output_embeddings()
        if type(layer) is not torch.nn.Linear:
            return None
        small, large = 2.0**-12, 2.0**20
        probe = torch.linspace(-60, 60, layer.out_features, device=device)
        probe[:2] = torch.tensor([small, large])
        with layer.register_forward_hook(lambda *_: probe.clone()[None, None]), torch.no_grad():
            input_ids = torch.zeros(1, 1, dtype=torch.long, device=device)
            logits = model(input_ids=input_ids, use_cache=False).logits[0, 0].float()
        if logits.shape != probe.shape:
            return None
        scale, max_logit = float(logits[0]) / small, float(logits[1])
        head = cls(layer.weight, layer.bias, scale, max_logit if 0 < max_logit < scale * large / 2 else None)
        return head if torch.allclose(head.transform(probe), logits, rtol=1e-4, atol=1e-5) else None
