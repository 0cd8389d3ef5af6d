"""The demo's generated pool and test set."""

from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

import orjson

from stepsift.demo.problems import Problem, draw_problem
from stepsift.demo.solutions import FLAWS, SOUND, STYLES, write_solution
from stepsift.errors import StepsiftError
from stepsift.utils.storage import atomic_write

QUESTION_COUNT = 150
TEST_QUESTION_COUNT = 60

_FLAW_RATES = (0.15, 0.4, 0.65)
"""A question is easy, medium or hard, so on some questions most candidates are wrong."""


def write_demo(
    directory: Path, seed: int = 0, questions: int = QUESTION_COUNT, test_questions: int = TEST_QUESTION_COUNT
) -> None:
    """Write pool.jsonl, with a candidate in each style for each question, and test.jsonl.

    The test set depends only on its size and the seed, and a larger pool begins with the smaller one. An
    existing file with other content raises `StepsiftError`.
    """
    random = Random(f"test {seed}")
    tests = _draw_distinct_problems(random, test_questions, set())
    test_rows = [_build_test_row(problem, random) for problem in tests]

    problems = _draw_distinct_problems(Random(f"pool {seed}"), questions, set(map(_get_signature, tests)))
    random = Random(f"candidates {seed}")
    pool_rows = [row for problem in problems for row in _generate_candidates(problem, random)]

    contents = {
        directory / name: b"".join(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in rows)
        for name, rows in (("pool.jsonl", pool_rows), ("test.jsonl", test_rows))
    }
    for path, content in contents.items():
        if path.exists(follow_symlinks=False) and not (path.is_file() and path.read_bytes() == content):
            raise StepsiftError(
                f"{path} exists with other content and would be replaced. Choose another directory."
            )
    for path, content in contents.items():
        if not path.exists():
            with atomic_write(path) as temporary_path:
                temporary_path.write_bytes(content)


def _get_signature(problem: Problem) -> tuple[Any, ...]:
    return problem.topic, *problem.numbers.values()


def _draw_distinct_problems(random: Random, count: int, reserved: set[tuple[Any, ...]]) -> list[Problem]:
    """Draw problems whose signature is not `reserved`. A test question with other names is still that question."""
    problems: dict[str, Problem] = {}
    while len(problems) < count:
        problem = draw_problem(random)
        if _get_signature(problem) not in reserved:
            problems[problem.question] = problem
    return list(problems.values())


def _build_test_row(problem: Problem, random: Random) -> dict[str, Any]:
    solution = write_solution(problem, random.choice(list(STYLES)), SOUND, random)
    return {"question": problem.question, "answer": str(solution.answer), "solution": solution.text}


def _generate_candidates(problem: Problem, random: Random) -> Iterator[dict[str, Any]]:
    """Yield one row per style. Flaws are independent of the style, so a score gains nothing from preferring a style."""
    rate = random.choice(_FLAW_RATES)
    for style in STYLES:
        flaw = random.choices(list(FLAWS), list(FLAWS.values()))[0] if random.random() < rate else SOUND
        sound = write_solution(problem, style, SOUND, random)
        solution = write_solution(problem, style, flaw, random)
        yield {
            "question": problem.question,
            "response": solution.text,
            "teacher": style,
            "topic": problem.topic,
            "correct": solution.answer == sound.answer,
            "flaw": flaw,
        }
