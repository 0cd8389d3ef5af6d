"""Serves the driver's files to Ray's workers. It is a separate module so that its process does not import PyTorch."""

from collections import Counter
from pathlib import Path

import pyarrow as pa

from stepsift.scoring.shards import Shards

CHUNK_BYTES = 64 << 20
MAX_ATTEMPTS = 5
"""A shard on which this many workers die is taken to be the cause."""


class DriverFileServer:
    """An actor on the driver's node that reads its files on request, so that no process holds the pool."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._request_counts: Counter[int] = Counter()

    def read_shard(self, index: int) -> pa.Table | None:
        """Return the shard, or None after `MAX_ATTEMPTS` requests for it. Ray Data would retry it indefinitely."""
        self._request_counts[index] += 1
        if self._request_counts[index] > MAX_ATTEMPTS:
            return None
        return self._shards[index]

    def list_files(self, directory: Path) -> list[str]:
        return [path.name for path in directory.iterdir() if path.is_file()]

    def read_chunk(self, path: Path, offset: int) -> bytes:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(CHUNK_BYTES)
