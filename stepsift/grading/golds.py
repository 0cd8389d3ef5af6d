"""Gold answers: how several accepted aliases are stored in one string, and how a gold is read."""

import re
from collections.abc import Sequence
from itertools import combinations

from stepsift.grading.choices import parse_letters
from stepsift.grading.numbers import NUMBER, are_quantities_equal
from stepsift.grading.questions import AnswerForm, Question
from stepsift.grading.values import Answer, is_string_literal, parse_literal, parse_value

ALIAS_SEPARATOR = " ‖ "
_LETTER_LIST = re.compile(r"[A-J](?:, ?[A-J])+")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d{1,2}")
_FORMS: dict[str, AnswerForm] = {
    "number": "value",
    "expression": "value",
    "choice": "choice",
    "text": "words",
}
_MAX_COMPARED_VALUES = 20


def join_golds(golds: Sequence[str]) -> str:
    """Store a list of golds in one string.

    Option letters and distinct mathematical values are the parts of one answer, and are joined with commas.
    Any other list holds aliases, of which one must match, and is joined with `ALIAS_SEPARATOR`.
    """
    distinct = list(dict.fromkeys(golds))
    values = list(map(parse_value, distinct))
    quantities = [value.quantity for value in values[:_MAX_COMPARED_VALUES] if value.quantity]
    has_equal_values = len({value.key for value in values}) < len(values) or any(
        are_quantities_equal(*pair) for pair in combinations(quantities, 2)
    )
    if len(distinct) > 1 and (has_equal_values or any(value.type == "text" for value in values)):
        return ALIAS_SEPARATOR.join(distinct)
    if len(distinct) > 1:
        # The separator in 1,000 would be read as one between values.
        distinct = [
            text.replace(",", "") if NUMBER.fullmatch(text.lstrip("-$")) else text for text in distinct
        ]
    return ", ".join(distinct)


def parse_gold(gold: str, question_text: str) -> tuple[list[Answer], Question]:
    """Return the comparable answers of `gold`, and the question with the answer form that they imply."""
    question = Question(question_text)
    gold_answers = []
    for alias in filter(None, map(str.strip, gold.split(ALIAS_SEPARATOR))):
        value = parse_value(alias)
        if question.options and value.type != "number" and (choice := _parse_choice(alias, question)):
            gold_answers.append(choice)
        elif _LETTER_LIST.fullmatch(alias):
            gold_answers.append(Answer(alias, "choice", ",".join(sorted(alias.replace(" ", "").split(",")))))
        elif is_string_literal(alias) or (
            value.type != "choice" and not question.options and question.has_code
        ):
            gold_answers.append(parse_literal(alias))
            question.gold_form = "literal"
        else:
            gold_answers.append(value)
            if _DECIMAL_COMMA.fullmatch(alias):
                gold_answers.append(parse_value(alias.replace(",", ".")))
    gold_answers = [answer for answer in gold_answers if answer.key is not None]
    if gold_answers and not question.gold_form:
        has_text_answer = any(answer.type == "text" for answer in gold_answers)
        question.gold_form = "words" if has_text_answer else _FORMS[gold_answers[0].type]
    return gold_answers, question


def _parse_choice(gold: str, question: Question) -> Answer | None:
    letters = [letter for letter, option in question.options.items() if option == gold]
    if len(letters) == 1 and gold not in question.options:
        return Answer(gold, "choice", letters[0])
    return parse_letters(gold, question.options)
