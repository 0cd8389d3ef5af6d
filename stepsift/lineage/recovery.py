"""Repairing DVC's state before a run: after a kill, or in a workspace whose outputs are only in the remote."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from dvc.exceptions import DvcException
from dvc.schema import COMPILED_LOCKFILE_SCHEMA
from dvc.utils import strictyaml
from ruamel.yaml import YAMLError

from stepsift.errors import StepsiftError, TransientError
from stepsift.lineage.remote import fetch_records
from stepsift.lineage.run_records import list_completed_runs
from stepsift.lineage.store import DvcStore
from stepsift.utils.storage import write_text
from stepsift.workspace.paths import Workspace
from stepsift.workspace.versioning import parse_dvc_lock, parse_locked_outputs

logger = logging.getLogger(__name__)


def recover_workspace(workspace: Workspace) -> None:
    """Repair dvc.lock and fetch missing files. The caller holds the workspace's lock, so DVC's are stale."""
    store = DvcStore(workspace)
    (workspace.root / ".dvc" / "tmp" / "rwlock").unlink(missing_ok=True)
    if not _is_dvc_lock_valid(workspace):
        # DVC rewrites dvc.lock in place. Stages that ran after the last record are restored from its run cache.
        workspace.dvc_lock.unlink(missing_ok=True)
        _restore_dvc_lock(store)
    if store.has_remote:
        _fetch_locked_outputs(store)
    _restore_benchmarks(store)


def _is_dvc_lock_valid(workspace: Workspace) -> bool:
    try:
        strictyaml.validate(parse_dvc_lock(workspace.read_dvc_lock()), COMPILED_LOCKFILE_SCHEMA)
    except YAMLError, DvcException, UnicodeError:
        return False
    return True


def _restore_dvc_lock(store: DvcStore) -> None:
    """Write the dvc.lock of the last completed run on this pool, if there is one."""
    workspace = store.workspace
    try:
        fetch_records(store)
    except TransientError as error:
        logger.warning(f"{error} Continuing without its runs.")
    # A run on another pool may share the remote, and its warm-up sample must not become this pool's.
    pool_paths = workspace.load_settings().pool.paths
    for record in list_completed_runs(workspace):
        if record.settings["pool.paths"] == pool_paths:
            write_text(record.dvc_lock, workspace.dvc_lock)
            return


def _fetch_locked_outputs(store: DvcStore) -> None:
    """Fetch missing outputs into the cache, so that DVC checks unchanged stages out instead of running them."""
    for name, entry in parse_locked_outputs(store.workspace.read_dvc_lock()).items():
        if not (store.workspace.root / name).exists():
            # An unavailable output is recomputed. If that is expensive, the first stage warns or fails.
            with suppress(StepsiftError):
                store.fetch_objects(store.list_files({name: entry["md5"]}))


def _restore_benchmarks(store: DvcStore) -> None:
    """Restore missing benchmark files. Held-out questions cannot be resampled, and `dvc pull` ignores them."""
    workspace = store.workspace
    for name in workspace.load_settings().evaluate.benchmarks:
        if Path(name).is_absolute() or "://" in name or (workspace.root / name).exists():
            continue
        fetch_records(store)
        outputs = next(
            (record.outputs for record in list_completed_runs(workspace) if name in record.outputs), {}
        )
        image_prefix = f"{Path(name).with_suffix('')}_images/"
        missing = {
            path: object_id
            for path, object_id in outputs.items()
            if (path == name or path.startswith(image_prefix)) and not os.path.lexists(workspace.root / path)
        }
        store.checkout(missing, workspace.root)
