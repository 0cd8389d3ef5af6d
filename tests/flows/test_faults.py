"""Failures, signals and a full disk."""

import json
import re
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from stepsift.errors import StepsiftError, TransientError
from stepsift.flows.worker import start_worker
from stepsift.utils.subprocesses import is_alive
from stepsift.workspace.locks import lock_stage
from stepsift.workspace.paths import Workspace
from tests.flows.support import (
    build_environment,
    find_free_port,
    invoke_stepsift,
    query_prefect,
    read_records,
    wait_until,
    write_shell_workspace,
)
from tests.support import STEPSIFT, run_stepsift

pytestmark = pytest.mark.slow


def test_stage_error_is_one_message_and_the_cause_in_prefect(copy_workspace, environment, prefect_url):
    workspace = copy_workspace()
    params = workspace / "params.yaml"
    params.write_text(params.read_text().replace('/pool"', '/missing"'))
    result = run_stepsift("run", workspace, env=environment, check=False)
    assert result.returncode == 1
    first_line, message = result.stderr.splitlines()
    assert first_line == "fingerprint: running" and "missing does not exist" in message
    failed, *earlier = read_records(workspace)
    assert (failed["status"], f"Error: {failed['error']}") == ("failed", message)
    states = {run["id"]: run["state"] for run in query_prefect(prefect_url, "flow_runs")}
    assert states[failed["prefect_run_id"]]["type"] == "FAILED"
    assert "missing does not exist" in states[failed["prefect_run_id"]]["message"]
    invoke_stepsift("verify", workspace, earlier[-1]["id"], "--sample=0")


def test_killed_stage_fails_alone_and_a_traceback_is_logged(copy_workspace, tmp_path):
    workspace = copy_workspace()
    process, messages = psutil.Process(), []

    def find_forked_stage():
        children = [child for child in process.children() if "stepsift.flows.worker" in child.cmdline()]
        return [stage for child in children for stage in child.children()]

    with start_worker(Workspace(workspace), []) as worker, ThreadPoolExecutor() as threads:
        with lock_stage(Workspace(workspace), "sample"):  # The stage waits for this lock.
            future = threads.submit(worker.run_stage, ["sample"], {}, messages.append)
            wait_until(find_forked_stage)[0].kill()
            with pytest.raises(StepsiftError, match=r"signal 9 .* memory ran out"):
                future.result()
        worker.run_stage(["sample"], {}, messages.append)
        assert find_forked_stage() == []

        with pytest.raises(StepsiftError, match="TypeError"):
            worker.run_stage(["sample", "extra"], {}, lambda level, message: messages.append(message))
        assert "Traceback" in messages[0]


def test_unreachable_model_is_a_transient_error_with_one_message(copy_workspace, tmp_path):
    workspace = copy_workspace()
    params = workspace / "params.yaml"
    params.write_text(re.sub(r"  name: .*", "  name: team/model", params.read_text(), count=1))
    unreachable_hub = {"HF_ENDPOINT": f"http://127.0.0.1:{find_free_port()}", "HF_HUB_CACHE": str(tmp_path)}
    environment = build_environment(**unreachable_hub)
    result = run_stepsift("stage", "fingerprint", cwd=workspace, env=environment, check=False)
    assert result.returncode == TransientError.exit_code
    assert result.stderr.startswith("Error: ") and "team/model" in result.stderr
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signal_ends_every_child_and_a_busy_workspace_is_reported(tmp_path, environment, signal_number):
    # One grandchild leaves the process group, and the stage itself ignores SIGTERM.
    command = (
        "python -c 'import os, time; os.setsid(); time.sleep(300)' & trap '' TERM; touch started; sleep 300"
    )
    write_shell_workspace(tmp_path, {"slow": {"cmd": command}})
    # With no server configured, the run's own Prefect server is one more child.
    is_killed = signal_number == signal.SIGKILL
    with psutil.Popen(
        [STEPSIFT, "run", tmp_path],
        env=build_environment() if is_killed else environment,
        stderr=subprocess.PIPE,
        # A shell's background jobs, as CI may be one, inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        text=True,
    ) as run:
        try:
            wait_until((tmp_path / "started").exists)
            settings = (tmp_path / "params.yaml").read_text()
            with pytest.raises(StepsiftError, match="is busy"):
                invoke_stepsift("run", tmp_path, "--set", "seed=1")
            assert (tmp_path / "params.yaml").read_text() == settings
            descendants = run.children(recursive=True)
        finally:
            run.send_signal(signal_number)
        status, messages = run.wait(), run.stderr.read()
    wait_until(lambda: not any(map(is_alive, descendants)), timeout=10 if is_killed else 0)
    record = json.loads(invoke_stepsift("runs", tmp_path, "--json"))[0]
    assert record["status"] == ("crashed" if is_killed else "cancelled")
    assert is_killed or (status == 128 + signal_number and messages.splitlines()[-1].startswith("Stopped."))


def test_unreachable_prefect_server_is_named_without_its_password(tmp_path):
    environment = build_environment(PREFECT_API_URL=f"http://team:hunter2@127.0.0.1:{find_free_port()}/api")
    write_shell_workspace(tmp_path, {"stale": {"cmd": "true"}})
    result = run_stepsift("run", tmp_path, env=environment, check=False)
    assert result.returncode == 75 and "does not respond" in result.stderr and "hunter2" not in result.stderr


def test_full_disk_gives_one_message_and_keeps_earlier_runs(
    first_run, copy_workspace, tmp_path, environment, run_flow
):
    # A small disk that only this test's processes see.
    in_namespace = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = f"mount -t tmpfs -o size=64k tmpfs {tmp_path}"
    if not shutil.which("unshare") or subprocess.run([*in_namespace, mount], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    workspace = copy_workspace()
    script = (
        f"{mount} && cat /dev/zero > {tmp_path}/filler 2> /dev/null; rm -r {workspace}/.stepsift/cache;"
        f" ln -s {tmp_path} {workspace}/.stepsift/cache; {STEPSIFT} run {workspace}"
    )
    result = subprocess.run([*in_namespace, script], env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "The disk is full." in result.stderr.splitlines()[-1]
    assert run_flow(workspace)["outputs"] == first_run.unlogged_record["outputs"]
