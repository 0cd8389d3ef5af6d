"""Generated word problems of two to four steps, with small integers."""

import operator
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
RESULTS = "wxyz"
"""The names of the first to the fourth step's result. The question's own numbers are a to e."""

_MAX_RESULT = 60
_WORDS = {
    "name": "Ava Ben Cara Dan Ella Finn Gina Hugo Iris Jack Kate Leo Mia Noah Omar Rosa Sam Tina",
    "friend": "Amy Bob Carl Dora Eric Fay Greg Hana Ivan Jill Ken Lily Max Nina Paul Ruth Tom Zoe",
    "things": "apples pens books cards shells stamps coins eggs cookies stickers marbles pears toys beads",
    "holders": "boxes bags baskets jars crates trays",
    "goods": "hats mugs cakes kites balls maps plants candles",
    "place": "park library market school museum station",
    "day": "Monday Tuesday Wednesday Thursday Friday",
}


class Family(NamedTuple):
    question: str
    numbers: dict[str, tuple[int, int]]
    """The minimum and maximum of each number in the question."""
    steps: dict[str, str]
    """The quantity that each step computes, and its formula."""


FAMILIES = {
    "packs": Family(
        "{name} has {a} {holders} with {b} {things} in each. {friend} gives {name} {c} more {things}. "
        "How many {things} does {name} have now?",
        {"a": (2, 6), "b": (2, 9), "c": (2, 9)},
        {"{things} in the {holders}": "a * b", "{things} {name} has now": "w + c"},
    ),
    "change": Family(
        "{name} takes {c} dollars to buy {a} {goods}. The {goods} cost {b} dollars each. "
        "How many dollars does {name} have left after buying the {goods}?",
        {"a": (2, 5), "b": (2, 6), "c": (10, 30)},
        {"dollars spent": "a * b", "dollars left": "c - w"},
    ),
    "visitors": Family(
        "On {day}, {name} counts {a} people at the {place}. Then {b} leave the {place} and {c} arrive. "
        "How many people does {name} count now?",
        {"a": (8, 20), "b": (2, 9), "c": (2, 9)},
        {"people who stay": "a - b", "people there now": "w + c"},
    ),
    "sharing": Family(
        "{name} has {a} {things} and {friend} has {b}. They put the {things} equally into {c} {holders}. "
        "How many {things} are in each of the {holders}?",
        {"a": (3, 15), "b": (3, 15), "c": (2, 5)},
        {"{things} in all": "a + b", "{things} in each": "w / c"},
    ),
    "comparing": Family(
        "{name} has {a} {things}. {friend} has {b} times as many {things} as {name}, but then loses {c}. "
        "How many {things} do {name} and {friend} have together?",
        {"a": (2, 8), "b": (2, 4), "c": (2, 7)},
        {"{things} {friend} had": "a * b", "{things} {friend} keeps": "w - c", "{things} together": "x + a"},
    ),
    "stall": Family(
        "{name} sells {a} {goods} for {b} dollars each and {c} {things} for {d} dollars each. "
        "{name} then pays {friend} {e} dollars. How many dollars does {name} keep?",
        {"a": (2, 4), "b": (2, 5), "c": (2, 4), "d": (2, 3), "e": (2, 9)},
        {
            "dollars for {goods}": "a * b",
            "dollars for {things}": "c * d",
            "dollars earned": "w + x",
            "dollars kept": "y - e",
        },
    ),
}


class Step(NamedTuple):
    quantity: str
    left: str
    operator_symbol: str
    right: str


@dataclass(frozen=True)
class Problem:
    topic: str
    question: str
    numbers: dict[str, int]
    steps: list[Step]


def draw_problem(random: Random) -> Problem:
    topic = random.choice(list(FAMILIES))
    family = FAMILIES[topic]
    words = {placeholder: random.choice(choices.split()) for placeholder, choices in _WORDS.items()}
    steps = [Step(quantity.format(**words), *formula.split()) for quantity, formula in family.steps.items()]
    while True:
        numbers = {name: random.randint(*limits) for name, limits in family.numbers.items()}
        if _has_small_integer_results(numbers, steps):
            return Problem(topic, family.question.format(**words, **numbers), numbers, steps)


def _has_small_integer_results(numbers: dict[str, int], steps: list[Step]) -> bool:
    values = dict(numbers)
    for name, step in zip(RESULTS, steps, strict=False):
        left, right = values[step.left], values[step.right]
        values[name] = OPERATIONS[step.operator_symbol](left, right)
        if not 0 < values[name] <= _MAX_RESULT or (step.operator_symbol == "/" and left % right):
            return False
    return True
