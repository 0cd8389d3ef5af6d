"""File locks that allow one run at a time in a workspace, and one process at a time on a stage.

The operating system releases a lock when its process dies, so none is ever stale.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from stepsift.errors import StepsiftError
from stepsift.workspace.paths import Workspace

# Longer than another process holds the lock in `is_workspace_locked`.
_RUN_LOCK_TIMEOUT_SECONDS = 0.1
# Longer than the watchdog of a killed run needs to terminate that run's stages.
_STAGE_LOCK_TIMEOUT_SECONDS = 3


@contextmanager
def acquire_lock(path: Path, timeout_seconds: float, error_message: str) -> Iterator[None]:
    """Hold the lock file `path`, or raise StepsiftError with `error_message` after the timeout."""
    # A singleton is re-entrant, so a command and the flow that it starts can both lock the workspace.
    lock = FileLock(path, is_singleton=True)
    try:
        lock.acquire(timeout=timeout_seconds)
    except Timeout:
        raise StepsiftError(error_message) from None
    try:
        yield
    finally:
        lock.release()


def lock_stage(workspace: Workspace, name: str) -> AbstractContextManager[None]:
    """Exclude other processes from the stage `name`."""
    return acquire_lock(
        workspace.state / "locks" / f"{name}.stage",
        _STAGE_LOCK_TIMEOUT_SECONDS,
        f"{workspace.root} is busy: another process is running its stage {name}. Wait for it, or stop it.",
    )


@contextmanager
def lock_workspace(workspace: Workspace) -> Iterator[None]:
    """Exclude other runs from the workspace."""
    lock_path = _get_run_lock_path(workspace)
    error_message = f"{workspace.root} is busy: another run is using it. Wait for it, or stop it."
    with acquire_lock(lock_path, _RUN_LOCK_TIMEOUT_SECONDS, error_message):
        # A stage can also belong to `dvc repro`, or have outlived its run.
        for path in lock_path.parent.glob("*.stage"):
            with lock_stage(workspace, path.stem):
                pass
        yield


def is_workspace_locked(workspace: Workspace) -> bool:
    """Return whether another process holds the workspace's run lock."""
    try:
        with acquire_lock(_get_run_lock_path(workspace), 0, ""):
            return False
    except StepsiftError:
        return True


def _get_run_lock_path(workspace: Workspace) -> Path:
    return workspace.state / "locks" / "run"
