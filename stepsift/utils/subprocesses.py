"""Child processes that exit with their parent, even if the parent receives SIGKILL.

`ProcessGroup` supervises commands, and `WorkerProcess` calls one Python function in a child process. The children
share a process group with a watchdog, which waits on a pipe from the parent. If that pipe closes, the watchdog
terminates the group and all of its descendants.
"""

import gc
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self

import psutil

from stepsift.utils.logs import configure_logging

# A shell waits, so that the interpreter starts only if the parent dies.
_WATCHDOG_SCRIPT = 'read _; exec "$@"'


class ProcessGroup:
    """A context manager that terminates the commands it started, and their descendants, on exit.

    Args:
        grace_seconds: The time between SIGTERM and SIGKILL.
    """

    def __init__(self, grace_seconds: float = 2) -> None:
        self._grace_seconds = grace_seconds
        self._processes: list[subprocess.Popen[Any]] = []
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        cleanup_command = _build_entry_command("_terminate_own_group", str(self._grace_seconds))
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG_SCRIPT, "sh", *cleanup_command],
            stdin=subprocess.PIPE,
            process_group=0,
        )
        return self

    def start(
        self, command: Sequence[str], environment: Mapping[str, str] | None = None, **options: Any
    ) -> subprocess.Popen[Any]:
        """Start `command` in the group, with this installation's programs first on its PATH.

        Args:
            environment: Variables to add to those of this process.
            options: Arguments of `subprocess.Popen`. `stdin` defaults to the null device.
        """
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
        options.setdefault("stdin", subprocess.DEVNULL)
        with self._lock:
            process = subprocess.Popen(
                command,
                env={**os.environ, "PATH": path, **(environment or {})},
                process_group=self._watchdog.pid,
                **options,
            )
            self._processes.append(process)
        return process

    def __exit__(self, *exception: object) -> None:
        self.terminate()

    def terminate(self) -> None:
        """Terminate the group's processes and wait for them. The group can start no more."""
        with self._lock:
            if self._watchdog.returncode is not None:
                return
            _terminate_group(self._watchdog.pid, self._grace_seconds)
            self._watchdog.kill()
            self._watchdog.communicate()
            for process in self._processes:
                process.kill()
                process.wait()


class WorkerExitedError(RuntimeError):
    """A worker process exited before it replied. A negative `returncode` is the signal that ended it."""

    def __init__(self, function: str, returncode: int) -> None:
        super().__init__(function, returncode)
        self.returncode = returncode

    def __str__(self) -> str:
        return f"The worker process of {self.args[0]} exited with status {self.returncode}."


class WorkerProcess:
    """A child process that calls one function for each request, in order. Use it from one thread at a time.

    The process starts and imports the function's module at once. Unlike `multiprocessing`, it does not import the
    user's script. Arguments, results and exceptions are pickled. Use `multiprocessing.connection.wait(workers)`
    to wait for the first reply of several workers.

    Args:
        function: The function's name, as `package.module:function`.
        environment: Variables to add to those of this process.
    """

    def __init__(self, function: str, environment: Mapping[str, str] | None = None) -> None:
        self._function = function
        self._connection, child_connection = Pipe()
        self._group = ProcessGroup().__enter__()
        with child_connection:
            descriptor = child_connection.fileno()
            self._process = self._group.start(
                _build_entry_command("_serve_requests", function, str(descriptor)),
                {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), **(environment or {})},
                pass_fds=[descriptor],
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def fileno(self) -> int:
        """Return a descriptor that is readable when `receive` would not block."""
        return self._connection.fileno()

    def submit(self, *arguments: Any) -> None:
        """Send a request. This blocks only while `arguments` exceed the socket's buffer and the worker is busy."""
        with suppress(ConnectionError):  # `receive` reports the exit status.
            self._connection.send(arguments)

    def receive(self) -> Any:
        """Return the result of the oldest unanswered request, or raise the exception that the function raised.

        Raises:
            WorkerExitedError: The process exited without a reply.
        """
        try:
            result, error = self._connection.recv()
        except EOFError, ConnectionError:
            raise WorkerExitedError(self._function, self._process.wait()) from None
        if error is not None:
            raise error
        return result

    def call(self, *arguments: Any) -> Any:
        """Submit a request and receive its result."""
        self.submit(*arguments)
        return self.receive()

    def close(self) -> None:
        """Terminate the process, busy or not, and its descendants."""
        if not self._connection.closed:
            self._group.terminate()
            self._connection.close()


def build_python_command(*arguments: str) -> list[str]:
    """Build a command for this interpreter. -P keeps files in the working directory from shadowing modules."""
    return [sys.executable, "-P", *arguments]


def is_alive(process: psutil.Process) -> bool:
    """Return whether `process` exists and is not a zombie."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _build_entry_command(function: str, *arguments: str) -> list[str]:
    return build_python_command("-c", f"import sys, {__name__} as m; m.{function}(*sys.argv[1:])", *arguments)


def _list_group_members(group_id: int) -> set[psutil.Process]:
    """List the processes of a group except its leader, with descendants that have left the group."""
    members = set()
    for process_id in psutil.pids():
        with suppress(OSError, psutil.Error):
            if process_id != group_id and os.getpgid(process_id) == group_id:
                process = psutil.Process(process_id)
                members |= {process, *process.children(recursive=True)}
    return members


def _terminate_group(group_id: int, grace_seconds: float) -> None:
    members: set[psutil.Process] = set()
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        members |= _list_group_members(group_id)
        for process in members:
            with suppress(psutil.Error):
                process.send_signal(signal_number)
        deadline = time.monotonic() + grace_seconds
        while any(map(is_alive, members)) and time.monotonic() < deadline:
            time.sleep(0.005)


def _terminate_own_group(grace_seconds: str) -> None:
    _terminate_group(os.getpid(), float(grace_seconds))


def _serve_requests(function_name: str, descriptor: str) -> None:
    connection = Connection(int(descriptor))
    os.set_inheritable(connection.fileno(), False)
    configure_logging()
    gc.set_threshold(100_000)  # The import creates many objects, none of them garbage.
    function = pkgutil.resolve_name(function_name)
    with suppress(EOFError, ConnectionError):
        while True:
            arguments = connection.recv()
            reply: tuple[Any, Exception | None]
            try:
                reply = function(*arguments), None
            except Exception as error:
                reply = None, _make_picklable(error)
            connection.send(reply)


def _make_picklable(error: Exception) -> Exception:
    """Return `error`, or a RuntimeError if it cannot be unpickled, with the worker's traceback as a note."""
    note = f"In the worker process:\n{''.join(traceback.format_exception(error))}"
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(note)
    return error
