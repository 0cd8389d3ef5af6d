"""Running each stage in a process of its own, so that a crash ends only that stage and its memory is freed.

stepsift's stages are forked from a fork server that imports their libraries once and never initializes CUDA. The
stages that need PyTorch have a server of their own, so that the others run while it imports. Any other command runs
in a shell, as under `dvc repro`.
"""

import gc
import json
import logging
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import IO

from stepsift.errors import StepsiftError, TransientError
from stepsift.utils.logs import configure_logging
from stepsift.utils.redaction import redact_message
from stepsift.utils.subprocesses import ProcessGroup, build_python_command
from stepsift.workspace.paths import Workspace

logger = logging.getLogger(__name__)

LogCallback = Callable[[int, str], None]
"""Receives the level and the redacted text of each message of a stage."""

_STAGE_COMMAND = re.compile(r"stepsift stage (\w+)((?: [\w.+=-]+)*)")
_MODEL_MODULES = ("transformers.modeling_utils", "stepsift.tokenization.encoder", "<model>")
_TRAINING_MODULES = (*_MODEL_MODULES, "stepsift.training.launch", "stepsift.training.trainer")
_MODEL_STAGES = {
    "validate": _MODEL_MODULES,  # transformers imports PyTorch for its tokenizers too.
    "check_memory": _MODEL_MODULES,
    "warmup": _MODEL_MODULES,
    "score": (*_MODEL_MODULES, "stepsift.scoring.executors.local"),
    "sft": _TRAINING_MODULES,
    "evaluate": _MODEL_MODULES,
}
"""The stages that need PyTorch, with their slow imports. `<model>` is the model's module in transformers."""
_FORK_SERVER_ENVIRONMENT = {
    # Otherwise a library that calls `torch.cuda.is_available()` on import would initialize CUDA.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",
}


def parse_stage_command(commands: Sequence[str]) -> list[str] | None:
    """Return the stage's name and arguments if `commands` is just `stepsift stage ...`, and None otherwise."""
    match = _STAGE_COMMAND.fullmatch("\n".join(commands))
    return match and [match[1], *match[2].split()]


class StageWorker:
    """The flow's connection to its stage processes. Threads may share it.

    Args:
        runs_scorer: Whether the warm-up and scoring use a model. If not, they do without PyTorch.
    """

    def __init__(self, processes: ProcessGroup, workspace_directory: Path, runs_scorer: bool) -> None:
        self._processes = processes
        self._workspace_directory = workspace_directory
        self._model_stages = _MODEL_STAGES.keys() - (() if runs_scorer else ("warmup", "score"))
        self._controls: dict[bool, Connection] = {}
        self._control_lock = threading.Lock()

    def preload(self, stages: Sequence[str]) -> None:
        """Start the fork servers of `stages`. While one has no request, it imports their modules in order."""
        for stage in stages:
            self._get_control(stage, stages)

    def run_stage(self, arguments: Sequence[str], environment: Mapping[str, str], log: LogCallback) -> None:
        """Run `stepsift stage *arguments` in a forked process, and return when that process has exited."""
        connection, stage_connection = Pipe()
        error, status = None, None
        with connection, suppress(EOFError, OSError):  # The fork server has died, so there is no status.
            with self._control_lock, stage_connection:
                control = self._get_control(arguments[0])
                control.send((list(arguments), dict(environment)))
                send_handle(control, stage_connection.fileno(), 0)
            while status is None:
                match connection.recv():
                    case "log", level, message:
                        log(level, message)
                    case "error", error:
                        pass
                    case "exit", status:
                        pass
        if error is not None:
            raise error
        _check_exit_status(-signal.SIGKILL if status is None else status)

    def stop(self) -> None:
        """Terminate the fork servers, and any stage that is still running."""
        self._processes.terminate()

    def run_command(
        self, command: str, directory: Path, environment: Mapping[str, str], log: LogCallback
    ) -> None:
        """Run a user's `command` in the shell that DVC would use."""
        from dvc.stage.run import _make_cmd, get_executable

        process = self._processes.start(
            _make_cmd(get_executable(), command),
            environment,
            cwd=directory,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        relays = [
            threading.Thread(target=_relay_output, args=(source, target, log), daemon=True)
            for source, target in ((process.stdout, sys.stdout), (process.stderr, sys.stderr))
        ]
        for relay in relays:
            relay.start()
        status = process.wait()
        for relay in relays:
            relay.join(timeout=1)  # The command's background processes may hold the pipe open.
        _check_exit_status(status)

    def _get_control(self, stage: str, expected_stages: Sequence[str] = ()) -> Connection:
        """Return the connection to the fork server of `stage`, which is started if necessary."""
        uses_model = stage in self._model_stages
        if uses_model not in self._controls:
            stages = [name for name in expected_stages if (name in self._model_stages) == uses_model]
            self._controls[uses_model], server_control = Pipe()
            with server_control:
                descriptor = server_control.fileno()
                kind = "model" if uses_model else "data"
                command = build_python_command("-m", __name__, str(descriptor), kind, *stages)
                # Commands in the user's settings are looked up on the user's PATH.
                environment = {**_FORK_SERVER_ENVIRONMENT, "PATH": os.environ.get("PATH", os.defpath)}
                self._processes.start(
                    command, environment, cwd=self._workspace_directory, pass_fds=[descriptor]
                )
        return self._controls[uses_model]


@contextmanager
def start_worker(workspace: Workspace, expected_stages: Sequence[str]) -> Iterator[StageWorker]:
    """Yield a worker whose processes end with the block. It starts importing the modules of `expected_stages`."""
    with ProcessGroup() as processes:
        worker = StageWorker(processes, workspace.root, workspace.load_settings().score.runs_model)
        worker.preload(expected_stages)
        yield worker


def _check_exit_status(status: int) -> None:
    if status < 0:
        hint = " That usually means that memory ran out." if status == -signal.SIGKILL else ""
        raise StepsiftError(f"Its process was ended by signal {-status} ({signal.strsignal(-status)}).{hint}")
    if status:
        error_type = TransientError if status == TransientError.exit_code else StepsiftError
        raise error_type(f"Its command exited with status {status}.")


def _relay_output(source: IO[str], target: IO[str], log: LogCallback) -> None:
    with source:
        for line in source:
            print(line, end="", file=target, flush=True)
            log(logging.INFO, redact_message(line.rstrip()))


def _serve_forks(control: Connection, uses_model: bool, expected_stages: Sequence[str]) -> None:
    """Fork a process for each request on `control`, and send its exit status on the request's connection."""
    gc.set_threshold(100_000)  # The imports create a million objects, none of them garbage.
    os.set_inheritable(control.fileno(), False)
    from stepsift.tasks.command import execute_stage

    pending_modules = [module for stage in expected_stages for module in _list_modules(stage, uses_model)]
    running: dict[int, tuple[BaseProcess, Connection]] = {}
    while True:
        ready = wait([control, *running], timeout=0 if pending_modules else None)
        for sentinel in running.keys() & set(ready):
            process, connection = running.pop(sentinel)
            process.join()
            with connection, suppress(OSError):
                connection.send(("exit", process.exitcode))
        if control in ready:
            arguments, environment = control.recv()
            connection = Connection(recv_handle(control))
            os.set_inheritable(connection.fileno(), False)
            for module in _list_modules(arguments[0], uses_model):
                _preload(module)
            gc.freeze()  # A collection in the child would otherwise copy every page of the heap.
            process = multiprocessing.get_context("fork").Process(
                target=_run_forked_stage, args=(execute_stage, arguments, environment, connection)
            )
            process.start()
            running[process.sentinel] = process, connection
        elif not ready:
            _preload(pending_modules.pop(0))


def _list_modules(stage: str, uses_model: bool) -> list[str]:
    return [f"stepsift.tasks.{stage}", *(_MODEL_STAGES[stage] if uses_model else ())]


def _preload(module: str) -> None:
    try:
        if module == "<model>":
            _preload_model_modules()
        else:
            import_module(module)
    except Exception as error:  # The stage repeats the import if it needs the module, and reports the error.
        logger.debug(f"Cannot preload {module}: {error!r}")


@cache
def _preload_model_modules() -> None:
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

    from stepsift.modeling.loading import resolve_model

    settings = Workspace(Path.cwd()).load_settings()
    for name, revision in {(settings.model.name, settings.model.revision), settings.trained_model}:
        config = json.loads((resolve_model(name, revision, weights=False) / "config.json").read_bytes())
        MODEL_FOR_CAUSAL_LM_MAPPING[CONFIG_MAPPING[config["model_type"]]]


class _ConnectionHandler(logging.Handler):
    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", record.levelno, redact_message(self.format(record)))

    def send(self, *message: object) -> None:
        assert self.lock is not None
        with self.lock, suppress(OSError):  # The flow has died, and the watchdog will end this process.
            self._connection.send(message)


def _run_forked_stage(
    execute_stage: Callable[[str, Sequence[str]], None],
    arguments: Sequence[str],
    environment: Mapping[str, str],
    connection: Connection,
) -> None:
    os.environ.update(environment)
    handler = _ConnectionHandler(connection)
    logging.getLogger("stepsift").addHandler(handler)
    if "torch" in sys.modules and sys.modules["torch"].cuda._is_in_bad_fork():
        logger.info("A library initialized CUDA on import, so the stage runs in a new interpreter.")
        command = build_python_command("-c", "from stepsift.cli import main; main()", "stage", *arguments)
        os.execv(command[0], command)
    try:
        execute_stage(arguments[0], arguments[1:])
    except StepsiftError as error:
        handler.send("error", error)
        sys.exit(error.exit_code)


if __name__ == "__main__":
    configure_logging()
    with suppress(EOFError):
        _serve_forks(Connection(int(sys.argv[1])), sys.argv[2] == "model", sys.argv[3:])
