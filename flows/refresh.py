"""The flow that brings a workspace up to date.

    fingerprint -> quality_gate -> ingest -> validate -> sample -> warmup -> score -> debias -> select
                -> sft (each arm and seed) -> evaluate (each arm and seed, and the base model) -> report

The stages and their edges come from the workspace's dvc.yaml. `tasks/__init__.py` lists what each reads and writes.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from uuid import UUID

from prefect import flow, get_client, get_run_logger
from prefect.artifacts import create_markdown_artifact
from prefect.exceptions import ObjectNotFound
from prefect.runtime import deployment, flow_run
from prefect.states import Crashed, State

from stepsift.flows.dispatcher import Dispatcher
from stepsift.flows.plan import Plan, create_plan
from stepsift.flows.worker import StageWorker, start_worker
from stepsift.lineage.recording import begin_run, finish_run
from stepsift.lineage.run_records import RunRecord, list_runs, save_record
from stepsift.reports.formatting import escape_markdown, format_markdown_table
from stepsift.reports.summary import render_summary_markdown
from stepsift.tracking.connection import connect_mlflow
from stepsift.tracking.publishing import publish_runs
from stepsift.utils.redaction import redact_message
from stepsift.validation.batches import build_batch_table, read_batches
from stepsift.workspace.creation import update_settings
from stepsift.workspace.failures import check_disk_space, describe_error
from stepsift.workspace.locks import lock_workspace
from stepsift.workspace.paths import Workspace

logger = logging.getLogger(__name__)

_SUMMARY_BATCH_COUNT = 10

prepared_run: ContextVar[tuple[Plan, StageWorker] | None] = ContextVar("prepared_run", default=None)
"""Set by `stepsift run`, which plans and starts the worker before Prefect is ready. Parameters must be JSON."""


@flow(name="stepsift-refresh", persist_result=False)
def refresh(workspace_directory: str, until: str | None = None) -> str:
    """Run the stale stages of a stepsift workspace, record the run, publish it, and return its id."""
    workspace = Workspace.open(Path(workspace_directory))
    with lock_workspace(workspace), chdir(workspace.root), ExitStack() as stack:
        plan, worker = prepared_run.get() or stack.enter_context(_prepare_run(workspace, until))
        record = begin_run(workspace, until, flow_run.get_id())
        try:
            _name_flow_run(record)
            _close_killed_runs(workspace, record)
            with _connect_mlflow_in_background(plan):
                _run_stages(plan, worker, record)
            finish_run(workspace, record, plan.list_outputs())
        except BaseException as error:
            is_failure = isinstance(error, Exception)
            record.mark_ended(
                "failed" if is_failure else "cancelled", describe_error(error) if is_failure else None
            )
            save_record(workspace, record)
            _create_summary_artifact(workspace, record)
            raise
        for problem in publish_runs(workspace):
            logger.warning(problem)
            get_run_logger().warning(problem)
        _create_summary_artifact(workspace, record)
    return record.id


@contextmanager
def _prepare_run(workspace: Workspace, until: str | None) -> Iterator[tuple[Plan, StageWorker]]:
    check_disk_space(workspace.root)
    update_settings(workspace, {})
    plan = create_plan(workspace, until)
    with start_worker(workspace, plan.list_expected_tasks()) as worker:
        yield plan, worker


def _run_stages(plan: Plan, worker: StageWorker, record: RunRecord) -> None:
    dispatcher = Dispatcher(plan, worker, record)
    try:
        dispatcher.run_stages()
        if plan.needs_extra_report:
            dispatcher.write_extra_report()
    finally:
        worker.stop()
        plan.graph.flush()


@contextmanager
def _connect_mlflow_in_background(plan: Plan) -> Iterator[None]:
    """Import MLflow and open its database while the stages run."""

    def connect() -> None:
        try:
            connect_mlflow(plan.workspace)
        except Exception as error:  # `publish_runs` connects again, and reports the failure.
            logger.debug(f"Cannot connect to MLflow: {describe_error(error)}")

    thread = threading.Thread(target=connect, daemon=True)
    if "select" in plan.expected_stages:
        thread.start()
    yield
    if thread.is_alive():
        thread.join()


def _name_flow_run(record: RunRecord) -> None:
    with get_client(sync_client=True) as client:
        client.update_flow_run(UUID(record.prefect_run_id), name=record.id)


def _close_killed_runs(workspace: Workspace, current: RunRecord) -> None:
    """Mark the runs that never ended as crashed. Prefect would show them as running forever."""
    for record in list_runs(workspace):
        if record.ended is not None or record.id == current.id:
            continue
        if record.prefect_run_id is not None:
            # The run is unknown if it used another server.
            with get_client(sync_client=True) as client, suppress(ObjectNotFound):
                state: State[None] = Crashed(message="Its process was killed.")
                client.set_flow_run_state(UUID(record.prefect_run_id), state, force=True)
        record.mark_ended("crashed")
        save_record(workspace, record)


def _create_summary_artifact(workspace: Workspace, record: RunRecord) -> None:
    headline = f"{record.format_summary()} {record.error or ''}".strip()
    if deployment.get_id():  # `stepsift run` prints its own.
        logger.info(headline)
    artifacts = workspace.artifacts
    blocks = [escape_markdown(headline)]
    if record.status == "completed" and "select" in record.stages and artifacts.metrics.exists():
        blocks += [render_summary_markdown(artifacts), escape_markdown(f"Report: {artifacts.report}")]
    if record.status == "completed" and (batches := read_batches(artifacts.quality)):
        blocks.append(format_markdown_table(build_batch_table(batches[-_SUMMARY_BATCH_COUNT:])))
    rows = [(name, stage["outcome"], stage["seconds"]) for name, stage in record.stages.items()]
    blocks.append(format_markdown_table([("Stage", "Outcome", "Seconds"), *rows]))
    create_markdown_artifact(redact_message("\n\n".join(blocks)), key="stepsift-summary")
