"""GRACE's cosines as its paper defines them: between gradients of all parameters, one backward pass per segment."""

from typing import Any

import numpy as np
import torch

from stepsift.modeling.backbone import build_model_inputs
from stepsift.modeling.tokenized_trace import ImageInputs, TokenizedTrace


def compute_exact_alignments(
    model: Any, trace: TokenizedTrace, image_inputs: ImageInputs | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return `a_ans` and `a_hist` in the layout of `TokenScores`. Only three gradients are held at a time."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    inputs = build_model_inputs(model, trace.inputs[None], trace.images, image_inputs)
    logits = model(**inputs, use_cache=False).logits[0, trace.n_prompt - 1 :]
    targets = torch.tensor(trace.targets, dtype=torch.long, device=model.device)
    losses = torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")

    def compute_direction(segment: int) -> list[torch.Tensor]:
        loss = losses[trace.segment_starts[segment] : trace.segment_ends[segment]].mean()
        gradient = list(torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True))
        norm = _dot(gradient, gradient) ** 0.5 or 1.0
        return [tensor.float() / norm for tensor in gradient]

    a_ans, a_hist = np.full((2, len(trace.segment_ends)), np.nan)
    answer = compute_direction(-1)
    history = [torch.zeros_like(tensor) for tensor in answer]
    for segment in range(len(a_ans) - 1):
        step = compute_direction(segment)
        a_ans[segment] = _dot(step, answer)
        if segment:
            a_hist[segment] = _dot(step, history) / (_dot(history, history) ** 0.5 or 1.0)
        for total, tensor in zip(history, step, strict=True):
            total += tensor
    return a_ans, a_hist


def _dot(left: list[torch.Tensor], right: list[torch.Tensor]) -> float:
    return sum(float((a.float() * b.float()).sum()) for a, b in zip(left, right, strict=True))
