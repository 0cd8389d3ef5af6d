"""Creating a workspace, and changing its settings."""

import os
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any

from stepsift.errors import StepsiftError
from stepsift.settings import Settings
from stepsift.settings.file import flatten_settings, override_settings, save_settings
from stepsift.settings.file_references import map_file_references
from stepsift.utils.manifest import Manifest
from stepsift.utils.storage import remove_path, write_text
from stepsift.workspace.locks import lock_workspace
from stepsift.workspace.ownership import check_not_reserved, check_outputs, list_inputs, list_stage_outputs
from stepsift.workspace.paths import Workspace
from stepsift.workspace.pipeline import render_pipeline
from stepsift.workspace.versioning import set_up_dvc, write_gitignore_files

_REVISION_KEYS = {"model.name": "model.revision", "sft.model": "sft.revision"}


def write_definition(workspace: Workspace, settings: Settings) -> None:
    """Write params.yaml and dvc.yaml."""
    save_settings(settings, workspace.params)
    write_text(render_pipeline(), workspace.pipeline)


@contextmanager
def initialize_workspace(directory: Path) -> Iterator[Workspace]:
    """Yield a locked, new workspace with DVC configured. If the block fails, what was added is deleted."""
    workspace = Workspace(check_not_reserved(directory))
    root = workspace.root
    if root.is_file():
        raise StepsiftError(f"{directory} is a file. Name a directory for the workspace.")
    _check_uninitialized(workspace)
    new_directories = [path for path in (root, *root.parents) if not path.exists()]
    root.mkdir(parents=True, exist_ok=True)
    initial_entries = set(root.iterdir())
    with lock_workspace(workspace):
        _check_uninitialized(workspace)  # Another `init` may have finished before this one took the lock.
        try:
            set_up_dvc(workspace, use_git=(root / ".git").exists())
            Manifest(root).add([])
            yield workspace
            write_gitignore_files(workspace)
        except BaseException:
            for path in set(root.iterdir()) - initial_entries:
                remove_path(path)
            for path in new_directories:
                path.rmdir()
            raise


def _check_uninitialized(workspace: Workspace) -> None:
    for path in (workspace.params, workspace.pipeline):
        if os.path.lexists(path):
            raise StepsiftError(
                f"{workspace.root} already has a {path.name}. Choose another directory, "
                "or change a workspace with `stepsift run --set`."
            )


def check_new_workspace(workspace: Workspace, settings: Settings) -> None:
    """Raise StepsiftError if a run would replace a file that the directory already holds."""
    outputs, inputs = list_stage_outputs(workspace, settings), list_inputs(settings, workspace.root)
    check_outputs(workspace.root, outputs, inputs, advice=", or choose another directory for the workspace")


def create_workspace(directory: Path, overrides: Mapping[str, Any]) -> tuple[Workspace, int]:
    """Create a workspace with `overrides` by dotted key. Return it, and the number of held-out questions."""
    from stepsift.data.benchmarks import HELD_OUT_FILE, hold_out_questions
    from stepsift.data.readers.files import check_output_outside_pool

    if not (pool_paths := override_settings(Settings(), overrides).pool.paths):
        raise StepsiftError("Name the traces with --pool.")
    check_output_outside_pool(pool_paths, directory.expanduser())
    with initialize_workspace(directory) as workspace:
        overrides = {"model.name": Settings().model.name, **overrides}
        settings = override_settings(Settings(), _pin_overrides(overrides, workspace, Settings()))
        check_new_workspace(workspace, settings)
        held_out_count = 0
        with chdir(workspace.root):
            _check_inputs(settings, workspace)
            if not (settings.evaluate.benchmarks or settings.evaluate.harness_command):
                held_out_path = workspace.root / HELD_OUT_FILE
                if os.path.lexists(held_out_path):
                    raise StepsiftError(f"{held_out_path} exists. Give it with --benchmark.")
                held_out_count = hold_out_questions(settings, workspace.artifacts, held_out_path)
                settings = override_settings(settings, {"evaluate.benchmarks": [HELD_OUT_FILE]})
        write_definition(workspace, settings)
    return workspace, held_out_count


def prepare_settings(workspace: Workspace, overrides: Mapping[str, Any]) -> Settings:
    """Return the workspace's settings with `overrides` pinned and checked, without saving them."""
    current = workspace.load_settings()
    if not overrides:
        return current
    override_settings(current, overrides)  # Invalid values are refused before any Hub request.
    settings = override_settings(current, _pin_overrides(overrides, workspace, current))
    if (settings.pool, settings.evaluate) != (current.pool, current.evaluate):
        with chdir(workspace.root):
            _check_inputs(settings, workspace)
    return settings


def update_settings(workspace: Workspace, overrides: Mapping[str, Any]) -> None:
    """Save `overrides`, and the default of any setting that params.yaml omits, under the workspace's lock."""
    with lock_workspace(workspace):
        save_settings(prepare_settings(workspace, overrides), workspace.params)


def _check_inputs(settings: Settings, workspace: Workspace) -> None:
    from stepsift.data.benchmarks import read_benchmark
    from stepsift.data.readers.files import expand_paths
    from stepsift.evaluation.checks import check_evaluation

    expand_paths(settings.pool.paths)
    for path in settings.evaluate.benchmarks:
        read_benchmark(path, workspace.scratch / "images", settings.pool)
    check_evaluation(settings, workspace.scratch / "images", workspace.root)


def _pin_overrides(overrides: Mapping[str, Any], workspace: Workspace, current: Settings) -> dict[str, Any]:
    """Pin Hub names to commits, and make paths independent of the working directory."""
    pinned = map_file_references(overrides, lambda name: _anchor_path(name, workspace))
    current_values = flatten_settings(current)
    for key in ("pool.paths", "evaluate.benchmarks"):
        if key in overrides:
            from stepsift.data.readers.files import pin_revision

            pinned[key] = [
                pin_revision(path) if "://" in path else _anchor_path(path, workspace)
                for path in overrides[key]
            ]
    for key, revision_key in _REVISION_KEYS.items():
        name = overrides.get(key, current_values[key])
        if name is None or not overrides.keys() & {key, revision_key}:
            continue
        from stepsift.modeling.loading import resolve_model

        if Path(name).expanduser().is_dir() or (workspace.root / name).is_dir():
            pinned |= {key: _anchor_path(name, workspace), revision_key: None}
            resolve_model(str(workspace.root / pinned[key]))
        else:
            # Naming the same model again must not move it to a newer commit, which would rescore the pool.
            current_revision = current_values[revision_key] if name == current_values[key] else None
            revision = overrides.get(revision_key, current_revision)
            pinned[revision_key] = resolve_model(name, revision, weights=False).name
    return pinned


def _anchor_path(name: str, workspace: Workspace) -> str:
    """Return a path inside the workspace as relative, so that the workspace can move, and any other as absolute."""
    path = Path(name).expanduser()
    if not path.exists() and (workspace.root / path).exists():
        path = workspace.root / path
    # Symbolic links are not resolved, since a link such as `latest` is meant to be repointed.
    absolute = Path(os.path.normpath(path.absolute()))
    return str(absolute.relative_to(workspace.root) if absolute.is_relative_to(workspace.root) else absolute)
