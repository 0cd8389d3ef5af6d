"""DVC's cache and remote, read by hash and verified. DVC's own checkout would trust an altered object."""

import hashlib
import logging
import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import orjson

from stepsift.errors import StepsiftError, TransientError
from stepsift.utils.storage import atomic_write, link_file
from stepsift.workspace.failures import describe_error
from stepsift.workspace.paths import Workspace
from stepsift.workspace.versioning import open_repo, parse_locked_outputs

logger = logging.getLogger(__name__)

ObjectIds = Mapping[str, str]
"""DVC's object ids (MD5 hashes) by path. A directory's id ends in `.dir`, and names the listing of its files."""

_DOWNLOAD_THREADS = 8


def compute_md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


class DvcStore:
    """The objects of one workspace, in its DVC cache and its default remote."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.repo = open_repo(workspace)

    @property
    def has_remote(self) -> bool:
        return bool(self.repo.config["core"].get("remote"))

    @cached_property
    def _remote(self) -> Any:
        return self.repo.cloud.get_remote()

    @contextmanager
    def open_remote(self) -> Iterator[Any]:
        """Yield the default remote, and translate its storage backend's errors into TransientError."""
        try:
            yield self._remote
        except StepsiftError:
            raise
        except Exception as error:
            raise TransientError(f"The DVC remote cannot be used: {describe_error(error)}") from error

    def get_object_path(self, object_id: str) -> Path:
        return Path(self.repo.cache.local.oid_to_path(object_id))

    def add_file(self, path: Path) -> str:
        """Store a file that is no stage's output, and return its object id."""
        object_id = compute_md5(path)
        self.repo.cache.local.add(str(path), self.repo.fs, object_id)
        return object_id

    def is_intact(self, object_id: str) -> bool:
        path = self.get_object_path(object_id)
        return path.exists() and compute_md5(path) == object_id.removesuffix(".dir")

    def fetch_objects(self, objects: ObjectIds) -> None:
        """Download the objects that the cache lacks and the remote has."""
        missing = {
            object_id: name
            for name, object_id in objects.items()
            if not self.get_object_path(object_id).exists()
        }
        if not (missing and self.has_remote):
            return
        with self.open_remote() as remote, ThreadPoolExecutor(_DOWNLOAD_THREADS) as executor:
            database = remote.odb

            def download_object(object_id: str) -> None:
                if not database.fs.exists(database.oid_to_path(object_id)):
                    return
                with atomic_write(self.get_object_path(object_id)) as temporary_path:
                    database.fs.get_file(database.oid_to_path(object_id), str(temporary_path))
                    if compute_md5(temporary_path) != object_id.removesuffix(".dir"):
                        raise StepsiftError(
                            f"{missing[object_id]} has been altered in the remote (its object {object_id})."
                        )
                    temporary_path.chmod(0o444)

            list(executor.map(download_object, missing))

    def list_files(self, outputs: ObjectIds) -> dict[str, str]:
        """Return `outputs` with each directory replaced by the files in it."""
        directories = {name: object_id for name, object_id in outputs.items() if object_id.endswith(".dir")}
        self.require_objects(directories)
        files = {name: object_id for name, object_id in outputs.items() if name not in directories}
        for name, object_id in directories.items():
            files |= {f"{name}/{path}": file_id for path, file_id in self.read_listing(object_id).items()}
        return files

    def read_listing(self, object_id: str) -> dict[str, str]:
        """Return the object ids of a directory's files, by relative path."""
        entries = orjson.loads(self.get_object_path(object_id).read_bytes())
        return {entry["relpath"]: entry["md5"] for entry in entries}

    def find_damaged_objects(self, objects: ObjectIds) -> dict[str, str]:
        """Return an error message, by path, for each object that is missing or altered."""
        self.fetch_objects(objects)
        locations = "the DVC cache or the remote" if self.has_remote else "the DVC cache"
        errors = {}
        for name, object_id in objects.items():
            if not (path := self.get_object_path(object_id)).exists():
                errors[name] = f"{name} is not in {locations}."
            elif not self.is_intact(object_id):
                errors[name] = f"{name} has been altered ({path})."
        return errors

    def require_objects(self, objects: ObjectIds) -> None:
        """Ensure that all objects are intact in the cache, replacing damaged ones from the remote."""
        errors = self.find_damaged_objects(objects)
        if errors and self.has_remote:
            for name in errors:
                self.get_object_path(objects[name]).unlink(missing_ok=True)
            remaining = self.find_damaged_objects({name: objects[name] for name in errors})
            errors = {name: errors[name] for name in remaining}
        if errors:
            others = f" {len(errors) - 1:,} more files are missing or altered." if len(errors) > 1 else ""
            raise StepsiftError(next(iter(errors.values())) + others)

    def checkout(self, outputs: ObjectIds, root: Path, *, link: bool = False) -> None:
        """Write each output under `root` atomically. With `link`, files are hard links and must not be modified."""
        files = self.list_files(outputs)
        for name in files.keys() | outputs.keys():
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise StepsiftError(f"The run names the path {name}, which is outside its workspace.")
        self.require_objects(files)
        copy_file = link_file if link else shutil.copyfile
        for name, object_id in outputs.items():
            with atomic_write(root / name) as temporary_path:
                if object_id.endswith(".dir"):
                    temporary_path.mkdir()
                    for path, file_id in self.read_listing(object_id).items():
                        (temporary_path / path).parent.mkdir(parents=True, exist_ok=True)
                        copy_file(self.get_object_path(file_id), temporary_path / path)
                else:
                    copy_file(self.get_object_path(object_id), temporary_path)

    @contextmanager
    def open_snapshot(self, outputs: ObjectIds) -> Iterator[Workspace]:
        """Yield a temporary workspace that holds `outputs`, for reading an earlier run."""
        self.workspace.scratch.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=self.workspace.scratch) as directory:
            self.checkout(outputs, Path(directory), link=True)
            yield Workspace(Path(directory))

    def push_outputs(self, outputs: ObjectIds) -> None:
        from dvc_data.hashfile.hash_info import HashInfo

        object_ids = {*outputs.values(), *self.list_files(outputs).values()}
        with self.open_remote():
            result = self.repo.cloud.push([HashInfo("md5", object_id) for object_id in object_ids])
        if result.failed:
            raise TransientError(f"{len(result.failed):,} files failed to upload to the DVC remote.")


def restore_outputs(workspace: Workspace, directories: list[Path]) -> None:
    """Check out the locked version of each output directory that has lost files, if it is still stored."""
    locked_outputs = parse_locked_outputs(workspace.read_dvc_lock())
    for directory in directories:
        entry = locked_outputs.get(workspace.get_relative_path(directory))
        if entry and sum(path.is_file() for path in directory.rglob("*")) < entry["nfiles"]:
            try:
                DvcStore(workspace).checkout({entry["path"]: entry["md5"]}, workspace.root)
            except TransientError:
                raise
            except StepsiftError as error:
                logger.warning(f"{error} It will be recomputed.")
