"""Logging configuration. Modules log to `logging.getLogger(__name__)`."""

import logging
import os

from stepsift.utils.console import console, escape_control_characters
from stepsift.utils.redaction import redact_message

LOG_LEVEL_VARIABLE = "STEPSIFT_LOG_LEVEL"


class RedactingFilter(logging.Filter):
    """Masks secrets in a record's message and traceback, in place, so that later handlers get the masked text."""

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg = redact_message(logging.Formatter().format(record))
        record.args = record.exc_info = record.exc_text = record.stack_info = None
        return True


class _ConsoleHandler(logging.Handler):
    """Writes to standard error through the console that draws the progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(escape_control_characters(self.format(record)))


def configure_logging(verbose: bool = False) -> None:
    """Send stepsift's log messages to standard error. `verbose` adds debug messages, in child processes too."""
    if verbose:
        os.environ[LOG_LEVEL_VARIABLE] = "DEBUG"
    logger = logging.getLogger("stepsift")
    logger.setLevel(os.environ.get(LOG_LEVEL_VARIABLE, "INFO"))
    if not any(isinstance(handler, _ConsoleHandler) for handler in logger.handlers):
        handler = _ConsoleHandler()
        handler.addFilter(RedactingFilter())
        logger.addHandler(handler)
