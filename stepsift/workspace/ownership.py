"""The checks that keep stepsift from replacing or deleting a file that it did not write.

A stage output is stepsift's if the manifest of its directory lists it. An export is stepsift's only while it
has the recorded bytes. Callers check before they start any work.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from stepsift.artifacts import Artifacts
from stepsift.errors import StepsiftError
from stepsift.settings import Settings
from stepsift.utils.exports import EXPORTS_FILE, is_export
from stepsift.utils.manifest import Manifest, iterate_files
from stepsift.utils.storage import compute_file_digest, has_format_version, read_json, remove_path
from stepsift.workspace.opening import get_artifacts, is_workspace
from stepsift.workspace.paths import Workspace

# The files without a version field that release 0.1.0, which kept no manifest, wrote into a score directory.
_UNVERSIONED_OUTPUT = re.compile(
    r"params\.yaml|selection\.yaml|images/[0-9a-f]{32}\.\w+"
    r"|plots/(?:step_length|logp_by_step_length|logp_by_position|benchmarks|accuracy_by_budget)\.svg"
)


def list_stage_outputs(workspace: Workspace, settings: Settings) -> list[Path]:
    """List every path that a run with these settings may replace or delete."""
    artifacts = workspace.artifacts
    arms = [(arm, seed) for arm in settings.study.arms for seed in settings.study.seeds]
    return [
        *artifacts.list_outputs(),
        artifacts.get_evaluation_directory(),
        *(artifacts.get_model_directory(*arm) for arm in arms),
        *(artifacts.get_evaluation_directory(*arm) for arm in arms),
    ]


def list_inputs(settings: Settings, base_directory: Path) -> list[Path]:
    """List the resolved local paths that `settings` name, relative ones taken from `base_directory`."""
    names = [*settings.pool.paths, *settings.evaluate.benchmarks, settings.model.name, settings.sft.model]
    names.append(settings.select.targets)
    return [
        (base_directory / Path(name).expanduser()).resolve() for name in names if name and "://" not in name
    ]


def find_foreign_files(root: Path, outputs: Iterable[Path]) -> list[Path]:
    """List the files at or under `outputs` that the manifest of the directory `root` does not list."""
    owned = _read_owned_files(root)
    return [path for output in outputs for path in iterate_files(output) if path.absolute() not in owned]


def check_outputs(root: Path, outputs: list[Path], inputs: Iterable[Path] = (), advice: str = "") -> None:
    """Raise StepsiftError unless `outputs`, in the workspace or score directory `root`, may be replaced.

    `inputs` are resolved paths that the same command reads. `advice` is appended to the error message.
    """
    if foreign_files := find_foreign_files(root, outputs):
        others = f" (and {len(foreign_files) - 1:,} more)" if len(foreign_files) > 1 else ""
        raise StepsiftError(
            f"{foreign_files[0]}{others} was not written by stepsift, and would be replaced or deleted. "
            f"Move it{advice}."
        )
    resolved_outputs = {output.resolve() for output in outputs}
    for path in inputs:
        if not resolved_outputs.isdisjoint((path, *path.parents)):
            raise StepsiftError(
                f"{path} is an input, but this run replaces it. Use a copy in another directory."
            )


def remove_outputs(root: Path, outputs: Iterable[Path]) -> None:
    """Delete stepsift's files at or under `outputs`, and keep any others."""
    owned = _read_owned_files(root)
    for output in outputs:
        paths = set(iterate_files(output.absolute()))
        for path in [output] if paths and paths <= owned else paths & owned:
            remove_path(path)
    Manifest(root).prune()


def _read_owned_files(root: Path) -> set[Path]:
    """Return the absolute paths in the manifest, which is first created for a score directory of release 0.1.0."""
    root = root.absolute()
    manifest, artifacts = Manifest(root), Artifacts.from_score_directory(root)
    if not manifest.path.exists() and is_score_directory(root):
        outputs = [*artifacts.list_outputs(), artifacts.last_selection, root / "params.yaml"]
        manifest.add(
            path for output in outputs for path in iterate_files(output) if _is_recognized(path, root)
        )
    return manifest.prune()


def is_score_directory(directory: Path) -> bool:
    """Return whether `score` or `restore` has written into `directory`."""
    artifacts = Artifacts.from_score_directory(directory)
    return not is_workspace(directory) and (
        Manifest(directory).path.exists()
        or (artifacts.cache / "locks" / "run").exists()
        or (has_format_version(artifacts.sources) and (directory / "params.yaml").exists())
    )


def _is_recognized(path: Path, root: Path) -> bool:
    if path.is_symlink():
        return False
    if path.name == "report.html":
        return b"<title>stepsift report</title>" in path.read_bytes()
    return bool(_UNVERSIONED_OUTPUT.fullmatch(path.relative_to(root).as_posix())) or has_format_version(path)


def check_not_reserved(path: Path, *results_directories: Path) -> Path:
    """Resolve an output option, and refuse it if a workspace or a score directory reserves that path.

    The directories above `path` are examined, and so are `results_directories`, which may hold symbolic links.
    """
    resolved = path.expanduser().resolve()
    for directory in {*results_directories, *path.absolute().parents, *resolved.parents}:
        artifacts, state = get_artifacts(directory), Workspace(directory).state
        reserved = [*artifacts.list_outputs(), artifacts.cache, state, directory / "params.yaml"]
        if is_workspace(directory) and state.exists():
            reserved += [artifacts.models, artifacts.evaluations, directory / ".dvc", directory / "dvc.lock"]
            if resolved == artifacts.root.resolve():
                reserved.append(resolved)
        elif is_score_directory(directory):
            reserved = [*set(reserved) - {artifacts.subset}, artifacts.last_selection]
        else:
            continue
        if any(resolved.is_relative_to(reserved_path.resolve()) for reserved_path in reserved):
            raise StepsiftError(f"{path} is among stepsift's own files in {directory}. Choose another path.")
    return resolved


def check_export_path(path: Path, results_directory: Path, settings: Settings) -> Path:
    """Return the resolved path of an export from `results_directory`, or raise StepsiftError if it is taken.

    Call `record_export` once the file is written.
    """
    resolved = check_not_reserved(path, results_directory)
    if resolved.is_dir():
        raise StepsiftError(f"{path} is a directory. Name a file.")
    if _is_pool_file(resolved, get_artifacts(results_directory)):
        raise StepsiftError(f"{path} is a file of the pool. Choose another path.")
    if resolved in list_inputs(settings, results_directory):
        raise StepsiftError(
            f"{path} is an input in {results_directory / 'params.yaml'}. Choose another path."
        )
    if resolved.name == EXPORTS_FILE or (os.path.lexists(resolved) and not is_export(resolved)):
        raise StepsiftError(
            f"{path} exists, and is not an unmodified export of stepsift. Choose another path, or delete the file."
        )
    return resolved


def _is_pool_file(path: Path, artifacts: Artifacts) -> bool:
    """Compare by name and digest, since sources.json has paths relative to an unknown working directory."""
    if not (path.is_file() and artifacts.sources.exists()):
        return False
    sources = read_json(artifacts.sources)["files"]
    digests = {source["digest"] for source in sources if Path(source["source"]).name == path.name}
    return bool(digests) and compute_file_digest(path) in digests
