"""A cache of the digests of input files."""

import time
from contextlib import suppress
from pathlib import Path

import orjson

from stepsift.utils.storage import compute_file_digest, read_json, write_json

# A file can change again within one tick of a coarse clock, so the digest of a newer file is not cached.
_MIN_FILE_AGE_NS = 2_000_000_000


class FileDigestCache:
    """Digests that are computed again only when a file's size, times or inode change."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stored_entries: dict[str, list[str]] = {}
        self._used_entries: dict[str, list[str]] = {}
        with suppress(OSError, orjson.JSONDecodeError, KeyError):
            self._stored_entries = read_json(path)["files"]

    def get_digest(self, path: Path) -> str | None:
        """Return the digest of `path`, or None if it is not a readable file."""
        try:
            if not path.is_file():
                return None
            stat = path.stat()
            stamp = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"
            stored_stamp, digest = self._stored_entries.get(str(path), ("", ""))
            if stored_stamp != stamp:
                digest = compute_file_digest(path)
            if time.time_ns() - stat.st_ctime_ns > _MIN_FILE_AGE_NS:
                self._used_entries[str(path)] = [stamp, digest]
        except OSError:
            return None
        return digest

    def save(self) -> None:
        """Store the digests that this instance was asked for, and drop the others."""
        if self._used_entries != self._stored_entries:
            write_json({"files": self._used_entries}, self._path)
