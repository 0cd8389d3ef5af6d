"""Converting exceptions into one-line messages that are safe to display and to store."""

import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from dvc.exceptions import DvcException

from stepsift.errors import StepsiftError
from stepsift.utils.redaction import redact_message

DISK_FULL = "The disk is full. Free some space and run again: finished work is kept."

# Libraries in Rust and C report a full disk only in their message text.
_DISK_FULL_PHRASES = (
    os.strerror(errno.ENOSPC),
    os.strerror(errno.EDQUOT),
    "disk is full",
    "file write failed",
)
_MIN_FREE_BYTES = 20 << 20


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def is_expected_error(error: BaseException) -> bool:
    """Return whether the message alone explains the error, so that no traceback is needed."""
    return isinstance(error, StepsiftError | OSError | DvcException) or describe_error(error) == DISK_FULL


def describe_error(error: BaseException) -> str:
    """Return the error's message with secrets masked, prefixed by its type unless it is a StepsiftError."""
    if any(phrase in str(cause) for cause in _iterate_causes(error) for phrase in _DISK_FULL_PHRASES):
        return DISK_FULL
    if isinstance(error, StepsiftError):
        return redact_message(str(error))
    return redact_message(f"{type(error).__name__}: {error}")


def check_disk_space(directory: Path) -> None:
    """Raise StepsiftError if the disk is full, since the databases of DVC and Prefect would fail obscurely."""
    if shutil.disk_usage(directory).free < _MIN_FREE_BYTES:
        raise StepsiftError(DISK_FULL)
