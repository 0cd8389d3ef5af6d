"""The directory that `stepsift score` writes: the stages from ingest to debias, without orchestration."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from stepsift.artifacts import Artifacts
from stepsift.errors import StepsiftError
from stepsift.settings import Settings
from stepsift.settings.file import override_settings, save_settings
from stepsift.utils.manifest import Manifest
from stepsift.workspace.locks import acquire_lock
from stepsift.workspace.opening import is_workspace
from stepsift.workspace.ownership import (
    check_not_reserved,
    check_outputs,
    is_score_directory,
    list_inputs,
    remove_outputs,
)

logger = logging.getLogger(__name__)

_ADVICE = ", or give another --out"
_WORKSPACE_ONLY_SETTINGS = ("warmup.", "quality.", "study.", "sft.", "evaluate.", "tracking.")


def warn_of_unused_settings(keys: Iterable[str]) -> None:
    """Log each of the dotted `keys` that only a workspace's stages read."""
    for key in keys:
        if key.startswith(_WORKSPACE_ONLY_SETTINGS) and key != "evaluate.benchmarks":
            logger.warning(f"{key} has no effect on `score`. It applies in a workspace: see `stepsift init`.")


@contextmanager
def lock_score_directory(directory: Path) -> Iterator[Artifacts]:
    """Exclude other runs from a score directory, which is created if that replaces none of the user's files."""
    artifacts = Artifacts.from_score_directory(directory)
    if is_workspace(directory):
        raise StepsiftError(f"{directory} is a workspace. Use `stepsift run {directory}`{_ADVICE}.")
    if directory.is_file():
        raise StepsiftError(f"{directory} is a file. --out names a directory.")
    check_not_reserved(directory)
    if not is_score_directory(directory):
        # A warm-up sample or a scorer would be read as this directory's own.
        reserved = [*artifacts.list_outputs("sample", "warmup"), artifacts.cache, artifacts.last_selection]
        check_outputs(directory, [*_list_score_outputs(artifacts), *reserved], advice=_ADVICE)
        Manifest(directory).add([])
    error_message = f"{directory} is busy: another run is using it. Wait for it, or stop it."
    with acquire_lock(artifacts.cache / "locks" / "run", 0, error_message):
        yield artifacts


def _list_score_outputs(artifacts: Artifacts) -> list[Path]:
    return [*artifacts.list_outputs("ingest", "validate", "score", "debias"), artifacts.root / "params.yaml"]


def score_pool(settings: Settings, directory: Path) -> Artifacts:
    """Score the pool into `directory`, reusing the signals that it already has."""
    from stepsift.data.readers.files import check_output_outside_pool, expand_paths
    from stepsift.modeling.loading import resolve_model
    from stepsift.tasks.debias import run_debias
    from stepsift.tasks.ingest import run_ingest
    from stepsift.tasks.validate import run_validate

    directory = directory.expanduser()
    expand_paths(settings.pool.paths)
    check_output_outside_pool(settings.pool.paths, directory)
    scorer = resolve_model(settings.model.name, settings.model.revision, weights=settings.score.runs_model)
    # `audit` must find the same weights later, from any working directory.
    is_local = Path(settings.model.name).expanduser().is_dir()
    pinned = {"model.name": str(scorer.resolve())} if is_local else {"model.revision": scorer.name}
    settings = override_settings(settings, pinned)
    with lock_score_directory(directory) as artifacts:
        check_outputs(directory, _list_score_outputs(artifacts), list_inputs(settings, Path.cwd()), _ADVICE)
        # If this run fails, nothing may pair the previous run's results with this run's traces.
        outdated = [
            *artifacts.list_outputs("debias", "report"),
            artifacts.selection,
            artifacts.last_selection,
        ]
        remove_outputs(directory, outdated)
        # params.yaml also marks the directory as results, which are skipped inside a pool directory.
        save_settings(settings, directory / "params.yaml")
        run_ingest(settings, artifacts)
        run_validate(settings, artifacts)

        from stepsift.tasks.score import run_score  # PyTorch is imported only once the pool has proved valid.

        run_score(settings, artifacts, scorer)
        run_debias(settings, artifacts)
    return artifacts
