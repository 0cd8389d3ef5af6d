"""What a question's text says about the form of its answer."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from stepsift.grading.numbers import NUMBER_IN_PROSE, NUMBER_IN_WORDS
from stepsift.grading.values import parse_value

type AnswerForm = Literal["choice", "literal", "value", "words", "essay"]

_OPTION_LABEL = re.compile(r"([A-J])(?<![^\s$}(\x80-\uffff].)[).:．、）：]\s*")
_CODE = re.compile(
    r"```|\bdef \w+\(|\bassert \w+\(|\bprint(?:f|ln)?\(|console\.log\(|#include|\nsample input"
)
_ESSAY = re.compile(
    r"(?:^|[.:?\n] ?)(?:please )?(?:prove|show that|explain|describe|discuss|summari[sz]e|translate|why"
    r"|implement|write (?:an?|me|code))\b|证明"
)
_ASKS_FOR_VALUE = re.compile(
    r"\bhow (?:many|much|long|far|old|fast|tall|high|often)\b|\b(?:find|compute|calculate|evaluate|simplify"
    r"|solve|determine)\b|\bwhat (?:number|fraction|percent|year|(?:is|was) the (?:\w+ )?(?:value|number|sum"
    r"|total|probability|area|length|result))|多少|求"
)
_ASKS_FOR_WORDS = re.compile(
    r"(?:^|[.,?\n] ?)(?:who|where|which|is|are|does|do|did|can)\b[^.,?\n]{0,200}\?\s*$"
)
_MAX_SCANNED_LENGTH = 4000


@dataclass
class Question:
    text: str = ""
    gold_form: AnswerForm | None = None
    """The form of the gold, which overrides what the text suggests."""

    @cached_property
    def options(self) -> dict[str, str]:
        """The text of each option by its letter: the longest run of labels from A. Empty if there is none."""
        run: list[re.Match[str]] = []
        longest = run
        for label in _OPTION_LABEL.finditer(self.text):
            if label[1] == "A":
                run = [label]
            elif run and ord(label[1]) == ord(run[-1][1]) + 1:
                run.append(label)
            if len(run) >= len(longest):
                longest = run
        if len(longest) < 2:
            return {}
        ends = [label.start() for label in longest[1:]] + [len(self.text)]
        return {
            label[1]: self.text[label.end() : end].partition("\n")[0].rstrip(",;(（ \t\r")
            for label, end in zip(longest, ends, strict=True)
        }

    @cached_property
    def has_code(self) -> bool:
        return _CODE.search(self.text.lower()) is not None

    @cached_property
    def form(self) -> AnswerForm | None:
        """The expected form of the answer, or None if neither the gold nor the text tells."""
        if self.gold_form:
            return self.gold_form
        if self.has_code:
            return "literal"
        ending = self.text[-_MAX_SCANNED_LENGTH:].lower()
        if _ASKS_FOR_VALUE.search(ending):
            return "value"
        if _ESSAY.search(ending):
            return "essay"
        if _ASKS_FOR_WORDS.search(ending):
            return "words"
        return "value" if len(self.number_keys) > 1 else None

    @cached_property
    def number_keys(self) -> set[str | None]:
        """The keys of the numbers that the question gives."""
        ending = self.text[-_MAX_SCANNED_LENGTH:]
        numbers = NUMBER_IN_PROSE.findall(ending) + NUMBER_IN_WORDS.findall(ending.lower())
        return {parse_value(number).key for number in numbers}
