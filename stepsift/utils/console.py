"""Terminal output. Progress goes to standard error, and results to standard output."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import Progress

logger = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 20
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def create_console(stderr: bool = False) -> Console:
    """Create a console that never interprets users' text as markup."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun, which is pluralized unless the count is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def escape_control_characters(text: str) -> str:
    """Replace control characters, which a terminal would interpret, with escape sequences such as `\\x1b`."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text.replace("\r\n", "\n"))


console = create_console(stderr=True)


@contextmanager
def track_progress(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield a callback that reports completed work: to a bar in a terminal, or as periodic log lines."""
    if console.is_terminal:
        with Progress(console=console, transient=True, speed_estimate_period=600) as progress:
            task = progress.add_task(description, total=total)
            yield lambda amount: progress.advance(task, amount)
        return

    start_time = last_log_time = time.monotonic()
    completed = 0.0

    def advance(amount: float) -> None:
        nonlocal completed, last_log_time
        completed += amount
        now = time.monotonic()
        if now - last_log_time >= _LOG_INTERVAL_SECONDS and 0 < completed < total:
            last_log_time = now
            remaining = timedelta(seconds=round((now - start_time) * (total - completed) / completed))
            logger.info(f"{description}: {completed / total:.0%}, {remaining} left")

    yield advance
