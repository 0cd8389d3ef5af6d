"""The reference implementation of scoring: one trace per call, the model's own logits, and autograd.

The fast paths are tested against it, and checked against it whenever a model is loaded.
"""

from typing import Any

import numpy as np
import torch

from stepsift.modeling.backbone import build_model_inputs
from stepsift.modeling.tokenized_trace import ImageInputs, TokenizedTrace, TokenScores


def compute_reference_scores(
    model: Any, trace: TokenizedTrace, image_inputs: ImageInputs | None = None
) -> TokenScores:
    """Score `trace` with an unmodified forward pass. This holds the logits of all its tokens in memory."""
    head_inputs: list[torch.Tensor] = []

    def start_autograd(_: torch.nn.Module, arguments: tuple[torch.Tensor, ...]) -> torch.Tensor:
        torch.set_grad_enabled(True)
        head_inputs.append(arguments[0].detach().requires_grad_())
        return head_inputs[0]

    inputs = build_model_inputs(model, trace.inputs[None], trace.images, image_inputs)
    targets = torch.tensor(trace.targets, dtype=torch.long, device=model.device)[:, None]
    first_row = trace.n_prompt - 1
    with model.get_output_embeddings().register_forward_pre_hook(start_autograd), torch.no_grad():
        logits = model(**inputs, use_cache=False).logits[0, first_row:]
        log_probabilities = logits.float().log_softmax(dim=-1)
        logp = log_probabilities.gather(1, targets)[:, 0]
        # A token's loss depends only on its own hidden state, so one backward pass serves all tokens.
        (gradients,) = torch.autograd.grad(-logp.sum(), head_inputs)
    with torch.no_grad():
        probabilities = log_probabilities.exp()
        entropy = torch.special.entr(probabilities).sum(dim=-1)
        rank = 1 + (logits > logits.gather(1, targets)).sum(dim=-1)
        brier = 1 - 2 * logp.exp() + probabilities.square().sum(dim=-1)
        return TokenScores.from_token_values(
            torch.stack([logp, entropy, rank.float(), brier]).cpu().numpy(),
            np.add.reduceat(gradients[0, first_row:-1].float().cpu().numpy(), trace.segment_starts),
            head_inputs[0][0, : trace.n_prompt].float().mean(dim=0).cpu().numpy(),
        )
