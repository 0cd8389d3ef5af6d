"""The exceptions whose messages are shown to users."""

import difflib
from collections.abc import Iterable


class StepsiftError(Exception):
    """A problem that the user can fix. The command line prints its message and no traceback."""

    exit_code = 1


class TransientError(StepsiftError):
    """An error that a retry may fix, such as an unreachable server. The flow retries the stage."""

    exit_code = 75  # EX_TEMPFAIL


class Rejection(Exception):
    """One trace cannot be used. It is listed in `rejected.parquet` and the run continues."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail


def format_suggestion(word: str, valid_words: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that suggests the valid word nearest to a mistyped one."""
    nearest = difflib.get_close_matches(word, list(valid_words), n=1, cutoff=0)
    return f" Did you mean {nearest[0]}?" if nearest else ""
