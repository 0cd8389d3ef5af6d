"""A loaded model that scores traces on every core of a CPU, or on one GPU."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stepsift.errors import StepsiftError
from stepsift.modeling.allocator import configure_allocator
from stepsift.modeling.backend_selection import select_backend
from stepsift.modeling.backends import ReferenceBackend
from stepsift.modeling.capabilities import get_max_packed_length, list_layer_configs
from stepsift.modeling.loading import get_default_device, load_model, resolve_dtype
from stepsift.modeling.packing import round_up
from stepsift.modeling.tokenized_trace import ImageInputs, TokenizedTrace, TokenScores

_CPU_BATCH_TOKENS = 2048
_MAX_GPU_BATCH_TOKENS = 32768
# Workers are threads, so that they share the weights. More of them would contend for the GIL.
_MAX_CPU_WORKERS = 16

_SubmittedBatches = list[tuple[list[int], Future[list[TokenScores]]]]


class Scorer:
    """Loads the model in `model_directory`. `select_backend` describes `attention` and the image parameters."""

    def __init__(
        self,
        model_directory: Path,
        dtype: str = "auto",
        image_inputs: ImageInputs | None = None,
        image_probe: TokenizedTrace | None = None,
        device: torch.device | None = None,
        attention: str = "auto",
    ) -> None:
        self._device = device = device or get_default_device()
        self.dtype = resolve_dtype(dtype, device)
        self.backend = select_backend(
            partial(load_model, model_directory, self.dtype, device), image_inputs, image_probe, attention
        )
        self.busy_seconds = 0.0
        """The wall time that the work so far takes if no worker is idle, as in a long run."""
        config = self.backend.model.config.get_text_config()
        if device.type == "cuda":
            # One worker prepares a batch while the other's batch runs.
            self.worker_count = 2
            free_bytes = torch.cuda.mem_get_info(device)[0] // self.worker_count
            self._target_tokens = self._max_tokens = _choose_gpu_batch_tokens(config, self.dtype, free_bytes)
        else:
            # One batch per core is faster than splitting each batch between the cores.
            self.worker_count = min(torch.get_num_threads(), _MAX_CPU_WORKERS)
            self._target_tokens, self._max_tokens = _CPU_BATCH_TOKENS, 4 * _CPU_BATCH_TOKENS
            configure_allocator()
        if isinstance(self.backend, ReferenceBackend):
            # Its hook on the LM head would also intercept the forward passes of other threads.
            self.worker_count = 1
        if (max_length := get_max_packed_length(config)) < math.inf:
            # The model keeps its rotary frequencies as mutable state, which is not thread-safe.
            self.worker_count = 1
            self._target_tokens = min(self._target_tokens, int(max_length))
            self._max_tokens = min(self._max_tokens, int(max_length))

    def score_traces(self, traces: list[TokenizedTrace]) -> list[TokenScores]:
        """Return the scores of `traces`, in their order."""
        (scores,) = self.score_groups([traces])
        return scores

    def score_groups(self, groups: Iterable[list[TokenizedTrace]]) -> Iterator[list[TokenScores]]:
        """Yield the scores of each group, while the workers start on the next.

        A group's batches, and therefore its rounding errors, do not depend on the other groups.
        """
        thread_count = torch.get_num_threads()
        pool = ThreadPoolExecutor(
            self.worker_count,
            initializer=_initialize_thread,
            initargs=(max(1, thread_count // self.worker_count), self._device),
        )
        pending: deque[_SubmittedBatches] = deque()
        try:
            for group in groups:
                pending.append(
                    [
                        (batch, pool.submit(self._time_batch, [group[i] for i in batch]))
                        for batch in self._plan_batches(group)
                    ]
                )
                while len(pending) > 1 and sum(map(len, pending)) - len(pending[0]) >= self.worker_count:
                    yield _collect_scores(pending.popleft())
            yield from map(_collect_scores, pending)
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(thread_count)

    def _plan_batches(self, group: list[TokenizedTrace]) -> list[list[int]]:
        """Longest first, and smaller for a small group, so that the workers finish together."""
        balanced_tokens = sum(len(trace.tokens) for trace in group) // (2 * self.worker_count)
        target_tokens = min(self._target_tokens, round_up(balanced_tokens + 1, 256))
        batches = self.backend.plan_batches(group, target_tokens, self._max_tokens)
        return sorted(batches, key=lambda batch: -sum(len(group[i].targets) for i in batch))

    def _time_batch(self, batch: list[TokenizedTrace]) -> list[TokenScores]:
        start_time = time.perf_counter()
        scores = self._score_batch(batch)
        elapsed_seconds = time.perf_counter() - start_time
        self.busy_seconds += elapsed_seconds / self.worker_count
        return scores

    def _score_batch(self, batch: list[TokenizedTrace]) -> list[TokenScores]:
        """Halve a batch that runs out of memory."""
        try:
            return self.backend.score_batch(batch)
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise StepsiftError(
                    f"A trace of {len(batch[0].tokens):,} tokens does not fit in the GPU's free memory. "
                    "Set model.max_tokens lower, or use a larger GPU."
                ) from None
        # This is outside the handler, whose traceback keeps the failed batch's tensors alive.
        torch.cuda.empty_cache()
        return self._score_batch(batch[: len(batch) // 2]) + self._score_batch(batch[len(batch) // 2 :])


def _initialize_thread(thread_count: int, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.get_num_threads()  # A thread's first call resets its count to the process's, so it must come first.
    torch.set_num_threads(thread_count)


def _collect_scores(submitted: _SubmittedBatches) -> list[TokenScores]:
    scores = {
        index: trace_scores
        for batch, future in submitted
        for index, trace_scores in zip(batch, future.result(), strict=True)
    }
    return [scores[index] for index in range(len(scores))]


def estimate_activation_bytes(config: Any, dtype: torch.dtype) -> int:
    """Return an upper bound on the activation memory of one layer for one token, without gradients."""
    intermediate_sizes = [
        getattr(layer, "intermediate_size", None) or 4 * config.hidden_size
        for layer in list_layer_configs(config)
    ]
    return int(4 * np.max(intermediate_sizes) + 24 * config.hidden_size) * dtype.itemsize


def _choose_gpu_batch_tokens(config: Any, dtype: torch.dtype, free_bytes: int) -> int:
    """A power of two, so that small changes in free memory change neither the batches nor their rounding."""
    head_bytes = 2048 * (config.vocab_size + 8 * 16384) * dtype.itemsize
    capacity = (free_bytes - head_bytes) // estimate_activation_bytes(config, dtype)
    return min(_MAX_GPU_BATCH_TOKENS, 1 << (max(capacity, 512).bit_length() - 1))
