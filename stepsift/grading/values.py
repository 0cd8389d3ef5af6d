"""The type and the canonical spelling of an answer, by rules that are cheap enough for millions of traces."""

import ast
import re
import unicodedata
import warnings
from fractions import Fraction
from functools import lru_cache
from typing import Literal, NamedTuple

from stepsift.grading.numbers import Quantity, format_number, parse_quantity

type AnswerType = Literal["number", "expression", "choice", "text", "code"]

MAX_ANSWER_LENGTH = 500
_MAX_COMPARABLE_WORDS = 8

_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|textit|textrm|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_ENVIRONMENT = re.compile(r"\\(?:begin|end)\{[^{}]*\}")
_DEGREE = re.compile(r"\^ ?\{?\\circ\}? *")
_DECORATION = re.compile(
    r"\\?\$|\\left\b|\\right\b|\\displaystyle|(?<!\\)\\[()\[\]!,;]|\\(?=%)|^\*\*|\*\*(?![\d(])|[€£¥`]"
)
_FULL_WIDTH = re.compile("[！-～]+")
_LETTER = re.compile(
    r"(?:(?i:option|choice) )?(?:\(([A-J])\)(?:[.:]? .*)?|([A-J])(?:[.:)]|[:)] .*|\. [^A-Za-z].*)?)"
)
_ASSIGNMENT = re.compile(
    r"[a-zA-Z](?:_\{\w+\}|_\w|[₀-₉]+)? ?= ?(?=[^=]+$)|[-+*/×÷x\d\s().,]+= ?(?=[\d.,-]+$)"
)
_APPROXIMATION = re.compile(r"(?:approximately|about|roughly|exactly|equal to|≈|\\approx) ?", re.IGNORECASE)
_PARENTHESISED_UNIT = re.compile(r"(?<=[\d%]) \(([A-Za-z][A-Za-z ./-]*)?\)")
_WORD = re.compile(r"(?<![\\A-Za-z{])(?!sqrt|sin\b|cos\b|tan\b|log\b|exp\b)[A-Za-z]{3,}|[^\W\x00-\u03ff₀-₉]")
_OPERATOR = re.compile(r"[\\^=<>+√]")
_BOOLEAN = re.compile(r"(yes|no|true|false)(?:$|[,.;:!]| because| since)", re.IGNORECASE)
# Dates, times of day and bracket sequences, which math-verify would evaluate or refuse.
_NOT_ARITHMETIC = re.compile(
    r"\d{4}-\d\d-\d\d|\d\d?/\d\d?/\d{2,4}|\d\d?:0\d|\d\d?(?::\d\d)+ ?(?i:[ap]\.?m)|[\[\](){}<> ]+"
)
_DOLLAR_AMOUNT = re.compile(r"[^$]*\\\$.*|[^$]*\$[^$]*")
_ARTICLE = re.compile(r"^(?:the|an?) (?=\w)")
_SPACE_OUTSIDE_NUMBERS = re.compile(r"(?<!\d) | (?!\d)")
_STRING_LITERAL = re.compile(r"""b?(['"]).*\1|[\[({].*['"].*[\])}]""", re.DOTALL)


class Answer(NamedTuple):
    text: str
    """The answer as stated."""
    type: AnswerType
    key: str | None
    """Equal for answers that differ only in spelling. None if the answer cannot be compared."""
    quantity: Quantity | None = None
    is_certain: bool = True
    """False if the text allows other readings, and this is only the most probable one."""
    context: str = ""
    """The sentence that the answer was taken from, if that holds more than the answer."""


@lru_cache(maxsize=65_536)
def parse_value(text: str) -> Answer:
    """Return the type and key of `text`, which is an answer or a gold without the words around it."""
    if len(text) > MAX_ANSWER_LENGTH:
        return Answer(text, "text", None)
    if text.isascii() and text.isdigit():
        return Answer(text, "number", str(int(text)), Quantity(Fraction(int(text))))
    plain = strip_markup(text)
    if letter := _LETTER.fullmatch(plain):
        return Answer(text, "choice", letter[1] or letter[2])
    for prefix in (_APPROXIMATION, _ASSIGNMENT):
        if match := prefix.match(plain):
            plain = plain[match.end() :]
    if quantity := parse_quantity(_PARENTHESISED_UNIT.sub(r" \1", plain).removesuffix("!").strip()):
        # After a small number, the mark may be a factorial.
        is_factorial = plain.endswith("!") and plain[:-1].isdigit() and 2 < quantity.value <= 20
        if quantity.unit is None and _DOLLAR_AMOUNT.fullmatch(text):
            quantity = quantity._replace(unit="dollar")
        if not is_factorial:
            return Answer(text, "number", format_number(quantity.value), quantity)
    if boolean := _BOOLEAN.match(plain):
        return Answer(text, "text", "yes" if boolean[1].lower() in ("yes", "true") else "no")
    if _NOT_ARITHMETIC.fullmatch(plain):
        return Answer(text, "text", re.sub("[ .]", "", plain.lower()))
    plain = _PARENTHESISED_UNIT.sub("", plain)
    if is_prose(plain) and (is_prose(_TEXT_COMMAND.sub("", text)) or not _OPERATOR.search(plain)):
        words = normalize_words(plain)
        return Answer(text, "text", words if 0 < len(words.split()) <= _MAX_COMPARABLE_WORDS else None)
    spelling = _SPACE_OUTSIDE_NUMBERS.sub("", plain).replace("\\dfrac", "\\frac").replace("\\tfrac", "\\frac")
    if not any(map(str.isalnum, spelling)):
        return Answer(text, "text", None)
    return Answer(text, "expression", spelling)


def strip_markup(text: str) -> str:
    """Remove Markdown and LaTeX decoration, currency signs and a final full stop from `text`."""
    text = text.replace("−", "-").replace("–", "-").replace("{,}", ",").replace("\\ ", " ").replace("~", " ")
    # NFKC would turn 2² into 22, so it is applied to full-width forms only.
    text = _FULL_WIDTH.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
    text = _DECORATION.sub("", _DEGREE.sub("°", _TEXT_COMMAND.sub(r" \1 ", text)))
    return " ".join(text.split()).removesuffix(".").removesuffix("。").strip()


def is_prose(text: str) -> bool:
    """Return whether `text` has a word, as opposed to only numbers, symbols and LaTeX commands."""
    return _WORD.search(_ENVIRONMENT.sub("", text)) is not None


def normalize_words(text: str) -> str:
    """Return the words of `text` without case, accents, punctuation or a leading article."""
    letters = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.casefold()))
    return _ARTICLE.sub("", " ".join(re.findall(r"(?:(?<!\w)-(?=\d))?\w+(?:[+#]+)?", letters)))


def is_string_literal(text: str) -> bool:
    """Return whether `text` is a quoted string, or a container that holds one."""
    return _STRING_LITERAL.fullmatch(text) is not None


@lru_cache(maxsize=65_536)
def parse_literal(text: str) -> Answer:
    """Parse `text` as a program's output, in which case and inner spaces matter. Quotes are optional."""
    source = text.strip()
    for candidate in (source, source.removesuffix(".").strip("*`$")):
        try:
            with warnings.catch_warnings(action="ignore"):
                value = ast.literal_eval(candidate[: 4 * MAX_ANSWER_LENGTH])
        except SyntaxError, ValueError, TypeError, MemoryError, RecursionError, OverflowError:
            continue
        if type(value) is int and str(value) == candidate:
            return parse_value(candidate)
        if isinstance(value, dict | set):
            members = value.items() if isinstance(value, dict) else value
            return Answer(text, "text", "{" + ", ".join(sorted(map(repr, members))) + "}")
        if isinstance(value, str):
            return Answer(text, "text", value)
        if candidate[0] in "[(b" or type(value) is float:
            return Answer(text, "text", repr(value))
        if value is None or isinstance(value, bool):
            return Answer(text, "text", candidate)
    if len(source) > 1 and source[0] == source[-1] and source[0] in "'\"`":
        source = source[1:-1]
    return Answer(text, "text", source.replace("\\n", "\n").replace("\\t", "\t"))
