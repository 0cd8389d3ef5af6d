"""Serving MLflow's web interface for a workspace."""

import socket
import subprocess
import time
import webbrowser

import httpx

from stepsift.errors import StepsiftError
from stepsift.tracking.connection import connect_mlflow, get_mlflow_directory, get_team_uri, get_tracking_uri
from stepsift.tracking.views import CHARTS_VIEW, TABLE_VIEW, format_view_url, save_views
from stepsift.utils.redaction import redact
from stepsift.utils.subprocesses import ProcessGroup, build_python_command
from stepsift.workspace.paths import Workspace

_POLL_SECONDS = 0.2


def show_dashboard(workspace: Workspace, host: str, port: int, browser: bool) -> None:
    """Serve the dashboard until interrupted, or print the address of the team's server.

    Args:
        browser: Whether to open the address in a browser too.
    """
    if (team_uri := get_team_uri()) and team_uri.startswith(("http://", "https://")):
        _print_address(redact(team_uri), browser)
        return
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        raise StepsiftError(
            f"Cannot listen on port {port} ({error.strerror}). Choose another with --port."
        ) from error
    client = connect_mlflow(workspace)
    if experiment := client.get_experiment_by_name(workspace.load_settings().tracking.name):
        save_views(client, experiment)
    directory = get_mlflow_directory(workspace)
    directory.mkdir(parents=True, exist_ok=True)
    # By default the server starts 16 processes. A URI in the environment does not appear in the process list.
    command = build_python_command(
        "-m", "mlflow", "server", "--host", host, "--port", str(port), "--workers", "1"
    )
    environment = {
        "MLFLOW_BACKEND_STORE_URI": get_tracking_uri(workspace),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    url = f"http://{host}:{port}"
    with ProcessGroup() as processes, (directory / "server.log").open("wb") as log:
        server = processes.start(command, environment, cwd=directory, stdout=log, stderr=subprocess.STDOUT)
        while server.poll() is None and not _is_responding(f"{url}/health"):
            time.sleep(_POLL_SECONDS)
        if server.poll() is None:
            _print_address(
                format_view_url(url, experiment.experiment_id, TABLE_VIEW) if experiment else url, browser
            )
            if experiment:
                print(f"Week by week: {format_view_url(url, experiment.experiment_id, CHARTS_VIEW)}")
            print("Ctrl-C stops it.", flush=True)
            server.wait()
        raise StepsiftError(f"MLflow's server stopped. Its log is {log.name}.")


def _is_responding(url: str) -> bool:
    try:
        httpx.get(url, trust_env=False)
    except httpx.HTTPError:
        return False
    return True


def _print_address(url: str, browser: bool) -> None:
    print(f"Dashboard: {url}", flush=True)
    if browser:
        webbrowser.open(url)
