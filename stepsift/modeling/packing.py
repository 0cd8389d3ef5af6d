"""Sequence packing: a batch of traces as one row of tokens, in which every shared prefix occurs once."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stepsift.modeling.tokenized_trace import TokenizedTrace


@dataclass(frozen=True)
class Pack:
    """A prefix tree in depth-first order: token i attends to token j if j <= i < subtree_ends[j]."""

    tokens: np.ndarray
    positions: np.ndarray
    subtree_ends: np.ndarray
    token_indices: list[np.ndarray]
    """For each trace, the indices of its input tokens in `tokens`."""

    @classmethod
    def from_traces(cls, traces: list[TokenizedTrace], multiple: int = 1) -> Pack:
        """Pack `traces`, each sharing its common prefix with the preceding one.

        The length is padded to a multiple of `multiple`. A padding token attends only to itself.
        """
        token_indices: list[np.ndarray] = []
        ends = []
        token_count = 0
        for index, trace in enumerate(traces):
            shared = get_shared_prefix_length(traces[index - 1], trace) if index else 0
            unshared = np.arange(token_count, token_count + len(trace.inputs) - shared)
            token_indices.append(
                np.concatenate([token_indices[-1][:shared], unshared]) if shared else unshared
            )
            token_count += len(unshared)
            ends.append(token_count)
        size = round_up(token_count, multiple)
        tokens, positions = np.zeros((2, size), np.int64)
        subtree_ends = np.arange(1, size + 1)
        for trace, indices, end in zip(traces, token_indices, ends, strict=True):
            tokens[indices] = trace.inputs
            positions[indices] = np.arange(len(indices))
            subtree_ends[indices] = end
        return cls(tokens, positions, subtree_ends, token_indices)

    def get_runs(self) -> tuple[list[np.ndarray], list[int]]:
        """Return the key indices and the query end of each run.

        A run is the contiguous range of tokens that one trace does not share with earlier traces. It starts at
        the end of the preceding run, and its keys are all the tokens of that trace.
        """
        key_indices, query_ends = [], [0]
        for indices in self.token_indices:
            if indices[-1] >= query_ends[-1]:
                key_indices.append(indices)
                query_ends.append(int(indices[-1]) + 1)
        return key_indices, query_ends[1:]


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def get_shared_prefix_length(previous: TokenizedTrace, trace: TokenizedTrace) -> int:
    """Return the number of leading input tokens that two traces share, or 0 if their images differ."""
    if previous.images != trace.images:
        return 0
    length = min(len(previous.inputs), len(trace.inputs))
    differences = np.flatnonzero(previous.tokens[:length] != trace.tokens[:length])
    return int(differences[0]) if len(differences) else length


def plan_packed_batches(
    traces: list[TokenizedTrace], target_tokens: int, max_tokens: int
) -> Iterator[list[int]]:
    """Yield the indices of the traces in each pack. The packs do not depend on the order of `traces`.

    A pack closes at about `target_tokens`, but keeps a question's candidates together up to `max_tokens`. A pack
    with images holds a single question, so that each image is encoded once.
    """
    order = sorted(range(len(traces)), key=lambda i: (traces[i].images, traces[i].tokens.tobytes()))
    batch: list[int] = []
    token_count = 0
    for index in order:
        trace = traces[index]
        shared = 0
        if batch:
            previous = traces[batch[-1]]
            shared = get_shared_prefix_length(previous, trace)
            is_same_question = shared >= trace.n_prompt - trace.n_context - 1
            capacity = (
                max_tokens if is_same_question else 0 if trace.images or previous.images else target_tokens
            )
            if token_count + len(trace.inputs) - shared > capacity:
                yield batch
                batch, token_count, shared = [], 0, 0
        batch.append(index)
        token_count += len(trace.inputs) - shared
    if batch:
        yield batch


def plan_padded_batches(traces: list[TokenizedTrace], target_tokens: int) -> Iterator[list[int]]:
    """Yield indices of traces of similar length, up to `target_tokens` with padding. Image traces go alone."""
    order = sorted(range(len(traces)), key=lambda i: (len(traces[i].tokens), traces[i].tokens.tobytes()))
    batch: list[int] = []
    for index in order:
        if traces[index].images:
            yield [index]
            continue
        if batch and (len(batch) + 1) * len(traces[index].inputs) > target_tokens:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch
