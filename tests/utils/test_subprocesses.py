import os
import signal
import subprocess
import time
from multiprocessing.connection import wait

import psutil
import pytest

from stepsift.utils.subprocesses import (
    ProcessGroup,
    WorkerExitedError,
    WorkerProcess,
    build_python_command,
    is_alive,
)

# Prints the id of a grandchild that ignores SIGTERM and has left the process group.
DETACHED_CHILD = """
import signal, subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(subprocess.Popen(["sleep", "60"], start_new_session=True).pid, flush=True)
time.sleep(60)
"""


def test_exit_terminates_detached_descendants_that_ignore_sigterm():
    with ProcessGroup(grace_seconds=0.2) as group:
        child = group.start(build_python_command("-c", DETACHED_CHILD), stdout=subprocess.PIPE)
        with child.stdout:
            grandchild = psutil.Process(int(child.stdout.readline()))
    assert child.returncode == -signal.SIGKILL
    assert not is_alive(grandchild)


def test_busy_worker_exits_after_its_parent_is_killed():
    script = """
from stepsift.utils.subprocesses import WorkerProcess
worker = WorkerProcess("builtins:eval")
process_id = worker.call("__import__('os').getpid()")
worker.submit("9 ** 9 ** 9")
print(process_id, flush=True)
worker.receive()
"""
    with subprocess.Popen(build_python_command("-c", script), stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    deadline = time.monotonic() + 30
    while is_alive(worker) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not is_alive(worker)


def test_worker_returns_results_in_order_raises_errors_and_reports_its_exit():
    with WorkerProcess("builtins:eval", {"ANSWER": "42"}) as worker:
        worker.submit("__import__('os').environ['ANSWER']")
        worker.submit("__import__('os').getpid()")
        assert wait([worker]) == [worker]
        assert worker.receive() == "42"
        assert worker.receive() != os.getpid()
        with pytest.raises(ZeroDivisionError) as raised:
            worker.call("1 / 0")
        assert "Traceback" in raised.value.__notes__[0]
        with pytest.raises(RuntimeError, match="Local: text"):
            worker.call("exec('class Local(Exception): pass\\nraise Local(\"text\")')")
        for _ in range(2):
            with pytest.raises(WorkerExitedError) as exited:
                worker.call("__import__('signal').raise_signal(9)")
            assert exited.value.returncode == -signal.SIGKILL
