"""Helpers for tests that run whole commands against real servers."""

import json
import os
import socket
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import httpx
from typer.testing import CliRunner

from stepsift.cli import app
from stepsift.settings import Settings
from stepsift.settings.file import save_settings

SERVER_VARIABLES = ("PREFECT_API_URL", "MLFLOW_TRACKING_URI")
REPOSITORY = Path(__file__).parents[2]


def build_environment(**variables):
    """Omits the servers of whoever runs the tests."""
    return {key: value for key, value in os.environ.items() if key not in SERVER_VARIABLES} | variables


def invoke_stepsift(*arguments):
    """Runs a command in this process, which saves its imports, and returns its output. Errors are raised."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout=240):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"The condition was not met within {timeout} s."
        time.sleep(0.1)
    return value


def is_responding(url):
    try:
        return httpx.get(url, trust_env=False, verify=False).is_success  # Plain HTTP needs no certificates.
    except httpx.HTTPError:
        return False


def query_prefect(url, resource, query=None, **options):
    response = httpx.post(f"{url}/{resource}/filter", json=query or {}, trust_env=False, **options)
    return response.raise_for_status().json()


def read_records(workspace):
    """Returns the stored run records, newest first."""
    records = [json.loads(path.read_bytes()) for path in workspace.glob(".stepsift/runs/[!.]*.json")]
    return sorted(records, key=lambda record: record["started"], reverse=True)


def get_outcomes(record):
    return {name: stage["outcome"] for name, stage in record["stages"].items()}


def get_executed_stages(record):
    return {name for name, outcome in get_outcomes(record).items() if outcome == "ran"} - {"fingerprint"}


def run_dvc(workspace, *arguments):
    scripts = Path(sys.executable).parent
    environment = build_environment(PATH=f"{scripts}{os.pathsep}{os.environ['PATH']}")
    result = subprocess.run(
        [scripts / "dvc", *arguments], cwd=workspace, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def read_files(directory):
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def write_shell_workspace(directory, stages):
    """Writes a workspace whose stages are shell commands, for testing the flow without the library."""
    save_settings(Settings(), directory / "params.yaml")
    (directory / "dvc.yaml").write_text(json.dumps({"stages": stages}))
    return directory


def extract_release(directory):
    """Extracts the workspace and the remote that release 0.1.0 wrote, and returns the workspace."""
    with tarfile.open(REPOSITORY / "tests" / "fixtures" / "release-0.1.0.tar.xz") as archive:
        archive.extractall(directory, filter="tar")
    return directory / "ws"
