"""A generation request, and its completion."""

from dataclasses import dataclass

from stepsift.prompt import Prompt


@dataclass(frozen=True, slots=True)
class Request:
    key: str
    prompt: Prompt
    prompt_tokens: tuple[int, ...]
    """The encoding of `prompt` that training uses. Every backend generates from it."""
    max_new_tokens: int
    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0
    seed: int = 0


@dataclass(frozen=True, slots=True)
class Completion:
    key: str
    text: str
    n_tokens: int
    """The number of generated tokens, without the stop token."""
    finished: bool
    """False if a limit truncated the response before its stop token."""
