"""What a scoring worker needs to load its model, and the interface of the executors that run workers."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import pyarrow as pa
import pyarrow.compute as pc

from stepsift.modeling.tokenized_trace import TokenizedTrace
from stepsift.scoring.shards import Shards
from stepsift.scoring.signals import build_tokenized_traces


@dataclass(frozen=True)
class ScoringJob:
    model_directory: Path
    dtype: str
    image_directory: Path
    image_probe: TokenizedTrace | None = None
    """A trace with images for the self-check. Required if any trace has images."""
    window: int | None = None
    """The window of `local_lp`, or None if it is not computed."""
    attention: str = "auto"


class Executor(Protocol):
    on_gpu: bool

    def resolve_dtype(self, setting: str) -> str:
        """Return the dtype that the value `setting` of `score.dtype` means on the workers."""

    def get_library_versions(self) -> str:
        """Return `signals.get_library_versions` of the workers."""

    def score_shards(self, job: ScoringJob, shards: Shards) -> Generator[tuple[str, pa.Table]]:
        """Yield the backend's description and the signals of each shard, in order of completion."""


def find_image_probe(spans: Iterable[pa.Table]) -> TokenizedTrace | None:
    """Return the shortest trace with images in the first table that has any."""
    for table in spans:
        with_images = table.filter(pc.greater(pc.list_value_length(table["images"]), 0))
        if len(with_images):
            return min(build_tokenized_traces(with_images), key=lambda trace: len(trace.tokens))
    return None
