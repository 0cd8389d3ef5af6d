"""Commands from the user's settings: a generation server or an external harness."""

import os
import shlex
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

from stepsift.errors import StepsiftError
from stepsift.utils.subprocesses import ProcessGroup

_GRACE_SECONDS = 20
_LOG_TAIL_LINES = 15
_LOG_TAIL_BYTES = 8000


@dataclass(frozen=True)
class RunningCommand:
    process: subprocess.Popen[bytes]
    log: IO[bytes]

    def read_log_tail(self) -> str:
        """Return the last lines of the command's standard output and standard error."""
        offset = max(0, os.fstat(self.log.fileno()).st_size - _LOG_TAIL_BYTES)
        tail = os.pread(self.log.fileno(), _LOG_TAIL_BYTES, offset).decode(errors="replace")
        return "\n".join(tail.splitlines()[-_LOG_TAIL_LINES:])


@contextmanager
def start_command(setting: str, template: str, **values: object) -> Iterator[RunningCommand]:
    """Start `template` without a shell, and terminate it and its descendants on exit.

    Args:
        setting: The key that holds `template`, for error messages.
        values: The value of each `{name}` placeholder.
    """
    arguments = shlex.split(template)
    for name, value in values.items():
        arguments = [argument.replace(f"{{{name}}}", str(value)) for argument in arguments]
    # A server needs an environment of its own, so the user's `python` must come before stepsift's.
    user_path = os.environ.get("PATH", os.defpath)
    environment = {"PATH": os.pathsep.join([user_path, sysconfig.get_path("scripts")])}
    with tempfile.TemporaryFile() as log, ProcessGroup(_GRACE_SECONDS) as group:
        try:
            process = group.start(arguments, environment, stdout=log, stderr=log)
        except OSError as error:
            raise StepsiftError(f"{setting} did not start: {error}") from error
        yield RunningCommand(process, log)
