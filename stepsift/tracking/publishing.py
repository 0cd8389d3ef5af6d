"""Logging completed runs to MLflow and pushing them to the DVC remote. The next run retries a failure."""

import logging

from stepsift.errors import StepsiftError
from stepsift.lineage.remote import push_run
from stepsift.lineage.run_records import RunRecord, list_completed_runs, save_record
from stepsift.lineage.store import DvcStore
from stepsift.tracking.connection import get_team_uri
from stepsift.utils.redaction import redact
from stepsift.workspace.failures import describe_error
from stepsift.workspace.paths import Workspace

logger = logging.getLogger(__name__)


def publish_runs(workspace: Workspace) -> list[str]:
    """Log and push every pending run, oldest first. Return an error message for each step that failed."""
    store, records = DvcStore(workspace), list_completed_runs(workspace)[::-1]
    error_messages = []
    try:
        for previous, record in zip([None, *records], records, strict=False):
            if record.mlflow_run_id is None and _is_stored(store, record):
                _log_record(store, record, previous)
    except Exception as error:  # No error of the tracker may fail a completed run.
        error_messages.append(
            f"Cannot log the run to MLflow, so the next run will log it. {describe_error(error)}"
        )
    try:
        for record in records if store.has_remote else ():
            if not record.pushed and _is_stored(store, record):
                push_run(store, record)
    except (StepsiftError, OSError) as error:
        error_messages.append(
            f"The run was not pushed, so the next run will push it. {describe_error(error)}"
        )
    return error_messages


def _is_stored(store: DvcStore, record: RunRecord) -> bool:
    """Return whether the run's outputs are in the cache. A run without them must not block later ones."""
    return all(store.get_object_path(key).exists() for key in record.outputs.values())


def _log_record(store: DvcStore, record: RunRecord, previous: RunRecord | None) -> None:
    record.mlflow_uri = redact(get_team_uri())
    if (
        previous
        and previous.mlflow_run_id
        and record.outputs.items() <= previous.outputs.items()
        and record.mlflow_uri == previous.mlflow_uri
        and record.settings["tracking.name"] == previous.settings["tracking.name"]
    ):
        record.mlflow_run_id = previous.mlflow_run_id  # Nothing is new, and importing MLflow takes seconds.
    else:
        from stepsift.tracking.run_logging import log_run

        record.mlflow_run_id, registry_decision = log_run(store, record)
        if registry_decision:
            logger.info(registry_decision)
    record.pushed = False  # The remote's copy of the record lacks the id.
    save_record(store.workspace, record)
