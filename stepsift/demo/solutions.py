"""Generated solutions: sound or flawed, in four styles of writing."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple

from stepsift.demo.problems import OPERATIONS, RESULTS, Problem

SOUND = "none"
FLAWS = {
    "arithmetic_slip": 5,
    "wrong_operation": 5,
    "skipped_step": 4,
    "swapped_answer": 2,
    "loop": 2,
    "cut_off": 2,
}
"""Each flaw and its relative frequency."""

_CONFUSED_WITH = {"+": "-", "-": "+", "*": "+", "/": "-"}


class Line(NamedTuple):
    quantity: str
    calculation: str
    result: int


class Solution(NamedTuple):
    text: str
    answer: int | None


def _format_notes(lines: list[Line], answer: int) -> str:
    steps = [f"{line.quantity[0].upper()}{line.quantity[1:]}: {line.calculation}" for line in lines]
    return "\n".join([*steps, f"The answer is {answer}."])


def _format_numbered(lines: list[Line], answer: int) -> str:
    steps = [f"Step {n}: Count the {line.quantity}. {line.calculation}." for n, line in enumerate(lines, 1)]
    return "\n".join([*steps, f"Final answer: {answer}"])


def _format_explained(lines: list[Line], answer: int) -> str:
    steps = [
        f"{'Next' if index else 'First'} we need the {line.quantity}. "
        f"Since {line.calculation}, there are {line.result}."
        for index, line in enumerate(lines)
    ]
    return "\n\n".join([*steps, f"So the answer is {answer}."])


def _format_prose(lines: list[Line], answer: int) -> str:
    clauses = [f"the number of {line.quantity} is {line.calculation}" for line in lines]
    steps = [f"We see that {', and '.join(clauses[start : start + 2])}." for start in range(0, len(lines), 2)]
    return "\n\n".join([*steps, f"The answer is $\\boxed{{{answer}}}$."])


STYLES: dict[str, Callable[[list[Line], int], str]] = {
    "notes": _format_notes,
    "numbered": _format_numbered,
    "explained": _format_explained,
    "prose": _format_prose,
}


def write_solution(problem: Problem, style: str, flaw: str, random: Random) -> Solution:
    flaw_index = random.randrange(len(problem.steps))
    lines = _compute_lines(problem, flaw, flaw_index, random)
    answer = lines[-1].result
    if flaw == "swapped_answer":
        answer = random.choice(sorted({lines[0].result, problem.numbers["a"], answer + 1} - {answer}))
    elif flaw == "loop":
        lines[flaw_index:flaw_index] = [lines[flaw_index]] * random.randint(2, 3)
    text = STYLES[style](lines, answer)
    if flaw == "cut_off":
        words = text.rpartition("\n")[0].split(" ")
        return Solution(" ".join(words[: random.randrange(len(words) // 2, len(words))]), None)
    return Solution(text, answer)


def _compute_lines(problem: Problem, flaw: str, flaw_index: int, random: Random) -> list[Line]:
    """Compute the steps. A mistake in step `flaw_index` is propagated through the later steps."""
    values = dict(problem.numbers)
    lines = []
    for index, step in enumerate(problem.steps):
        mistake = flaw if index == flaw_index else SOUND
        left, right = values[step.left], values[step.right]
        if mistake == "skipped_step":
            values[RESULTS[index]] = right if step.right in RESULTS else left
            continue
        operator_symbol = (
            _CONFUSED_WITH[step.operator_symbol] if mistake == "wrong_operation" else step.operator_symbol
        )
        result = OPERATIONS[operator_symbol](left, right)
        if mistake == "arithmetic_slip":
            result += random.choice([-2, -1, 1, 2, 10])
        values[RESULTS[index]] = result
        equals = "is about" if operator_symbol == "/" and left % right else "="
        lines.append(Line(step.quantity, f"{left} {operator_symbol} {right} {equals} {result}", result))
    return lines
