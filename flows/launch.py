"""`stepsift run`: one refresh, which starts no server if nothing is stale."""

import atexit
import gc
import logging
import sys
from collections.abc import Mapping
from contextlib import chdir
from typing import Any

from stepsift.errors import StepsiftError, TransientError
from stepsift.flows.plan import Plan, create_plan
from stepsift.flows.worker import start_worker
from stepsift.lineage.recording import begin_run, finish_run
from stepsift.lineage.run_records import RunRecord, find_run
from stepsift.lineage.stage_outputs import check_stage_outputs
from stepsift.settings.file import save_settings
from stepsift.tracking.publishing import publish_runs
from stepsift.workspace.creation import prepare_settings
from stepsift.workspace.failures import check_disk_space, describe_error, is_expected_error
from stepsift.workspace.graph import check_stage_name
from stepsift.workspace.locks import lock_workspace
from stepsift.workspace.paths import Workspace

logger = logging.getLogger(__name__)


def run_now(workspace: Workspace, values: Mapping[str, Any], until: str | None) -> RunRecord:
    """Save the settings in `values`, run the stale stages up to `until`, and return the run's record."""
    check_disk_space(workspace.root)
    with lock_workspace(workspace):
        check_stage_name(workspace, until)
        settings = prepare_settings(workspace, values)
        if values:  # `create_plan` checks too, but a refused run must not save its settings.
            check_stage_outputs(workspace, settings)
        save_settings(settings, workspace.params)
        with chdir(workspace.root):
            try:
                plan = create_plan(workspace, until)
                return find_run(workspace, _record_idle_run(plan) if plan.is_idle else _run_flow(plan))
            except StepsiftError:
                raise
            except Exception as error:
                check_disk_space(workspace.root)  # Prefect's server reports a full disk as status 500.
                if is_expected_error(error):
                    raise StepsiftError(describe_error(error)) from error
                raise


@atexit.register
def _skip_final_collection() -> None:
    """Collecting Prefect's and MLflow's objects at exit takes seconds. Triton would report frozen ones as leaks."""
    if "torch" not in sys.modules:
        gc.freeze()


def _record_idle_run(plan: Plan) -> str:
    record = begin_run(plan.workspace, plan.until, None)
    for stage in plan.stages:
        outcome = "ran" if stage.name == "fingerprint" else "skipped"
        record.stages[stage.name] = {"outcome": outcome, "seconds": 0.0}
    logger.info("Every stage is up to date.")
    finish_run(plan.workspace, record, plan.list_outputs())
    for problem in publish_runs(plan.workspace):
        logger.warning(problem)
    return record.id


def _run_flow(plan: Plan) -> str:
    """Run the flow. The worker, Prefect's server and this process do their imports at the same time."""
    with start_worker(plan.workspace, plan.list_expected_tasks()) as worker:
        import httpx

        from stepsift.flows.server import configure_prefect, use_prefect_server

        configure_prefect(plan.workspace)
        with use_prefect_server(plan.workspace, preload="stepsift.flows.refresh"):
            from stepsift.flows.refresh import prepared_run, refresh

            try:
                with prepared_run.set((plan, worker)):
                    return refresh(str(plan.workspace.root), plan.until)
            except httpx.HTTPError as error:
                check_disk_space(plan.workspace.root)
                raise TransientError(f"Prefect's server failed the run. {describe_error(error)}") from error
