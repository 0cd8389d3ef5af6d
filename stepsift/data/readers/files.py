"""Expanding the paths, directories, globs and hf:// URIs of a pool to local files."""

import glob
import logging
import mimetypes
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from stepsift.data.readers import hub
from stepsift.errors import StepsiftError
from stepsift.utils.exports import is_export

logger = logging.getLogger(__name__)

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".lz4": "lz4", ".xz": "xz"}
_DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".feather", ".csv", ".tsv")
_METADATA_NAMES = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_MAX_LOGGED_NAMES = 5


@dataclass(frozen=True)
class PoolFile:
    source: str
    """The path or hf:// URI as the user gave it."""
    path: Path


def get_format_suffix(name: str) -> str:
    """Return the suffix that identifies the format of a file, ignoring a compression suffix."""
    path = PurePosixPath(name.lower())
    return PurePosixPath(path.stem).suffix if path.suffix in COMPRESSIONS else path.suffix


def expand_paths(paths: Sequence[str]) -> list[PoolFile]:
    """Return the distinct data files in `paths`, downloading those on the Hub. stepsift's exports are skipped."""
    if not paths:
        raise StepsiftError("No pool is given. Set pool.paths to its files.")
    files_by_path: dict[Path, PoolFile] = {}
    # A shell expands `pool/*.jsonl` to explicit paths, among which an export is no more intended than in a glob.
    explicit_paths = [path for name in paths if (path := Path(name).expanduser()).is_file()]
    input_directories = {path.parent for path in explicit_paths if not is_export(path)}
    for name in paths:
        if (path := Path(name).expanduser()).is_file():
            files = [PoolFile(name, path)]
            files = _skip_exports(files) if path.parent in input_directories else files
        else:
            files = _expand_hub_uri(name) if hub.is_hub_uri(name) else _skip_exports(_expand_local_path(name))
            if not files:
                raise StepsiftError(
                    f"{name} has no data files. Their suffixes are {', '.join(_DATA_SUFFIXES)}."
                )
        for file in files:
            files_by_path.setdefault(file.path.resolve(), file)
    return list(files_by_path.values())


def list_sources(paths: Sequence[str]) -> list[str]:
    """Return the `source` of each file that `expand_paths` would return, without downloading any."""
    local_paths = [path for path in paths if not hub.is_hub_uri(path)]
    sources = [file.source for file in expand_paths(local_paths)] if local_paths or not paths else []
    for uri in filter(hub.is_hub_uri, paths):
        if not (
            hub_sources := [source for source in hub.list_files(uri) if _is_data_file(PurePosixPath(source))]
        ):
            raise StepsiftError(f"{uri} has no data files. Their suffixes are {', '.join(_DATA_SUFFIXES)}.")
        sources += hub_sources
    return list(dict.fromkeys(sources))


def pin_revision(path: str) -> str:
    """Return an hf:// URI with its revision replaced by a commit, and any other path unchanged."""
    return hub.pin_revision(path) if hub.is_hub_uri(path) else path


def check_output_outside_pool(paths: Sequence[str], output_directory: Path) -> None:
    """Refuse an `output_directory` that is one of the pool's `paths`, whose results a run would read as traces."""
    if any(Path(path).expanduser().resolve() == output_directory.resolve() for path in paths):
        raise StepsiftError(
            f"{output_directory} is the pool's directory. Write the results to another directory."
        )


def _expand_hub_uri(uri: str) -> list[PoolFile]:
    return _select_data_files(uri, [PoolFile(*item) for item in hub.download_files(uri)])


def _expand_local_path(name: str) -> list[PoolFile]:
    path = Path(name).expanduser()
    if _is_results_directory(path):
        raise StepsiftError(f"{name} holds stepsift's results. Name the pool's own files or directory.")
    matches = [path] if path.is_dir() else list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        raise StepsiftError(f"{name} does not exist, and no file matches it as a pattern.")
    # A wildcard can match results, as data/* matches data/scores. Directories that a pattern names are intended.
    matched_paths = {parent for match in matches for parent in (match, *match.parents)} - {
        path,
        *path.parents,
    }
    results_directories = set(filter(_is_results_directory, matched_paths))
    matches = [match for match in matches if results_directories.isdisjoint((match, *match.parents))]
    files = {file for match in matches for file in (_walk_directory(match) if match.is_dir() else [match])}
    return _select_data_files(name, [PoolFile(str(file), file) for file in sorted(files)])


def _walk_directory(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory`, following symbolic links and visiting each directory once."""
    visited = set()
    for parent, subdirectories, file_names in os.walk(directory, followlinks=True):
        if (resolved := Path(parent).resolve()) in visited:
            subdirectories.clear()
            continue
        visited.add(resolved)
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if name[0] != "." and not _is_results_directory(Path(parent, name))
        )
        yield from (Path(parent, name) for name in file_names)


def _is_results_directory(directory: Path) -> bool:
    """Detect a workspace, a score directory or a restored run. Other programs also write a params.yaml."""
    markers = (".stepsift", ".cache/locks", "sources.json")
    return (directory / "params.yaml").exists() and any((directory / marker).exists() for marker in markers)


def _select_data_files(pool_path: str, files: list[PoolFile]) -> list[PoolFile]:
    """Return the data files, and warn of any other file that is not an image, documentation or metadata."""
    unread = [file for file in files if not _is_data_file(file.path) and not _is_auxiliary_file(file.path)]
    if unread:
        logger.warning(f"Not reading files of unsupported formats in {pool_path}: {_format_sources(unread)}.")
    return [file for file in files if _is_data_file(file.path)]


def _is_data_file(path: PurePosixPath | Path) -> bool:
    return get_format_suffix(path.name) in _DATA_SUFFIXES and not _is_auxiliary_file(path)


def _is_auxiliary_file(path: PurePosixPath | Path) -> bool:
    name = path.name.lower()
    return (
        name in _METADATA_NAMES
        or name.startswith((".", "~$"))
        or name.removesuffix(".md").removesuffix(".txt") in ("readme", "license")
        or (name.startswith("cache-") and name.endswith(".arrow"))  # The results of `datasets.Dataset.map`
        or (mimetypes.guess_file_type(name)[0] or "").startswith("image/")
    )


def _skip_exports(files: list[PoolFile]) -> list[PoolFile]:
    if exports := [file for file in files if is_export(file.path)]:
        logger.info(f"Not reading stepsift's own exports as pool files: {_format_sources(exports)}.")
    return [file for file in files if file not in exports]


def _format_sources(files: list[PoolFile]) -> str:
    remainder = f" and {len(files) - _MAX_LOGGED_NAMES:,} more" if len(files) > _MAX_LOGGED_NAMES else ""
    return ", ".join(file.source for file in files[:_MAX_LOGGED_NAMES]) + remainder
