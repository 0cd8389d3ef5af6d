"""Pushing and fetching run records in the DVC remote, and cloning a workspace from them."""

import os
from pathlib import Path

from dvc.config import Config, ConfigError

from stepsift.errors import StepsiftError
from stepsift.lineage.run_records import RunRecord, find_run, save_record
from stepsift.lineage.store import DvcStore
from stepsift.utils.redaction import redact, register_secrets
from stepsift.utils.storage import atomic_write, write_text
from stepsift.workspace.creation import check_new_workspace, initialize_workspace, write_definition
from stepsift.workspace.failures import describe_error
from stepsift.workspace.paths import Workspace
from stepsift.workspace.pipeline import migrate_pipeline

_RECORDS_DIRECTORY = "stepsift-runs"


def push_run(store: DvcStore, record: RunRecord) -> None:
    """Push a run's files and then its record, so that a record in the remote never names a missing file."""
    store.push_outputs(record.outputs)
    with store.open_remote() as remote, store.open_snapshot({}) as staging:
        save_record(staging, record.model_copy(update={"pushed": True}))
        name, remote_directory = f"{record.id}.json", remote.fs.join(remote.path, _RECORDS_DIRECTORY)
        remote.fs.makedirs(remote_directory, exist_ok=True)
        remote.fs.put_file(str(staging.records / name), remote.fs.join(remote_directory, name))
    record.pushed = True
    save_record(store.workspace, record)


def fetch_records(store: DvcStore) -> None:
    """Download the run records that the workspace lacks."""
    if not store.has_remote:
        return
    with store.open_remote() as remote:
        remote_directory = remote.fs.join(remote.path, _RECORDS_DIRECTORY)
        for remote_path in remote.fs.ls(remote_directory) if remote.fs.exists(remote_directory) else ():
            target = store.workspace.records / remote.fs.name(remote_path)
            if target.suffix == ".json" and not target.exists():
                with atomic_write(target) as temporary_path:
                    remote.fs.get_file(remote_path, str(temporary_path))


def clone_workspace(
    url: str, directory: Path, run_name: str, remote_options: dict[str, str]
) -> tuple[Workspace, RunRecord]:
    """Create a workspace in the state in which the run `run_name` of the DVC remote `url` left its own."""
    location = url if "://" in url else str(Path(url).expanduser().absolute())
    for text in (url, *(f"{key}={value}" for key, value in remote_options.items())):
        register_secrets(text)
    with initialize_workspace(directory) as workspace:
        _check_absent(workspace, [".dvc/config.local", "dvc.lock"])
        try:
            # The URL and its options may hold credentials, so they go into the file that Git ignores.
            with Config(str(workspace.root / ".dvc")).edit("local") as config:
                config["remote"]["origin"] = {"url": location, **remote_options}
                config["core"]["remote"] = "origin"
        except (ConfigError, UnicodeError) as error:
            raise StepsiftError(f"DVC refuses the remote {redact(url)}: {describe_error(error)}") from error
        store = DvcStore(workspace)
        fetch_records(store)
        if not workspace.records.exists():
            raise StepsiftError(f"{redact(url)} holds no stepsift runs.")
        record = find_run(workspace, run_name)
        settings = record.get_settings()
        _check_absent(workspace, list(record.outputs))
        check_new_workspace(workspace, settings)
        store.checkout(record.outputs, workspace.root)
        write_text(record.dvc_lock, workspace.dvc_lock)
        write_definition(workspace, settings)
        migrate_pipeline(workspace)
    record.warn_of_masked_settings()
    return workspace, record


def _check_absent(workspace: Workspace, names: list[str]) -> None:
    for name in names:
        if os.path.lexists(workspace.root / name):
            raise StepsiftError(f"{workspace.root} already has {name}. Choose an empty directory.")
