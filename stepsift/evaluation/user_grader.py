"""The user's own grading function, `evaluate.grader`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepsift.errors import StepsiftError
from stepsift.grading.grader import Grade
from stepsift.grading.replies import get_final_reply, split_code_blocks
from stepsift.settings.evaluation import EvaluateSettings
from stepsift.utils.plugins import load_function


@dataclass(frozen=True)
class Generation:
    """The argument of the user's function."""

    benchmark: str
    question: str
    gold: str | None
    record: dict[str, Any] | None
    """The benchmark's row, with all of its columns."""
    text: str
    """The whole generation, with its reasoning."""

    @property
    def reply(self) -> str:
        """The text after the reasoning."""
        return get_final_reply(self.text)

    @property
    def code(self) -> str | None:
        """The last code block of the reply."""
        return next((block.strip("\n") for block in split_code_blocks(self.reply)[-2:-1]), None)


def load_user_grader(settings: EvaluateSettings, root: Path = Path()) -> Callable[[Generation], Grade]:
    """Import the function that `settings.grader` names, and wrap it. Its file is relative to `root`."""
    assert settings.grader is not None
    name = str(root / Path(settings.grader).expanduser()) if settings.grader_file else settings.grader
    try:
        function = load_function(name)
    except StepsiftError as error:
        raise StepsiftError(f"evaluate.grader: {error}") from error
    if not callable(function):
        raise StepsiftError(f"evaluate.grader {settings.grader} is not a function.")

    def grade_generation(generation: Generation) -> Grade:
        location = f"on the question {generation.question[:60]!r} of {generation.benchmark}"
        try:
            result = function(generation)
        except Exception as error:
            raise StepsiftError(
                f"evaluate.grader raised {error!r} {location}. The generations are saved for the next run."
            ) from error
        if result not in (True, False, None):
            raise StepsiftError(
                f"evaluate.grader returned {result!r} {location}; expected True, False or None."
            )
        return Grade("unknown" if result is None else "correct" if result else "wrong")

    return grade_generation
