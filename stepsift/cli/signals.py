"""Stopping a long command cleanly on SIGINT and SIGTERM."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer


@contextmanager
def handle_interrupts(
    exit_message: str = "Stopped. Finished work is kept, and the next run resumes from it.",
) -> Iterator[None]:
    """Make SIGTERM unwind the stack as Ctrl-C does, so that child processes are terminated and awaited."""
    received_signals = []

    def raise_interrupt(number: int, frame: object) -> None:
        received_signals.append(number)
        raise KeyboardInterrupt

    previous_handler = signal.signal(signal.SIGTERM, raise_interrupt)
    try:
        yield
    except KeyboardInterrupt:
        print(exit_message, file=sys.stderr)
        raise typer.Exit(128 + (received_signals or [signal.SIGINT])[0]) from None
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
