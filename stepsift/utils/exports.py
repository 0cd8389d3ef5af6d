"""The record of exported files, kept in a hidden file of the directory that holds them."""

from pathlib import Path

from stepsift.utils.manifest import append_json_line, read_json_lines
from stepsift.utils.storage import compute_file_digest

EXPORTS_FILE = ".stepsift-exports"


def record_export(path: Path) -> None:
    """Record that stepsift wrote the current bytes of `path`."""
    path = path.resolve()
    entry = {"name": path.name, "size": path.stat().st_size, "digest": compute_file_digest(path)}
    append_json_line(entry, path.with_name(EXPORTS_FILE))


def is_export(path: Path) -> bool:
    """Return whether `path` is an export that still has the bytes that stepsift wrote."""
    path = path.resolve()
    if not path.is_file():
        return False
    digests = {
        entry["digest"]
        for entry in read_json_lines(path.with_name(EXPORTS_FILE))
        if entry["name"] == path.name and entry["size"] == path.stat().st_size
    }
    return bool(digests) and compute_file_digest(path) in digests
