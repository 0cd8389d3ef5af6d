import os
import shutil
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from stepsift.demo.generate import write_demo
from stepsift.flows.server import configure_prefect, drain_background_workers, start_server
from stepsift.utils.subprocesses import ProcessGroup
from stepsift.workspace.paths import Workspace
from tests.flows.support import (
    build_environment,
    find_free_port,
    invoke_stepsift,
    read_files,
    read_records,
    run_dvc,
)
from tests.support import run_stepsift


@pytest.fixture(scope="session")
def prefect_url(tmp_path_factory):
    """One Prefect server for all tests, since each takes seconds to start."""
    workspace = Workspace(tmp_path_factory.mktemp("prefect"))
    with ProcessGroup() as processes:
        with patch.dict(os.environ):
            configure_prefect(workspace)
            url = start_server(workspace, processes, None, preload="stepsift.flows.refresh")
        yield url
        drain_background_workers()


@pytest.fixture(scope="session")
def environment(prefect_url):
    return build_environment(PREFECT_API_URL=prefect_url)


@pytest.fixture(scope="session")
def run_flow(prefect_url, environment):
    """Returns a function that calls `stepsift run` in this process and returns the run's record."""
    from prefect.settings import PREFECT_API_URL, temporary_settings

    def run(workspace, *arguments, **variables):
        with (
            patch.dict(os.environ, environment | variables, clear=True),
            temporary_settings({PREFECT_API_URL: prefect_url}),
        ):
            invoke_stepsift("run", workspace, *arguments)
        return read_records(workspace)[0]

    return run


@pytest.fixture(scope="session")
def first_run(tmp_path_factory, tiny_model, environment, run_flow):
    """A whole run while MLflow is down, then an idle one while it is up. Tests change only copies of it."""
    directory = tmp_path_factory.mktemp("first run é")
    write_demo(directory, questions=14, test_questions=2)
    rows = (directory / "pool.jsonl").read_text().splitlines(keepends=True)
    (directory / "pool").mkdir()
    (directory / "pool" / "week-1.jsonl").write_text("".join(rows[:48]))
    workspace = directory / "ws"
    overrides = (
        *("evaluate.max_new_tokens=4", "study.arms=selected", "study.seeds=0"),
        *("select.method=grace", "select.ratio=0.5", "score.dtype=float32"),
    )
    options = ("--pool", directory / "pool", "--model", tiny_model, *(f"--set={item}" for item in overrides))
    invoke_stepsift("init", workspace, *options)
    run_dvc(workspace, "remote", "add", "--default", "team", "../remote")
    unreachable_mlflow = {
        "MLFLOW_TRACKING_URI": f"http://team:hunter2hunter2@127.0.0.1:{find_free_port()}",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    }
    result = run_stepsift("run", workspace, env=environment | unreachable_mlflow)
    unlogged_record = read_records(workspace)[0]
    run_flow(workspace)
    return SimpleNamespace(
        directory=directory,
        workspace=workspace,
        rows=rows,
        result=result,
        unlogged_record=unlogged_record,
        files=read_files(workspace / "artifacts"),
    )


@pytest.fixture(scope="session")
def copy_workspace(first_run, tmp_path_factory):
    """Returns a function that copies the first run's workspace, with a remote of its own."""

    def copy():
        directory = tmp_path_factory.mktemp("copy")
        for name in ("ws", "remote"):
            shutil.copytree(first_run.directory / name, directory / name)
        return directory / "ws"

    return copy
