"""Checks of the evaluation settings that run before any training."""

import logging
import shlex
from importlib.util import find_spec
from pathlib import Path

from stepsift.data.benchmarks import HELD_OUT_FILE, read_benchmark
from stepsift.errors import StepsiftError
from stepsift.evaluation.user_grader import load_user_grader
from stepsift.grading.grader import Grader
from stepsift.settings import Settings
from stepsift.utils.storage import compute_digest, compute_file_digest

logger = logging.getLogger(__name__)

_MIN_GRADABLE_FRACTION = 0.5
_USER_CODE_SUFFIXES = (".py", ".sh", ".yaml", ".yml")


def check_evaluation(settings: Settings, image_directory: Path, root: Path = Path()) -> None:
    """Raise `StepsiftError` if `evaluate.grader` does not load, or most of a benchmark cannot be graded.

    Args:
        image_directory: Receives the benchmarks' images.
        root: The directory that relative paths start from.
    """
    if settings.evaluate.grader:
        load_user_grader(settings.evaluate, root)
        return
    with Grader() as grader:
        for path in settings.evaluate.benchmarks:
            location = path if "://" in path else root / Path(path).expanduser()
            problems = read_benchmark(location, image_directory, settings.pool)
            gradable_count = sum(
                grader.is_gradable(problem.gold, problem.prompt.question) for problem in problems
            )
            if gradable_count >= _MIN_GRADABLE_FRACTION * len(problems):
                continue
            message = (
                f"The benchmark {path} cannot be graded: only {gradable_count:,} of its {len(problems):,} "
                "questions have a gold that is a number, an expression, an option or a short text. Name the "
                "gold's column with pool.gold, or set evaluate.grader to a function that grades a generation."
            )
            if Path(path).name != HELD_OUT_FILE:
                raise StepsiftError(message)
            # A pool of code or prose can still be selected from, and its hold-out has a reference loss.
            logger.warning(f"{message} Until then, only its reference loss compares the arms.")


def digest_user_code(settings: Settings, root: Path = Path()) -> str:
    """Return a digest of the grader's source file, and of the scripts and configs that the harness names."""
    options = settings.evaluate
    names = [
        name for name in shlex.split(options.harness_command or "") if name.endswith(_USER_CODE_SUFFIXES)
    ]
    if options.grader_file:
        names.append(options.grader_file)
    elif options.grader and (spec := find_spec(options.grader.rpartition(":")[0])) and spec.origin:
        names.append(spec.origin)
    return compute_digest([compute_file_digest(root / name) for name in names if (root / name).is_file()])
