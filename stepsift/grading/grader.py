"""The comparison of answers with golds and with each other."""

import signal
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, Self

from stepsift.grading.extraction import extract_answer
from stepsift.grading.golds import parse_gold
from stepsift.grading.numbers import are_quantities_equal
from stepsift.grading.questions import Question
from stepsift.grading.values import Answer, is_string_literal, normalize_words, parse_value
from stepsift.utils.subprocesses import WorkerExitedError, WorkerProcess

type Outcome = Literal[
    "correct", "wrong", "unknown", "no_answer", "cut_off", "bad_reference", "timeout", "too_long"
]

LIBRARIES = ("math-verify", "latex2sympy2-extended", "sympy")
"""The distributions whose versions can change a grade."""

_OUTCOMES: dict[bool | None, Outcome] = {True: "correct", False: "wrong", None: "unknown"}
_MATHEMATICAL_TYPES = ("number", "expression")


@dataclass(frozen=True, slots=True)
class Grade:
    outcome: Outcome
    answer: str | None = None


class _EquivalenceWorker:
    """Calls the functions of `equivalence.py` in a process that starts on first use, and caches their results.

    math-verify's own timeout works only in a main thread, and not inside C code.
    """

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._lock = threading.Lock()
        self._process: WorkerProcess | None = None
        self._results: dict[tuple[str, ...], Any] = {}

    def call(self, *request: str) -> Any:
        """Return the result of `request`, a function's name and its arguments, or raise TimeoutError."""
        with self._lock:
            if request not in self._results:
                self._results[request] = self._send(request)
        if (result := self._results[request]) is TimeoutError:
            raise TimeoutError
        return result

    def _send(self, request: tuple[str, ...]) -> Any:
        self._process = self._process or WorkerProcess("stepsift.grading.equivalence:call_with_timeout")
        try:
            return self._process.call(self._timeout_seconds, *request)
        except WorkerExitedError as error:
            self.stop()
            if error.returncode not in (-signal.SIGPROF, -signal.SIGKILL):  # SIGKILL: out of memory.
                raise
            return TimeoutError

    def stop(self) -> None:
        if self._process:
            self._process.close()
            self._process = None


class Grader:
    """Compares answers by their type. Only expressions reach math-verify, each within `timeout_seconds`."""

    def __init__(self, timeout_seconds: float = 5) -> None:
        self._worker = _EquivalenceWorker(timeout_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.stop()

    def grade(self, gold: str | None, text: str, finished: bool = True, question: str = "") -> Grade:
        """Grade the generation `text`. Where it allows several readings, the most probable one counts."""
        if not self.is_gradable(gold, question):
            return Grade("bad_reference")
        if not finished:
            return Grade("cut_off")
        readings, parsed_question = parse_gold(gold or "", question)
        if (answer := extract_answer(text, parsed_question)) is None:
            return Grade("no_answer")
        stated = answer.key if answer.type == "choice" and answer.key else answer.text
        try:
            return Grade(_OUTCOMES[self.match_gold(readings, answer, parsed_question)], stated)
        except TimeoutError:
            return Grade("timeout", stated)

    def is_gradable(self, gold: str | None, question: str = "") -> bool:
        """Return whether an answer can be compared with `gold`."""
        for reading in parse_gold(gold or "", question)[0]:
            with suppress(TimeoutError):
                if "\\" not in (reading.key or "") or reading.type != "expression":
                    return True
                if self._worker.call("is_parsable", reading.text):
                    return True
        return False

    def compute_key(self, answer: Answer, question: Question) -> str | None:
        """Return a string that equivalent answers share, or None if `answer` is uncertain or not comparable."""
        if not answer.is_certain:
            return None
        key = self._compute_value_key(answer)
        if key and answer.type in _MATHEMATICAL_TYPES:
            # A vote for an option's value is a vote for its letter.
            for letter, option in question.options.items():
                if self._compute_value_key(parse_value(option)) == key:
                    return letter
        return key

    def _compute_value_key(self, answer: Answer) -> str | None:
        if answer.type == "expression":
            with suppress(TimeoutError):
                return self._worker.call("compute_key", answer.text) or answer.key
        return answer.key

    def match_gold(self, readings: Sequence[Answer], answer: Answer, question: Question) -> bool | None:
        """Return whether `answer` equals one of the gold's `readings`, or None if that cannot be decided.

        Raises:
            TimeoutError: math-verify exceeded its time limit.
        """
        results = {self._compare(gold, answer, question) for gold in readings}
        return True if True in results else False if results == {False} else None

    def _compare(self, gold: Answer, answer: Answer, question: Question) -> bool | None:
        if answer.key is None:
            return None
        if question.gold_form == "literal":
            return _compare_literals(gold, answer)
        if (gold.type == "choice") != (answer.type == "choice"):
            gold, answer = (_resolve_option(side, question) for side in (gold, answer))
        if gold.quantity and answer.quantity:
            return are_quantities_equal(gold.quantity, answer.quantity)
        if gold.key == answer.key:
            return True
        if gold.type == answer.type == "choice":
            return False
        if gold.type in _MATHEMATICAL_TYPES and answer.type in _MATHEMATICAL_TYPES:
            return self._worker.call("are_equivalent", *map(_get_latex, (gold, answer)))
        return _compare_words(gold, answer)


def _resolve_option(answer: Answer, question: Question) -> Answer:
    """Replace an option's letter with its text, if the question lists it."""
    option = question.options.get(answer.key or "") if answer.type == "choice" else None
    return parse_value(option) if option else answer


def _get_latex(answer: Answer) -> str:
    """Return the text for math-verify, which reads neither number words nor every unit."""
    if answer.quantity is None or answer.quantity.unit == "%":
        return answer.text
    value = answer.quantity.value
    return str(answer.key) if "." in answer.text and abs(value) >= 1e-4 else str(value)


def _compare_literals(gold: Answer, answer: Answer) -> bool:
    if gold.key == answer.key or gold.text == answer.text.strip():
        return True
    # Without quotes, an answer cannot show the spaces at its ends, and a full stop may end the sentence.
    expected, actual = str(gold.key).strip(" "), str(answer.key)
    return not is_string_literal(answer.text) and expected in (actual, actual.removesuffix("."))


def _compare_words(gold: Answer, answer: Answer) -> bool | None:
    expected, actual = (
        side.key if side.type == "text" and side.key else normalize_words(side.text)
        for side in (gold, answer)
    )
    if (
        expected
        and expected.replace(" ", "") == actual.replace(" ", "")
        and not (gold.quantity or answer.quantity)
    ):
        return True
    # "Mumbai, India" may or may not be the answer "Mumbai", and a letter may name an option in an image.
    overlaps = f" {expected} " in f" {actual} " or f" {actual} " in f" {expected} "
    return None if overlaps or "choice" in (gold.type, answer.type) else False
