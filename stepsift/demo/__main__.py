"""`python -m stepsift.demo DIRECTORY` writes the demo's pool, test set and, on request, its base model."""

import sys
from pathlib import Path
from typing import Annotated

import orjson
import typer

from stepsift.demo.generate import QUESTION_COUNT, TEST_QUESTION_COUNT, write_demo
from stepsift.demo.student import write_student
from stepsift.errors import StepsiftError
from stepsift.utils.storage import atomic_write


def main(
    directory: Path,
    seed: int = 0,
    questions: int = QUESTION_COUNT,
    test_questions: int = TEST_QUESTION_COUNT,
    student: Annotated[bool, typer.Option("--student", help="Also write a small untrained model.")] = False,
) -> None:
    """Generate word problems: a pool of candidate solutions, some of them flawed, and a test set."""
    pool_path, model_directory = directory / "pool.jsonl", directory / "model"
    try:
        if student and model_directory.exists():
            raise StepsiftError(f"{model_directory} exists and would be replaced. Choose another directory.")
        write_demo(directory, seed, questions, test_questions)
    except StepsiftError as error:
        sys.exit(f"Error: {error}")
    print(f"Generated {questions:,} questions in {pool_path} and {test_questions:,} in test.jsonl.")
    if student:
        rows = map(orjson.loads, pool_path.read_bytes().splitlines())
        with atomic_write(model_directory) as temporary_path:
            write_student((f"{row['question']}\n{row['response']}" for row in rows), temporary_path)


if __name__ == "__main__":
    typer.run(main)
