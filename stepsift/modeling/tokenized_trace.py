"""The input and the output of the forward pass for one trace."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

ImageInputs = Callable[[Sequence[str]], dict[str, Any]]
"""Converts the image names of one conversation to the model's pixel inputs."""


@dataclass(frozen=True, slots=True)
class TokenizedTrace:
    tokens: np.ndarray
    """The prompt, the response and one end-of-turn token."""
    n_prompt: int
    segment_ends: np.ndarray
    """The end of each segment, in tokens from the start of the response. The last segment is the answer."""
    images: tuple[str, ...] = ()
    n_context: int = 0
    """The number of tokens at the end of the prompt that are earlier steps, and not part of the question."""

    @property
    def inputs(self) -> np.ndarray:
        return self.tokens[:-1]

    @property
    def targets(self) -> np.ndarray:
        return self.tokens[self.n_prompt :]

    @property
    def segment_starts(self) -> np.ndarray:
        return np.concatenate([[0], self.segment_ends[:-1]])


@dataclass(frozen=True, slots=True)
class TokenScores:
    logp: np.ndarray
    """One entry per response token, like `entropy`, `rank` and `brier`."""
    entropy: np.ndarray
    rank: np.ndarray
    """1 + the number of logits above the target's."""
    brier: np.ndarray
    """1 - 2 p(target) + Σ p²."""
    end_logp: float
    a_ans: np.ndarray
    """One entry per segment, like `a_hist`. NaN where the cosine is undefined."""
    a_hist: np.ndarray
    embedding: np.ndarray
    """The mean final hidden state over the prompt's tokens."""

    @classmethod
    def from_token_values(
        cls, values: np.ndarray, gradients: np.ndarray, embedding: np.ndarray
    ) -> TokenScores:
        """Build the scores of one trace.

        Args:
            values: [4, targets]: log-probability, entropy, rank and Brier score. The end-of-turn token is last.
            gradients: [segments, hidden]: the gradient of each segment's summed loss at the LM head's input.
            embedding: [hidden].
        """
        logp, entropy, rank, brier = values[:, :-1]
        a_ans, a_hist = compute_alignments(gradients)
        return cls(logp, entropy, rank, brier, float(values[0, -1]), a_ans, a_hist, embedding)


def compute_alignments(gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return GRACE's `a_ans` and `a_hist`: each step's cosine with the answer, and with the earlier steps."""
    directions = _normalize_rows(gradients.astype(np.float64))
    steps, answer = directions[:-1], directions[-1]
    a_ans, a_hist = np.full((2, len(directions)), np.nan, np.float32)
    a_ans[:-1] = (steps * answer).sum(axis=1)
    a_hist[1:-1] = (steps[1:] * _normalize_rows(steps.cumsum(axis=0)[:-1])).sum(axis=1)
    return a_ans, a_hist


def _normalize_rows(rows: np.ndarray) -> np.ndarray:
    """Zero rows stay zero, so their cosines are 0."""
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), np.finfo(rows.dtype).tiny)


def build_tokenized_trace(tokens: np.ndarray, n_prompt: int, images: Iterable[str] = ()) -> TokenizedTrace:
    """Build a trace whose whole response is one segment."""
    return TokenizedTrace(tokens, n_prompt, np.array([len(tokens) - n_prompt - 1]), tuple(images))


def build_windowed_traces(trace: TokenizedTrace, window: int) -> list[TokenizedTrace]:
    """Build the inputs of `local_lp`: each segment after the prompt and only the `window` preceding segments.

    The first `window` + 1 segments get no entry, because `trace` itself already scores them in that context.
    """
    prompt, response = trace.tokens[: trace.n_prompt], trace.targets
    starts, ends = trace.segment_starts, trace.segment_ends
    windows = []
    for context_start, start, end in zip(starts[1:], starts[window + 1 :], ends[window + 1 :], strict=False):
        tokens = np.concatenate([prompt, response[context_start:end], response[-1:]])
        n_context = int(start - context_start)
        windows.append(
            TokenizedTrace(tokens, len(prompt) + n_context, np.array([end - start]), trace.images, n_context)
        )
    return windows
