"""The state of one request during generation, and the choice of its next token."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

from stepsift.evaluation.generation.request import Request


@dataclass
class GenerationState:
    request: Request
    stop_ids: frozenset[int]
    tokens: list[int] = field(default_factory=list)
    has_stopped: bool = False

    @property
    def prompt(self) -> tuple[int, ...]:
        return self.request.prompt_tokens

    @cached_property
    def images(self) -> tuple[str, ...]:
        return tuple(self.request.prompt.images)

    @property
    def max_length(self) -> int:
        return len(self.prompt) + self.request.max_new_tokens

    @property
    def is_done(self) -> bool:
        return self.has_stopped or len(self.tokens) >= self.request.max_new_tokens

    @cached_property
    def random(self) -> np.random.Generator:
        """A generator for this request alone, so that its samples do not depend on the rest of the batch."""
        return np.random.default_rng(self.request.seed % 2**64)


def append_next_tokens(states: list[GenerationState], logits: torch.Tensor) -> list[int]:
    """Choose each state's next token from `logits` [states, vocabulary], append it, and return the tokens."""
    # NumPy's argmax is many times faster than PyTorch's on a CPU.
    greedy_tokens = logits.argmax(dim=1) if logits.is_cuda else logits.float().numpy().argmax(axis=1)
    tokens: list[int] = greedy_tokens.tolist()
    if sampled_indices := [index for index, state in enumerate(states) if state.request.temperature > 0]:
        sampled_tokens = _sample_tokens([states[index] for index in sampled_indices], logits[sampled_indices])
        for index, token in zip(sampled_indices, sampled_tokens, strict=True):
            tokens[index] = token
    for state, token in zip(states, tokens, strict=True):
        if token in state.stop_ids:
            state.has_stopped = True
        else:
            state.tokens.append(token)
    return tokens


def _sample_tokens(states: list[GenerationState], logits: torch.Tensor) -> list[int]:
    """Sample from the nucleus without sorting: after a token outside it, resample among more probable ones."""
    parameters = [(state.request.temperature, state.request.top_p) for state in states]
    temperature, top_p = torch.tensor(parameters, device=logits.device).T
    probabilities = (logits.float() / temperature[:, None]).softmax(dim=1)
    tokens = torch.zeros(len(states), dtype=torch.long, device=logits.device)
    pending = torch.arange(len(states), device=logits.device)
    while len(pending):
        cumulative = probabilities.cumsum(dim=1)
        uniforms = [[1 - states[index].random.random()] for index in pending.tolist()]
        thresholds = torch.tensor(uniforms, device=logits.device) * cumulative[:, -1:]
        sampled = torch.searchsorted(cumulative, thresholds).clamp_(max=probabilities.shape[1] - 1)
        tokens[pending] = sampled[:, 0]
        probabilities = probabilities * (probabilities > probabilities.gather(1, sampled))
        higher_probability, nucleus = probabilities.sum(dim=1), top_p[pending]
        is_outside = (higher_probability >= nucleus) & (higher_probability > 0) & (nucleus < 1)
        probabilities, pending = probabilities[is_outside], pending[is_outside]
    return list(tokens.tolist())
