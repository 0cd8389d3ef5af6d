"""Serving the refresh as a Prefect deployment."""

import logging
import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import cast

import prefect
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.client.schemas.schedules import CronSchedule
from prefect.deployments.runner import RunnerDeployment
from prefect.types.entrypoint import EntrypointType

from stepsift.errors import StepsiftError
from stepsift.flows.refresh import refresh
from stepsift.flows.server import use_prefect_server
from stepsift.utils.redaction import redact
from stepsift.utils.storage import compute_digest
from stepsift.utils.subprocesses import ProcessGroup, build_python_command
from stepsift.workspace.graph import check_stage_name
from stepsift.workspace.paths import Workspace

logger = logging.getLogger(__name__)

_STOP_TIMEOUT_SECONDS = 20


def serve_schedule(workspace: Workspace, cron: str, timezone: str, until: str | None, port: int) -> None:
    """Refresh the workspace on a schedule until interrupted. A local Prefect server listens on `port`."""
    try:
        CronSchedule(cron=cron, timezone=timezone)
    except ValueError as error:
        raise StepsiftError(
            f"{cron!r} in the time zone {timezone} is not a schedule. "
            'For Mondays at 06:00 in Berlin, give --cron "0 6 * * 1" --timezone Europe/Berlin.'
        ) from error
    workspace.load_settings()
    check_stage_name(workspace, until)
    # Prefect's runner is in the process group, so that a refresh does not outlive a killed schedule.
    with use_prefect_server(workspace, port) as url, ProcessGroup() as processes:
        command = build_python_command("-m", __name__, str(workspace.root), cron, timezone, until or "")
        runner = processes.start(
            command, {"PREFECT_API_URL": url, "PATH": os.environ.get("PATH", os.defpath)}
        )
        logger.info(f"Refreshing {workspace.root} on the schedule {cron} ({timezone}). Ctrl-C stops it.")
        logger.info(f"Prefect: {redact(url).removesuffix('/api')}")
        try:
            status = runner.wait()
        finally:
            runner.terminate()  # It pauses the schedule and cancels a refresh that is running.
            with suppress(subprocess.TimeoutExpired):
                runner.wait(_STOP_TIMEOUT_SECONDS)
    raise StepsiftError(f"Prefect's runner stopped with status {status}, so the schedule has ended.")


def _run_deployment(workspace_directory: str, cron: str, timezone: str, until: str) -> None:
    # Two workspaces of one name on a team's server must not replace each other's deployment.
    name = f"{re.sub(r'[^A-Za-z0-9_-]', '-', Path(workspace_directory).name)}-{compute_digest(workspace_directory)[:6]}"
    concurrency_limit = ConcurrencyLimitConfig(
        limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW
    )
    deployment = refresh.to_deployment(
        name,
        schedules=[CronSchedule(cron=cron, timezone=timezone)],
        parameters={"workspace_directory": workspace_directory, "until": until or None},
        concurrency_limit=concurrency_limit,
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
    prefect.serve(cast(RunnerDeployment, deployment), print_starting_message=False)


if __name__ == "__main__":
    _run_deployment(*sys.argv[1:])
