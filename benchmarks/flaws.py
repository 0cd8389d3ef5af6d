"""Planted flaws. Each takes a trace's steps, the last being its answer, and returns a flawed copy's steps."""

import re
from collections.abc import Callable
from random import Random

from stepsift.grading.markers import find_last_marker

Steps = list[str]
Flaw = Callable[[Steps, Random], Steps]

_OPENERS = ("Wait, ", "Again, ", "Let me check: ", "So, ", "Hmm, ")


def _choose_step(steps: Steps, random: Random) -> int:
    """Return the index of a step before the answer, of at least 30 characters if there is one."""
    before_answer = range(len(steps) - 1)
    return random.choice([index for index in before_answer if len(steps[index]) >= 30] or before_answer)


def _shift_numbers(text: str, offset: int) -> str:
    return re.sub(r"\d+", lambda number: str(int(number[0]) + offset), text)


def _insert_copies(copies: Callable[[str, Random], Steps]) -> Flaw:
    def flaw(steps: Steps, random: Random) -> Steps:
        index = _choose_step(steps, random)
        return [*steps[: index + 1], *copies(steps[index], random), *steps[index + 1 :]]

    return flaw


def _reword_step(step: str, random: Random) -> Steps:
    copies = []
    for opener in random.sample(_OPENERS, 3):
        words = step.split(" ")
        words.insert(random.randrange(len(words)), random.choice(("then", "indeed", "also")))
        copies.append(opener + " ".join(words))
    return copies


def _repeat_two_steps(steps: Steps, random: Random) -> Steps:
    index = random.randrange(len(steps) - 2)
    return [*steps[:index], *steps[index : index + 2] * 3, *steps[index + 2 :]]


def _loop_in_line(steps: Steps, random: Random) -> Steps:
    index = _choose_step(steps, random)
    return [*steps[:index], steps[index] + f" {' '.join(steps[index].split()[-6:])}" * 5, *steps[index + 1 :]]


def _shuffle_steps(steps: Steps, random: Random) -> Steps:
    order = list(range(len(steps) - 1))
    while order == sorted(order):
        random.shuffle(order)
    return [*(steps[index] for index in order), steps[-1]]


def _omit_step(steps: Steps, random: Random) -> Steps:
    index = _choose_step(steps, random)
    return steps[:index] + steps[index + 1 :]


def _truncate_mid_sentence(steps: Steps, random: Random) -> Steps:
    index = _choose_step(steps, random)
    words = steps[index].split(" ")
    return [*steps[:index], " ".join(words[: max(1, len(words) // 2)])]


def _truncate_after_answer(steps: Steps, random: Random) -> Steps:
    """End at a step's end, after an answer was stated and before it is stated for the last time."""
    stating = [index for index, step in enumerate(steps) if find_last_marker(step) >= 0]
    return steps[: random.randrange(stating[0], stating[-1]) + 1] if len(stating) > 1 else steps


def build_foreign_step_flaw(others: list[Steps]) -> Flaw:
    return _insert_copies(lambda step, random: [random.choice(random.choice(others)[:-1])])


INCOHERENT: dict[str, Flaw] = {
    "shuffled steps": _shuffle_steps,
    "answer swapped": lambda steps, random: [*steps[:-1], _shift_numbers(steps[-1], random.randint(1, 9))],
    "one step left out": _omit_step,
    "later steps left out": lambda steps, random: [steps[0], steps[-1]],
}
LOOPS: dict[str, Flaw] = {
    "step repeated 3×": _insert_copies(lambda step, random: [step] * 2),
    "near repeats": _insert_copies(_reword_step),
    "cycle of two steps": _repeat_two_steps,
    "loop with changing numbers": _insert_copies(
        lambda step, _: [_shift_numbers(step, n) for n in (1, 2, 3)]
    ),
    "loop within a line": _loop_in_line,
}
TRUNCATIONS: dict[str, Flaw] = {
    "cut at a step's end": lambda steps, random: steps[
        : random.randint(len(steps) // 3, len(steps) * 3 // 4)
    ],
    "cut mid-sentence": _truncate_mid_sentence,
    "cut after stating an answer": _truncate_after_answer,
}
