"""A content-keyed cache of the files that a stage computes from one part of a table."""

from collections.abc import Callable
from pathlib import Path

from stepsift.utils.storage import atomic_write, compute_digest, compute_file_digest, remove_path

_CHECKSUM_FILE = "checksum"


class PartCache:
    """A directory with one subdirectory per key. An entry is valid only if it matches its checksum."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._used_keys: set[str] = set()

    def get_entry(self, key: str) -> Path:
        """Return the directory of `key`, valid or not, and exempt it from `prune`."""
        self._used_keys.add(key)
        return self._directory / key

    def is_valid(self, key: str) -> bool:
        """Return whether the entry of `key` is complete and unmodified."""
        entry = self.get_entry(key)
        checksum_path = entry / _CHECKSUM_FILE
        return checksum_path.is_file() and checksum_path.read_bytes() == _compute_checksum(entry)

    def commit(self, key: str) -> None:
        """Mark the files that the caller wrote to `get_entry(key)` as complete."""
        entry = self.get_entry(key)
        (entry / _CHECKSUM_FILE).write_bytes(_compute_checksum(entry))

    def get_or_compute(self, key: str, compute: Callable[[Path], object]) -> Path:
        """Return the entry of `key`. If it is not valid, first call `compute` with an empty directory to fill."""
        entry = self.get_entry(key)
        if not self.is_valid(key):
            with atomic_write(entry) as temporary_path:
                temporary_path.mkdir()
                compute(temporary_path)
            self.commit(key)
        return entry

    def prune(self) -> None:
        """Delete the entries that this instance has not been asked for."""
        for entry in self._directory.glob("*"):
            if entry.name not in self._used_keys:
                remove_path(entry)


def _compute_checksum(entry: Path) -> bytes:
    paths = [path for path in entry.rglob("*") if path.is_file() and path != entry / _CHECKSUM_FILE]
    return compute_digest(
        {path.relative_to(entry).as_posix(): compute_file_digest(path) for path in paths}
    ).encode()
