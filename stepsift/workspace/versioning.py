"""Configuring and opening DVC in a workspace, and parsing dvc.lock."""

import logging
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from ruamel.yaml import YAML

from stepsift.errors import StepsiftError
from stepsift.utils.storage import write_text
from stepsift.workspace.failures import describe_error
from stepsift.workspace.paths import Workspace

if TYPE_CHECKING:
    from dvc.repo import Repo

# DVC walks the whole directory to find pipelines, and must not version a killed stage's temporary files.
_DVCIGNORE = """\
.venv/
/build/
/.stepsift/*
!/.stepsift/fingerprints
.*.draft
.*.previous
"""
_GITIGNORE = "/.stepsift/\n/artifacts/\n/.dvc/cache/\n/.dvc/tmp/\n/.dvc/config.local\n"


def set_up_dvc(workspace: Workspace, use_git: bool = False) -> None:
    """Write DVC's configuration where it is missing. Without `use_git`, DVC looks for no Git repository."""
    config = f"[core]\n    no_scm = {not use_git}\n    analytics = false\n    check_update = false\n"
    for name, text in {".dvc/config": config, ".dvcignore": _DVCIGNORE}.items():
        if not (workspace.root / name).exists():
            write_text(text, workspace.root / name)


def write_gitignore_files(workspace: Workspace) -> None:
    """Keep the pool's copies and the remote's credentials out of Git.

    An existing .gitignore is the user's and is not edited: the subdirectories get files of their own instead.
    """
    root_gitignore = workspace.root / ".gitignore"
    if not root_gitignore.exists():
        write_text(_GITIGNORE, root_gitignore)
    if _GITIGNORE.encode() in root_gitignore.read_bytes():
        return
    artifacts = workspace.artifacts
    outputs = [*artifacts.list_outputs(), artifacts.models, artifacts.evaluations]
    patterns = {
        workspace.state: "*\n",
        workspace.root / ".dvc": "/config.local\n/tmp\n/cache\n",
        artifacts.root: "".join(f"/{output.name}\n" for output in outputs),
    }
    for directory, text in patterns.items():
        if not (directory / ".gitignore").exists():
            write_text(text, directory / ".gitignore")


def open_repo(workspace: Workspace) -> Repo:
    """Open the workspace's DVC repository, with DVC's logging and progress bars turned off."""
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    # DVC's failures arrive as exceptions. Its progress bars follow its log level.
    for name in ("dvc", "dvc_data", "dvc_objects"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    _patch_querying_progress()
    set_up_dvc(workspace)
    # By default DVC keeps its index of files and remotes in /var/tmp, where it outlives the workspace.
    config = {"core": {"site_cache_dir": str(workspace.state / "dvc")}}
    try:
        return Repo(str(workspace.root), config=config, _wait_for_lock=True)
    except DvcException as error:
        raise StepsiftError(f"DVC cannot open {workspace.root}. {describe_error(error)}") from error


@cache
def _patch_querying_progress() -> None:
    """Drop the cache's path from a progress bar of DVC's, which uses it as a format string and fails on `{a}`."""
    from dvc_data.hashfile._progress import QueryingProgress

    initialize = QueryingProgress.__init__

    def initialize_without_name(self: Any, *args: Any, name: str | None = None, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)

    QueryingProgress.__init__ = initialize_without_name  # type: ignore[method-assign]


@lru_cache(maxsize=2)
def parse_dvc_lock(lock_text: str) -> Any:
    """Parse the text of a dvc.lock. Callers share the result and must not modify it."""
    return YAML(typ="safe").load(lock_text)


def parse_locked_stages(lock_text: str) -> dict[str, dict[str, Any]]:
    """Return the entries of a dvc.lock, by stage name."""
    return dict((parse_dvc_lock(lock_text) or {}).get("stages", {}))


def parse_locked_outputs(lock_text: str) -> dict[str, dict[str, Any]]:
    """Return the entries of a dvc.lock for all outputs, by path."""
    stages = parse_locked_stages(lock_text).values()
    return {entry["path"]: entry for stage in stages for entry in stage.get("outs", ())}
