"""Question embeddings: the scorer's, or hashed text where some trace has none."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from stepsift.artifacts import Artifacts
from stepsift.methods.segments import flatten_lists
from stepsift.methods.sketches import embed_texts
from stepsift.prompt import Prompt
from stepsift.utils.storage import list_parts, read_table


class EmbeddingReader:
    """Reads unit-length embeddings by trace id, one part of the pool at a time."""

    def __init__(self, artifacts: Artifacts) -> None:
        self._artifacts = artifacts
        self.is_from_scorer = not any(
            read_table(part, ["high_entropy_sum"])[0].null_count for part in list_parts(artifacts.signals)
        )

    def iterate(self, ids: pd.Series) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield positions in `ids` and the embeddings at those positions."""
        positions = pd.Index(ids)
        for part in list_parts(self._artifacts.traces):
            part_positions = positions.get_indexer(read_table(part, ["id"]).to_pandas()["id"])
            if len(rows := np.flatnonzero(part_positions >= 0)):
                yield part_positions[rows], normalize_rows(self._read_rows(part, rows))

    def read(self, ids: pd.Series) -> np.ndarray:
        """Return the embeddings [ids, dimensions]."""
        embeddings = np.zeros((len(ids), 0), np.float32)
        for positions, rows in self.iterate(ids):
            if not embeddings.size:
                embeddings = np.zeros((len(ids), rows.shape[1]), np.float32)
            embeddings[positions] = rows
        return embeddings

    def _read_rows(self, part: Path, rows: np.ndarray) -> np.ndarray:
        if self.is_from_scorer:
            column = read_table(self._artifacts.signals / part.name, ["embedding"])[0]
            return flatten_lists(column.take(rows)).reshape(len(rows), -1)
        prompts = pc.take(read_table(part, ["prompt"])[0], pa.array(rows)).to_pylist()
        return embed_texts([Prompt.from_json(prompt).question for prompt in prompts])


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Scale each row to unit length. A zero row stays zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def load_embeddings(artifacts: Artifacts, ids: pd.Series) -> np.ndarray:
    """Return the unit-length question embeddings of the traces with these distinct `ids`."""
    return EmbeddingReader(artifacts).read(ids)
