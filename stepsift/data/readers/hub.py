"""Listing and downloading the files of a dataset on the Hugging Face Hub."""

import glob
import posixpath
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stepsift.errors import StepsiftError
from stepsift.utils.hub import translate_hub_errors

_SCHEME = "hf://"
_COMMIT = re.compile(r"[0-9a-f]{40}")
_NOT_FOUND = "is not on the Hugging Face Hub"


class _Location(NamedTuple):
    repository: str
    commit: str
    path: str

    @property
    def patterns(self) -> list[str] | None:
        return [glob.escape(self.path), self.path, f"{self.path}/*"] if self.path else None

    def format_uri(self, path: str) -> str:
        return f"{_SCHEME}datasets/{self.repository}@{self.commit}/{path}".rstrip("/")


def is_hub_uri(path: str) -> bool:
    """Return whether `path` starts with hf://."""
    return path.startswith(_SCHEME)


def pin_revision(uri: str) -> str:
    """Return `uri` with its revision replaced by a commit."""
    location = _resolve_uri(uri)
    return location.format_uri(location.path)


def list_files(uri: str) -> list[str]:
    """Return the pinned URI of each file under `uri`."""
    from huggingface_hub import HfApi
    from huggingface_hub.utils import filter_repo_objects

    location = _resolve_uri(uri)
    with translate_hub_errors(uri, _NOT_FOUND):
        names = HfApi().list_repo_files(location.repository, repo_type="dataset", revision=location.commit)
    return list(
        map(location.format_uri, filter_repo_objects(sorted(names), allow_patterns=location.patterns))
    )


def download_files(uri: str) -> list[tuple[str, Path]]:
    """Download the files under `uri` to the Hub's cache, and return the pinned URI and local path of each."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import filter_repo_objects

    location = _resolve_uri(uri)
    with translate_hub_errors(uri, _NOT_FOUND):
        directory = Path(
            snapshot_download(
                location.repository,
                repo_type="dataset",
                revision=location.commit,
                allow_patterns=location.patterns,
            )
        )
    names = sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())
    return [
        (location.format_uri(name), directory / name)
        for name in filter_repo_objects(names, allow_patterns=location.patterns)
    ]


def download_sibling(file_uri: str, relative_path: str) -> Path | None:
    """Download `relative_path`, from the directory of `file_uri` or else from the repository's root.

    Returns None if the repository has no such file.
    """
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    location = _resolve_uri(file_uri)
    names = (
        posixpath.normpath(posixpath.join(base, relative_path))
        for base in (posixpath.dirname(location.path), "")
    )
    for name in dict.fromkeys(name for name in names if not name.startswith(("/", ".."))):
        with translate_hub_errors(file_uri, _NOT_FOUND), suppress(RemoteEntryNotFoundError):
            return Path(
                hf_hub_download(location.repository, name, repo_type="dataset", revision=location.commit)
            )
    return None


def _resolve_uri(uri: str) -> _Location:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfUriError
    from huggingface_hub.utils import parse_hf_uri

    try:
        parsed = parse_hf_uri(
            f"{_SCHEME}datasets/{uri.removeprefix(_SCHEME).removeprefix('datasets/').rstrip('/')}"
        )
    except HfUriError:
        raise StepsiftError(
            f"{uri} names no dataset. Write hf://datasets/OWNER/NAME[@REVISION][/PATH]."
        ) from None
    commit = parsed.revision or ""
    if not _COMMIT.fullmatch(commit):
        with translate_hub_errors(uri, _NOT_FOUND):
            commit = str(HfApi().dataset_info(parsed.id, revision=parsed.revision).sha)
    return _Location(parsed.id, commit, parsed.path_in_repo)
