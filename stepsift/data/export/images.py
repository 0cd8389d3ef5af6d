"""Copying a subset's images to the paths that its records give."""

import shutil
from mimetypes import guess_file_type
from pathlib import Path
from typing import Any

from stepsift.artifacts import Artifacts
from stepsift.data.images import get_image_source, is_embedded, is_same_image
from stepsift.data.layouts.layout import Layout
from stepsift.data.records.candidates import Candidate, read_candidates
from stepsift.data.records.prompts import read_prompt
from stepsift.data.values import Record, dump_json, parse_cell
from stepsift.errors import StepsiftError
from stepsift.prompt import Prompt
from stepsift.utils.storage import atomic_write


class ImageCopier:
    """Copies stored images to `output_directory`, so that a subset gets the bytes that were scored.

    It never replaces an existing file.
    """

    def __init__(self, artifacts: Artifacts, output_directory: Path) -> None:
        self._stored_directory = artifacts.images
        self._output_directory = output_directory.resolve()
        # The files of a results directory are versioned, so no file is added among them.
        self._can_keep_paths = self._output_directory != artifacts.root.resolve()
        self._copied_paths: dict[tuple[str, str], str] = {}

    def copy_record_images(self, record: Record, layout: Layout, prompt: Prompt) -> Record:
        """Copy the images of `prompt`. Return `record`, or a copy of it if some image needs another path."""
        sources: list[Any] = []

        def collect_source(reference: Any) -> str:
            sources.append(get_image_source(reference))
            return ""

        candidate = read_candidates(record, layout)[0] if layout.conversation else None
        read_prompt(
            record, layout, candidate.context if isinstance(candidate, Candidate) else None, collect_source
        )
        pairs = zip(
            sources, prompt.images, strict=False
        )  # The prompt of an earlier turn has only the first images.
        paths = {path: self.copy_image(path, name) for path, name in pairs if not is_embedded(path)}
        changed_paths = {path: new_path for path, new_path in paths.items() if new_path != path}
        return dict(_replace_paths(record, changed_paths)) if changed_paths else record

    def copy_prompt_images(self, prompt: Prompt) -> list[str]:
        """Copy the images of `prompt` to `images/`, and return their relative paths."""
        return [self.copy_image(f"images/{name}", name) for name in prompt.images]

    def copy_image(self, preferred_path: str, name: str) -> str:
        """Copy the stored image `name` to `preferred_path` if possible, and return the relative path used."""
        if (preferred_path, name) not in self._copied_paths:
            path = preferred_path if self._is_available(preferred_path, name) else f"images/{name}"
            if not is_same_image(target := self._output_directory / path, name):
                if target.exists(follow_symlinks=False) or target.parent.is_file():
                    raise StepsiftError(f"Cannot copy an image to {target}: another file is in the way.")
                with atomic_write(target) as temporary_path:
                    shutil.copyfile(self._stored_directory / name, temporary_path)
            self._copied_paths[preferred_path, name] = path
        return self._copied_paths[preferred_path, name]

    def _is_available(self, path: str, name: str) -> bool:
        if "://" in path or "\\" in path:
            return False
        target = self._output_directory / path
        if target.exists(follow_symlinks=False):
            return is_same_image(target, name)
        return (
            self._can_keep_paths
            and ".." not in target.parts
            and target.resolve().is_relative_to(self._output_directory)
            and not any(parent.is_file() for parent in target.parents)
            and (guess_file_type(target)[0] or "").startswith("image/")
        )


def _replace_paths(value: Any, new_paths: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _replace_paths(child, new_paths) for key, child in value.items()}
    if isinstance(value, list):
        return [_replace_paths(child, new_paths) for child in value]
    if (parsed := parse_cell(value)) is not value and (
        replaced := _replace_paths(parsed, new_paths)
    ) != parsed:
        return dump_json(replaced)
    return new_paths.get(value, value) if isinstance(value, str) else value
