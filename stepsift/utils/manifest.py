"""The list of the files that stepsift wrote in a workspace or a score directory."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

# Temporary files of `atomic_write` and of DVC's checkout, and the metadata files of file managers.
_DISPOSABLE_NAME = re.compile(r"\..+\.(?:draft|previous)|.*\.[\w-]{22}\.tmp|\.DS_Store|Thumbs\.db")


def iterate_files(path: Path) -> Iterator[Path]:
    """Yield every file that deleting `path` would delete. A symbolic link counts as a file."""
    if path.is_dir() and not path.is_symlink():
        for child in sorted(path.iterdir()):
            if not _DISPOSABLE_NAME.fullmatch(child.name):
                yield from iterate_files(child)
    elif os.path.lexists(path):
        yield path


def append_json_line(value: Any, path: Path) -> None:
    """Append one line in one system call, so that concurrent writers need no lock."""
    with path.open("ab", buffering=0) as file:
        # The leading newline terminates a line that a full disk truncated.
        file.write(b"\n" + json.dumps(value).encode())


def read_json_lines(path: Path) -> list[Any]:
    """Read the complete lines that `append_json_line` wrote. A missing file has none."""
    values = []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with suppress(ValueError):
            values.append(json.loads(line))
    return values


@dataclass(frozen=True)
class Manifest:
    """A set of file paths. `atomic_write` adds each output before it appears."""

    root: Path

    @classmethod
    def find(cls, path: Path) -> Manifest | None:
        """Return the nearest manifest above `path`. Hidden directories hold state, which is not listed."""
        for directory in path.absolute().parents:
            if (manifest := cls(directory)).path.is_file():
                return manifest
            if directory.name.startswith("."):
                break
        return None

    @property
    def path(self) -> Path:
        return self.root / ".stepsift" / "manifest.jsonl"

    def add(self, paths: Iterable[Path]) -> None:
        """List `paths`, creating the manifest if it does not exist."""
        names = self._get_names(paths)
        with self._lock():
            append_json_line(names, self.path)

    def prune(self) -> set[Path]:
        """Drop deleted files, whose paths the user is free to take, and return those that remain."""
        if not self.path.exists():
            return set()
        with self._lock():
            names = [name for line in read_json_lines(self.path) for name in line]
            existing = set(filter(os.path.lexists, map(self.root.joinpath, set(names))))
            if len(existing) < len(names):
                temporary_path = self.path.with_suffix(".tmp")
                temporary_path.write_text(json.dumps(self._get_names(existing)), encoding="utf-8")
                temporary_path.replace(self.path)
        return existing

    def _lock(self) -> FileLock:
        """Return the lock that keeps `prune` from discarding what a concurrent stage adds."""
        return FileLock(self.path.with_suffix(".lock"))

    def _get_names(self, paths: Iterable[Path]) -> list[str]:
        root = self.root.absolute()
        return sorted(path.absolute().relative_to(root).as_posix() for path in paths)
