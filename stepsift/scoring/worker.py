"""A scoring worker, in this process, in a GPU's process or in a Ray actor. It maps shards to signals."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice

import pyarrow as pa
import torch

from stepsift.modeling.scorer import Scorer
from stepsift.modeling.tokenized_trace import TokenizedTrace, build_windowed_traces
from stepsift.scoring.job import ScoringJob
from stepsift.scoring.signals import build_signal_table, build_tokenized_traces


class ScoringWorker:
    def __init__(self, job: ScoringJob, device: torch.device | None = None) -> None:
        image_inputs = None
        if job.image_probe is not None:
            from stepsift.tokenization.encoder import Encoder

            image_inputs = Encoder(job.model_directory, images=job.image_directory).image_inputs
        self._window = job.window
        self.scorer = Scorer(
            job.model_directory, job.dtype, image_inputs, job.image_probe, device, job.attention
        )
        self.backend_description = self.scorer.backend.description

    def score_shards(self, shards: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Yield the signals of each table of spans, in order."""
        pending: deque[tuple[pa.Table, list[int]]] = deque()

        def iterate_groups() -> Iterator[list[TokenizedTrace]]:
            for shard in shards:
                traces = build_tokenized_traces(shard)
                windows = (
                    [build_windowed_traces(trace, self._window) for trace in traces] if self._window else []
                )
                pending.append((shard, list(map(len, windows))))
                yield [*traces, *chain.from_iterable(windows)]

        for scores in self.scorer.score_groups(iterate_groups()):
            shard, window_counts = pending.popleft()
            remaining = iter(scores[len(shard) :])
            window_scores = [list(islice(remaining, count)) for count in window_counts]
            yield build_signal_table(shard, scores[: len(shard)], window_scores or None)
