"""Mathematical equivalence, by math-verify. This module is imported only in the grader's worker process."""

import logging
import re
import signal
import zlib
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from stepsift.grading.numbers import format_number

_SCIENTIFIC = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([+-]?)0*(\d+)(?![\w.])")
_UPRIGHT_CONSTANT = re.compile(r"\\(?:mathrm|text|rm)\s*\{\s*([ei])\s*\}")
_TYPED_ROOT = re.compile(r"(?:√|(?<![\\a-z])sqrt) ?(?:\(([^()]*)\)|(\d+(?:\.\d+)?|[a-z]\b))")
_SPACED_NUMBERS = re.compile(r"[\d.]+(?: [\d.]+)+")
_DELIMITERS = re.compile(r"\\?\$|\\[()\[\]]")
_SYMBOLS = str.maketrans({"−": "-", "π": "\\pi ", "≤": "\\le ", "≥": "\\ge ", "∞": "\\infty ", "∪": "\\cup "})
# math-verify compares to six decimals, so all small numbers are equal to it.
_SMALL_MAGNITUDE = 1e-2
_RELATIVE_TOLERANCE = 1e-3
_MAX_KEY_MAGNITUDE = 10**100


@lru_cache(maxsize=1024)
def _parse(answer: str) -> list[Any]:
    """Return the expression and its cleaned text, only the text if it is not valid LaTeX, or nothing."""
    latex = _DELIMITERS.sub("", answer.replace("\\\\", "\\\\ ")).translate(_SYMBOLS)
    latex = " ".join(latex.split()).removesuffix(".")
    if _SPACED_NUMBERS.fullmatch(latex):  # math-verify would add them up.
        latex = latex.replace(" ", ", ")
    # math-verify would read the exponent as Euler's number, and drop an upright constant as a unit.
    latex = _SCIENTIFIC.sub(r"\1\\times 10^{\2\3}", latex)
    latex = _UPRIGHT_CONSTANT.sub(r" \1", latex)
    latex = _TYPED_ROOT.sub(lambda root: rf"\sqrt{{{root[1] or root[2]}}}", latex)
    return parse(f"$${latex}$$", [LatexExtractionConfig()], parsing_timeout=None)


def is_parsable(answer: str) -> bool:
    """Return whether math-verify reads `answer` as an expression."""
    return any(not isinstance(reading, str) for reading in _parse(answer))


def are_equivalent(gold: str, answer: str) -> bool | None:
    """Compare two expressions. Return None if they differ and one of them cannot be parsed."""
    expected, actual = _parse(gold), _parse(answer)
    if verify(expected, actual, timeout_seconds=None, allow_set_relation_comp=True):
        pairs = zip(sorted(_get_magnitudes(expected[0])), sorted(_get_magnitudes(actual[0])), strict=False)
        return all(
            max(pair) >= _SMALL_MAGNITUDE or max(pair) - min(pair) <= _RELATIVE_TOLERANCE * max(pair)
            for pair in pairs
        )
    return False if is_parsable(gold) and is_parsable(answer) else None


def _get_magnitudes(value: Any) -> list[Any]:
    """Return the absolute values of the numbers that an answer consists of."""
    if isinstance(value, sympy.Eq):
        return _get_magnitudes(value.rhs)
    if isinstance(value, sympy.Interval):
        return _get_magnitudes(value.start) + _get_magnitudes(value.end)
    if isinstance(value, sympy.Tuple | sympy.FiniteSet | sympy.MatrixBase):
        return [magnitude for member in value for magnitude in _get_magnitudes(member)]
    if isinstance(value, sympy.Expr) and value.is_number:
        magnitude = abs(value.doit().evalf(30))
        return [magnitude] if magnitude.is_Number and magnitude.is_finite else []
    return []


def compute_key(answer: str) -> str | None:
    """Return a string that equivalent expressions share, or None if `answer` cannot be evaluated."""
    try:
        return _format_value(_parse(answer)[0]) if is_parsable(answer) else None
    except Exception:  # SymPy raises many types, and none of them may end a run.
        return None


def _format_value(value: Any) -> str:
    if isinstance(value, sympy.Eq) and value.lhs.is_Symbol:
        return _format_value(value.rhs)
    if isinstance(value, sympy.Eq):
        sides = (value.lhs - value.rhs, value.rhs - value.lhs)
        return min(map(_format_value, sides)) + "=0"
    if isinstance(value, sympy.Rel | sympy.And | sympy.Or):
        return _format_value(value.func(*value.args).as_set())
    if isinstance(value, sympy.Interval):
        opening, closing = "[("[bool(value.left_open)], "])"[bool(value.right_open)]
        return f"{opening}{_format_value(value.start)},{_format_value(value.end)}{closing}"
    if isinstance(value, sympy.Union):
        return "∪".join(sorted(map(_format_value, value.args)))
    if isinstance(value, sympy.FiniteSet):
        members = sorted(set(map(_format_value, value.args)))
        return members[0] if len(members) == 1 else "{" + ",".join(members) + "}"
    if isinstance(value, sympy.Tuple | sympy.MatrixBase):
        return "(" + ",".join(map(_format_value, value)) + ")"
    if value.is_infinite:
        return str(value)
    # Expressions are equivalent if they agree at an arbitrary point, which each variable's name determines.
    # Near 1, too many floors and powers would agree.
    point = {
        symbol: 11 + 11 * sympy.Rational(zlib.crc32(str(symbol).encode()), 2**32)
        for symbol in value.free_symbols
    }
    real, imaginary = value.doit().subs(point).evalf(120, chop=1e-110).as_real_imag()
    if max(abs(real), abs(imaginary)) > _MAX_KEY_MAGNITUDE:
        raise OverflowError
    key = format_number(Fraction(str(real))) + (
        f"+{format_number(Fraction(str(imaginary)))}i" if imaginary else ""
    )
    return f"f({','.join(sorted(map(str, point)))})={key}" if point else key


@cache
def _prepare_process() -> None:
    logging.disable()
    are_equivalent(r"\sqrt{4}", "x+2")  # The parser's start-up must not count against a request's timeout.


def call_with_timeout(timeout_seconds: float, function_name: str, *arguments: str) -> Any:
    """Call a function of this module, and end this process if that takes over `timeout_seconds` of CPU time."""
    _prepare_process()
    # The timer's signal has no handler, so the kernel ends the process even inside C code. It counts CPU time,
    # so a busy machine gives the same results.
    signal.setitimer(signal.ITIMER_PROF, timeout_seconds)
    try:
        return globals()[function_name](*arguments)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
