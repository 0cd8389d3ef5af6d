"""Checking a workspace's stage outputs before DVC deletes them, and removing those of a previous subset."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from stepsift.errors import StepsiftError
from stepsift.lineage.run_records import list_completed_runs
from stepsift.lineage.store import DvcStore, compute_md5
from stepsift.settings import Settings
from stepsift.utils.manifest import Manifest
from stepsift.workspace.ownership import (
    check_outputs,
    find_foreign_files,
    list_inputs,
    list_stage_outputs,
    remove_outputs,
)
from stepsift.workspace.paths import Workspace
from stepsift.workspace.versioning import parse_locked_stages, write_gitignore_files


def check_stage_outputs(workspace: Workspace, settings: Settings) -> None:
    """Raise StepsiftError if a run with `settings` would replace or delete a file of the user's.

    DVC deletes a stage's outputs before it runs the stage, so call this before the first stage that has any.
    """
    outputs = list_stage_outputs(workspace, settings)
    adopt_stored_files(workspace, outputs)
    inputs = list_inputs(settings, workspace.root)
    check_outputs(workspace.root, outputs, inputs, advice=" elsewhere, then run again")
    if not (manifest := Manifest(workspace.root)).path.exists():
        manifest.add([])
    write_gitignore_files(workspace)


def remove_report(workspace: Workspace) -> None:
    """Delete the report stage's outputs. Call this before the subset is replaced, since they describe it."""
    outputs = workspace.artifacts.list_outputs("report")
    adopt_stored_files(workspace, outputs)
    remove_outputs(workspace.root, outputs)


def adopt_stored_files(workspace: Workspace, outputs: list[Path]) -> None:
    """Add to the manifest each file under `outputs` that has bytes that a stage once stored for its path.

    DVC's checkouts and release 0.1.0 write outputs without listing them.
    """
    if not (unlisted := find_foreign_files(workspace.root, outputs)):
        return
    store, stored_files = DvcStore(workspace), set[Any]()
    affected_paths = {ancestor for path in unlisted for ancestor in (path, *path.parents)}
    for name, object_id in list_stored_outputs(store):
        if workspace.root / name in affected_paths:
            with suppress(StepsiftError):  # `clean` deletes the listings of old directories.
                stored_files.update(store.list_files({name: object_id}).items())
    Manifest(workspace.root).add(
        path
        for path in unlisted
        if path.is_file() and (workspace.get_relative_path(path), compute_md5(path)) in stored_files
    )


def list_stored_outputs(store: DvcStore) -> set[tuple[str, str]]:
    """List the path and DVC object id of every known version of the outputs of stepsift's stages."""
    workspace = store.workspace
    versions = {item for record in list_completed_runs(workspace) for item in record.outputs.items()}
    versions.update(_iterate_locked_outputs(store))
    return {(name, object_id) for name, object_id in versions if is_stage_output(workspace, name)}


def is_stage_output(workspace: Workspace, name: str) -> bool:
    """Return whether `name`, relative to the workspace, is an output of stepsift's stages or a file in one."""
    artifacts, path = workspace.artifacts, workspace.root / name
    if path.parent in (artifacts.models, artifacts.evaluations):
        return path == artifacts.get_evaluation_directory() or path.name.rpartition("-")[2].isdigit()
    return not {path, path.parent}.isdisjoint(artifacts.list_outputs())


def _iterate_locked_outputs(store: DvcStore) -> Iterator[tuple[str, str]]:
    """Yield the outputs in dvc.lock and in DVC's run cache. A kill can leave either truncated."""
    stages: list[Any] = []
    with suppress(YAMLError, AttributeError, TypeError):
        stages += parse_locked_stages(store.workspace.read_dvc_lock()).values()
    for path in Path(store.repo.stage_cache.cache_dir).glob("*/*/*"):
        with suppress(YAMLError):
            stages.append(YAML(typ="safe").load(path))
    for stage in stages:
        with suppress(KeyError, TypeError):
            if str(stage["cmd"]).startswith("stepsift stage "):
                yield from ((entry["path"], entry["md5"]) for entry in stage["outs"])
