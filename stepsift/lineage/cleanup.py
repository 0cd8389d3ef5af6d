"""Freeing disk space: deleting what stepsift wrote and no retained run needs."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from dvc.exceptions import DvcException

from stepsift.errors import StepsiftError
from stepsift.lineage.recovery import recover_workspace
from stepsift.lineage.run_records import RunRecord, list_runs, save_record
from stepsift.lineage.stage_outputs import adopt_stored_files, is_stage_output, list_stored_outputs
from stepsift.lineage.store import DvcStore
from stepsift.utils.manifest import Manifest, iterate_files
from stepsift.utils.storage import remove_path
from stepsift.workspace.failures import describe_error
from stepsift.workspace.locks import lock_workspace
from stepsift.workspace.ownership import remove_outputs
from stepsift.workspace.paths import Workspace

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cleanup:
    kept: list[RunRecord]
    dropped: list[RunRecord]
    freed: int
    """In bytes."""


def clean_workspace(
    workspace: Workspace, keep: int, dry_run: bool = False, protected_run_ids: Collection[str] = ()
) -> Cleanup:
    """Delete the files of older runs, the outputs of removed arms and the stages' caches.

    The newest `keep` distinct results are retained, with `protected_run_ids` and any run that MLflow or the
    remote has not received yet. An object of the DVC cache is deleted only if a stage of stepsift stored it.
    """
    with lock_workspace(workspace):
        recover_workspace(workspace)
        store, records = DvcStore(workspace), list_runs(workspace)
        cache_directory = Path(store.repo.cache.local.path).resolve()
        if not cache_directory.is_relative_to(workspace.root.resolve()):
            raise StepsiftError(
                f"The DVC cache {cache_directory} may serve other projects too. Clean it with `dvc gc`."
            )
        completed = [record for record in records if record.status == "completed"]
        kept, dropped = _partition_runs(completed, keep, store.has_remote, protected_run_ids)
        paths_to_delete = _list_unused_objects(store, completed, kept) + _list_private_entries(
            workspace, workspace.scratch
        )
        # An interrupted run resumes from the stages' caches, and drift is measured against its own entry.
        if records and records[0].status == "completed":
            cache_entries = _list_private_entries(workspace, workspace.artifacts.cache)
            paths_to_delete += [path for path in cache_entries if path.name != "drift"]
        removed_arms = _list_removed_arms(store)
        arm_files = Manifest(workspace.root).prune() & {
            path for arm in removed_arms for path in iterate_files(arm)
        }
        freed = _measure_freed_bytes([*paths_to_delete, *arm_files])
        if not dry_run:
            for record in dropped:
                record.dropped = True
                save_record(workspace, record)
            # Listings go last: after an interruption they still identify the remaining files as stepsift's.
            for path in sorted(paths_to_delete, key=lambda path: path.suffix == ".dir"):
                remove_path(path)
            remove_outputs(workspace.root, removed_arms)
    return Cleanup(kept, dropped, freed)


def _partition_runs(
    records: list[RunRecord], keep: int, has_remote: bool, protected_run_ids: Collection[str]
) -> tuple[list[RunRecord], list[RunRecord]]:
    """Split runs into kept and dropped. Duplicates do not count, or idle refreshes would evict all others."""
    kept: list[RunRecord] = []
    dropped: list[RunRecord] = []
    result_count = 0
    for record in records:
        if record.dropped:
            continue
        is_duplicate = any(record.outputs.items() <= other.outputs.items() for other in kept)
        result_count += not is_duplicate
        is_unpublished = record.mlflow_run_id is None or (has_remote and not record.pushed)
        is_kept = is_duplicate or result_count <= keep or is_unpublished or record.id in protected_run_ids
        (kept if is_kept else dropped).append(record)
    return kept, dropped


def _list_unused_objects(store: DvcStore, records: list[RunRecord], kept: list[RunRecord]) -> list[Path]:
    """List the cached objects that only stepsift's dropped runs use. Equal files share one object."""
    owned = {object_id for _, object_id in list_stored_outputs(store)}
    listings = {path.parent.name + path.name for path in Path(store.repo.cache.local.path).glob("*/*.dir")}
    required = (listings - owned) | _list_tracked_objects(store)
    required |= {object_id for record in kept for object_id in record.outputs.values()}
    required |= {
        object_id
        for record in records
        for name, object_id in record.outputs.items()
        if not is_stage_output(store.workspace, name)
    }

    def expand_listings(object_ids: set[str]) -> set[str]:
        return object_ids.union(*(store.read_listing(listing).values() for listing in object_ids & listings))

    paths = map(store.get_object_path, expand_listings(owned) - expand_listings(required))
    return [path for path in paths if path.exists()]


def _list_tracked_objects(store: DvcStore) -> set[str]:
    """List the objects of all current outputs, and of the user's own in any Git commit or DVC experiment."""
    repo = store.repo
    object_ids = {output.hash_info.value for output in repo.index.outs if output.hash_info}
    if repo.config["core"].get("no_scm") or repo.scm.no_commits:
        return object_ids
    for revision in repo.brancher(all_commits=True, all_experiments=True):
        try:
            outputs = [output for output in repo.index.outs if output.hash_info]
        except DvcException as error:
            logger.warning(f"DVC cannot read the revision {revision}: {describe_error(error)}")
            continue
        object_ids |= {
            output.hash_info.value
            for output in outputs
            if not str(output.stage.cmd).startswith("stepsift stage ")
        }
    return object_ids


def _list_private_entries(workspace: Workspace, directory: Path) -> list[Path]:
    """List the entries of a directory in `.stepsift`, unless it links to one that the user may share."""
    if directory.resolve().is_relative_to(workspace.state.resolve()):
        return list(directory.glob("*"))
    logger.warning(f"{directory} is a link to {directory.resolve()}, which is not cleaned.")
    return []


def _list_removed_arms(store: DvcStore) -> list[Path]:
    """List the outputs of arms that the study no longer has. DVC does not delete them."""
    workspace, artifacts = store.workspace, store.workspace.artifacts
    declared = {output.def_path for output in store.repo.index.outs}
    paths = [*artifacts.models.glob("*"), *artifacts.evaluations.glob("*")]
    removed_arms = [path for path in paths if workspace.get_relative_path(path) not in declared]
    adopt_stored_files(workspace, removed_arms)
    return removed_arms


def _measure_freed_bytes(paths: Iterable[Path]) -> int:
    """Sum the sizes of the files under `paths` that have no hard link elsewhere."""
    stats = [file.lstat() for path in paths for file in iterate_files(path)]
    link_counts = Counter(stat.st_ino for stat in stats)
    return sum(
        {stat.st_ino: stat.st_size for stat in stats if link_counts[stat.st_ino] == stat.st_nlink}.values()
    )
