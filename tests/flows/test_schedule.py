import subprocess

import pytest

from stepsift.workspace.creation import create_workspace
from tests.flows.support import (
    build_environment,
    find_free_port,
    is_responding,
    query_prefect,
    read_records,
    wait_until,
)
from tests.support import STEPSIFT, run_stepsift, write_jsonl

pytestmark = pytest.mark.slow


def generate_rows(numbers):
    return [{"question": f"What is {n} + {n}?", "response": f"Double {n}.\n#### {2 * n}"} for n in numbers]


@pytest.mark.extended
def test_schedule_fires_twice_and_picks_up_a_file_added_in_between(tmp_path, tiny_model):
    write_jsonl(tmp_path / "pool" / "first.jsonl", generate_rows(range(10)))
    workspace = create_workspace(
        tmp_path / "ws", {"pool.paths": [str(tmp_path / "pool")], "model.name": str(tiny_model)}
    )[0].root
    refused = run_stepsift("schedule", workspace, "--cron", "mondays", check=False)
    assert refused.returncode == 1 and "is not a schedule" in refused.stderr

    def list_trace_counts():
        return {record["pool"]["traces"] for record in read_records(workspace) if record["mlflow_run_id"]}

    port = find_free_port()
    url = f"http://127.0.0.1:{port}/api"
    # A sixth field counts seconds.
    command = [
        STEPSIFT,
        "schedule",
        workspace,
        "--cron",
        "* * * * * */8",
        "--until=ingest",
        f"--port={port}",
    ]
    with subprocess.Popen(command, env=build_environment(PREFECT_RUNNER_POLL_FREQUENCY="1")) as process:
        try:
            wait_until(lambda: list_trace_counts() == {10})
            write_jsonl(tmp_path / "second.jsonl", generate_rows(range(10, 15))).rename(
                tmp_path / "pool" / "second.jsonl"
            )
            wait_until(lambda: list_trace_counts() == {10, 15})
            scheduled = {run["id"] for run in query_prefect(url, "flow_runs") if run["auto_scheduled"]}
            (deployment,) = query_prefect(url, "deployments")
        finally:
            process.terminate()
    records = [record for record in read_records(workspace) if record["status"] == "completed"]
    assert {record["prefect_run_id"] for record in records} <= scheduled
    assert deployment["global_concurrency_limit"]["limit"] == 1
    assert not is_responding(f"{url}/health")
