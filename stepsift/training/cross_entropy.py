"""Cross-entropy from hidden states, with the logits of one chunk of tokens in memory at a time.

PyTorch's `linear_cross_entropy` cannot replace this: it has no soft cap, which the Gemma models need.
"""

from typing import Any, NamedTuple

import torch

from stepsift.modeling.lm_head import LmHead

TOKEN_CHUNK_SIZE = 1024
_CPU_TILE_SIZE = 1024
"""Vocabulary entries per tile on a CPU, where a tile's logits should stay in the cache."""


def compute_token_losses(hidden: torch.Tensor, targets: torch.Tensor, head: LmHead) -> torch.Tensor:
    """Return the loss of each row of `hidden` [tokens, hidden], without gradients."""
    tiled_head = _TiledHead(head, hidden.device)
    chunks = zip(hidden.split(TOKEN_CHUNK_SIZE), targets.split(TOKEN_CHUNK_SIZE), strict=True)
    return torch.cat([tiled_head.forward(*chunk)[0] for chunk in chunks])


def compute_weighted_loss(
    hidden: torch.Tensor, targets: torch.Tensor, token_weights: torch.Tensor, head: LmHead
) -> torch.Tensor:
    """Return the differentiable sum of the token losses, each multiplied by its entry in `token_weights`."""
    loss: torch.Tensor = _WeightedLoss.apply(hidden, head.weight, head.bias, targets, token_weights, head)
    return loss


class _TileSoftmax(NamedTuple):
    """What the gradient needs of one tile's logits."""

    exp_logits: torch.Tensor
    """exp(logits - max_logit), [tokens, tile]."""
    max_logit: torch.Tensor
    slope: torch.Tensor | float
    """The derivative of the head's transform."""


class _TiledHead:
    """The head's weights, split along the vocabulary and cast to the dtype of the matrix products."""

    def __init__(self, head: LmHead, device: torch.device) -> None:
        self._head = head
        autocast = torch.is_autocast_enabled(device.type)
        self.dtype = torch.get_autocast_dtype(device.type) if autocast else head.weight.dtype
        self.tile_size = len(head.weight) if device.type == "cuda" else _CPU_TILE_SIZE
        self.weights = head.weight.detach().to(self.dtype).split(self.tile_size)
        self._biases = (
            [None] * len(self.weights)
            if head.bias is None
            else head.bias.detach().to(self.dtype).split(self.tile_size)
        )

    def forward(
        self, hidden: torch.Tensor, targets: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, list[_TileSoftmax]]:
        """Return the losses [tokens], the log-sum-exp of the logits [tokens, 1] and each tile's softmax terms."""
        hidden = hidden.to(self.dtype)
        target_columns = (targets % self.tile_size)[:, None]
        tiles, tile_totals, target_logits = [], [], []
        for weight, bias in zip(self.weights, self._biases, strict=True):
            logits = self._head.transform(torch.nn.functional.linear(hidden, weight, bias).float())
            target_logits.append(logits.gather(1, target_columns.clamp(max=len(weight) - 1)))
            max_logit, slope = logits.amax(dim=1, keepdim=True), self._head.compute_derivative(logits)
            tiles.append(_TileSoftmax(logits.sub_(max_logit).exp_(), max_logit, slope))
            tile_totals.append(tiles[-1].exp_logits.sum(dim=1, keepdim=True).log_() + max_logit)
        total = torch.cat(tile_totals, dim=1).logsumexp(dim=1, keepdim=True)
        target_logit = torch.cat(target_logits, dim=1).gather(1, (targets // self.tile_size)[:, None])
        return (total - target_logit)[:, 0], total, tiles


class _WeightedLoss(torch.autograd.Function):
    """Computes the gradients in the forward pass, so logits are neither saved nor computed twice."""

    @staticmethod
    def forward(
        context: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        token_weights: torch.Tensor,
        head: LmHead,
    ) -> torch.Tensor:
        tiled_head = _TiledHead(head, hidden.device)
        tile_size = tiled_head.tile_size
        hidden_gradient, weight_gradient, bias_gradient = context.gradients = [
            torch.zeros_like(tensor, dtype=torch.float32) if tensor is not None and needed else None
            for tensor, needed in zip((hidden, weight, bias), context.needs_input_grad, strict=False)
        ]
        loss = hidden.new_zeros((), dtype=torch.float32)
        for start in range(0, len(hidden), TOKEN_CHUNK_SIZE):
            rows = slice(start, start + TOKEN_CHUNK_SIZE)
            states, row_weights = hidden[rows].to(tiled_head.dtype), token_weights[rows, None]
            losses, total, tiles = tiled_head.forward(states, targets[rows])
            loss += (losses * row_weights[:, 0]).sum()
            target_tiles, target_columns = targets[rows, None] // tile_size, targets[rows, None] % tile_size
            for index, tile_weight in enumerate(tiled_head.weights):
                errors, max_logit, slope = tiles.pop(0)
                errors.mul_((max_logit - total).exp_() * row_weights)
                errors.scatter_add_(
                    1, target_columns.clamp(max=len(tile_weight) - 1), (target_tiles == index) * -row_weights
                )
                errors = (errors if head.is_plain else errors.mul_(slope)).to(tiled_head.dtype)
                columns = slice(index * tile_size, (index + 1) * tile_size)
                if hidden_gradient is not None:
                    hidden_gradient[rows] += errors @ tile_weight
                if weight_gradient is not None:
                    weight_gradient[columns] += errors.T @ states
                if bias_gradient is not None:
                    bias_gradient[columns] += errors.sum(dim=0)
        return loss

    @staticmethod
    def backward(context: Any, factor: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        return (
            *(None if gradient is None else gradient.mul_(factor) for gradient in gradients),
            None,
            None,
            None,
        )
