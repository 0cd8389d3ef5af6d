"""Numbers as people write them: with separators, signs, fractions, scale words and units."""

import re
from decimal import Context, Decimal
from fractions import Fraction
from typing import NamedTuple

_UNSIGNED = (
    r"(?:(?:\d{1,3}(?:(?:,\\!|,|\{,\}|\\,|[\u2009\u202f])\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
)
NUMBER = re.compile(_UNSIGNED, re.ASCII)
"""An unsigned decimal number, with optional thousands separators."""

_SMALL_WORDS = (  # noqa: SIM905
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
).split()
_TENS_WORDS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_WORD_VALUES = {word: value for value, word in enumerate(_SMALL_WORDS)} | {
    word: 10 * tens for tens, word in enumerate(_TENS_WORDS, start=2)
}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SCALES |= {"trillion": 10**12, "万": 10**4, "亿": 10**8}
_SCALE = "|".join(_SCALES)
_DIGIT_WORD = "|".join(sorted(_WORD_VALUES, key=len, reverse=True))
_BELOW_HUNDRED = rf"(?:(?:{'|'.join(_TENS_WORDS)})[ -])?(?:{_DIGIT_WORD})\b"
_DENOMINATORS = {"half": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5}
NUMBER_IN_WORDS = re.compile(
    rf"\b{_BELOW_HUNDRED}(?:[ -](?:half|third|fourth|fifth)s?\b|-quarters?\b"
    rf"|(?: (?:{_SCALE})\b(?: (?:and )?{_BELOW_HUNDRED})?)*)"
)
"""A whole number or a simple fraction, in lower-case English words."""

# Each unit's dimension, and its size in the dimension's base unit.
_UNITS = {
    name + plural: (dimension, Fraction(size))
    for dimension, sizes in {
        "length": {
            "nm nanometer nanometre": "1e-9",
            "mm millimeter millimetre": "0.001",
            "cm centimeter centimetre": "0.01",
            "m meter metre": "1",
            "km kilometer kilometre": "1000",
            "inch inche": "0.0254",
            "ft foot feet": "0.3048",
            "yd yard": "0.9144",
            "mi mile": "1609.344",
        },
        "mass": {
            "mg milligram": "0.001",
            "g gram": "1",
            "kg kilogram": "1000",
            "oz ounce": "28.349523125",
            "lb": "453.59237",
        },
        "volume": {"mL ml milliliter millilitre": "0.001", "L liter litre": "1"},
        "time": {"ms": "0.001", "s sec second": "1", "min minute": "60", "h hr hour": "3600"}
        | {"day": "86400", "week": "604800"},
        "speed": {"m/s": "1", "km/h kph": "5/18", "mph": "0.44704"},
        "energy": {"J joule": "1", "kJ": "1000", "cal": "4.184", "kcal": "4184"},
        "money": {"cent": "0.01", "dollar": "1"},
        "celsius": {"°C": "1"},
        "fahrenheit": {"°F": "1"},
    }.items()
    for names, size in sizes.items()
    for name in names.split()
    for plural in (("", "s") if len(name) > 1 else ("",))
}
_UNIT = "|".join(map(re.escape, sorted(_UNITS, key=len, reverse=True)))
_VULGAR_FRACTIONS = dict(
    zip("½⅓⅔¼¾⅕⅙⅛⅜⅝⅞", "1/2 1/3 2/3 1/4 3/4 1/5 1/6 1/8 3/8 5/8 7/8".split(), strict=True)  # noqa: SIM905
)
_VULGAR = "".join(_VULGAR_FRACTIONS)
NUMBER_IN_PROSE = re.compile(
    r"(?:(?<![\w)])[-−](?:\\?[$€£¥])?)?(?<![A-Za-z_^\d])"
    rf"(?:\d+(?::\d\d)+|\d*[{_VULGAR}]|(?:\d+ ?)?\\[dt]?frac\{{\d+\}}\{{\d+\}}|\d+ \d+/\d+"
    rf"|{_UNSIGNED}(?:[eE][+-]?\d+|/\d+| ?(?:[x×*]|\\times) ?10\^\{{?-?\d+\}}?)?)"
    rf"(?!\d|st\b|nd\b|rd\b|th\b)(?: ?(?:{_SCALE}))?(?:\\?%| percent| ?(?:{_UNIT})(?![\w/^²³]))?",
    re.ASCII,
)
"""A signed number with its scale word and unit, where it stands in a sentence."""

_QUANTITY = re.compile(
    r"(?P<sign>[-+]|minus |negative )? ?"
    r"(?:(?:(?P<whole>\d+) )?(?P<numerator>\d+) ?/ ?(?P<denominator>0*[1-9]\d*)"
    rf"|(?P<decimal>\d{{1,3}}(?: \d{{3}})+(?!\d)|{_UNSIGNED})"
    r"(?:(?:[eE]| ?(?:[x×*]|\\times|\\cdot) ?10\^[{(]?)(?P<exponent>[+-]?\d{1,3})(?!\d)[})]?)?"
    rf"|(?P<words>(?i:{NUMBER_IN_WORDS.pattern})))"
    rf"(?: ?(?P<scale>{_SCALE})(?![a-z]))?(?P<percent> ?%| percent\b)?(?P<suffix>.*)",
    re.ASCII,
)
_FRACTION_COMMAND = re.compile(r"\\[dt]?frac ?(?:\{(\d+)\}|(\d))(?:\{(\d+)\}|(\d))")
# A single letter is a variable, as in `2x`, unless it is a unit's symbol after a space.
_SUFFIX = re.compile(
    r"(?:(?: ?°[CF]?| [mgshLJNVWKAM]\b| ?(?:[ck]m|mm|kg|mg|m[lL])\b| [A-Za-zµΩ']{2,}+| ?[\u4e00-\u9fff]++"
    r"|[/-][A-Za-z]++)(?: ?\^\{?-?\d\}?|[²³])?)*+"
)
_CHANGES_VALUE = re.compile(
    rf"\b(?:pi|{_SCALE}|{_DIGIT_WORD}|squared|cubed|factorial|root|half|halves|thirds?|fourths?|fifths?|twice"
    r"|plus|minus|or|not|than|sqrt|sin|cos|tan|log|ln|xy|ab)\b|或|分之",
    re.IGNORECASE,
)
_SIGNIFICANT_DIGITS = Context(prec=6)


class Quantity(NamedTuple):
    value: Fraction
    unit: str | None = None
    """`%`, or a unit that can be converted. Other nouns, such as `eggs`, are dropped."""


def parse_quantity(text: str) -> Quantity | None:
    """Parse `text`, which has no markup or currency sign, if all of it is one number and its unit."""
    text = _FRACTION_COMMAND.sub(lambda match: f" {match[1] or match[2]}/{match[3] or match[4]}", text)
    text = re.sub(f"[{_VULGAR}]", lambda match: f" {_VULGAR_FRACTIONS[match[0]]}", text)
    match = _QUANTITY.fullmatch(" ".join(text.split()))
    if not match or not _SUFFIX.fullmatch(suffix := match["suffix"]) or _CHANGES_VALUE.search(suffix):
        return None
    if match["numerator"]:
        value = int(match["whole"] or 0) + Fraction(int(match["numerator"]), int(match["denominator"]))
    elif match["decimal"]:
        value = Fraction(re.sub(r"[^\d.]", "", match["decimal"]) + f"e{match['exponent'] or 0}")
    else:
        value = _parse_words(match["words"].lower())
    value *= _SCALES.get(match["scale"], 1) * (1 if match["sign"] in (None, "+") else -1)
    unit = suffix.strip()
    return Quantity(value, "%" if match["percent"] else unit if unit in _UNITS else None)


def _parse_words(text: str) -> Fraction:
    total = group = 0
    for word in re.split("[ -]", text):
        if denominator := _DENOMINATORS.get(word.removesuffix("s")):
            return Fraction(group, denominator)
        if (scale := _SCALES.get(word, 1)) >= 1000:
            total, group = total + group * scale, 0
        else:
            group = group * scale + _WORD_VALUES.get(word, 0)
    return Fraction(total + group)


def format_number(value: Fraction) -> str:
    """Return the canonical spelling of `value`: six decimals, or six significant digits below 0.1."""
    if value.denominator == 1:
        return str(value.numerator)
    if abs(value) < Fraction(1, 10):
        return f"{_SIGNIFICANT_DIGITS.divide(Decimal(value.numerator), value.denominator).normalize():f}"
    return f"{value:.6f}".rstrip("0").removesuffix(".")


def get_unit_size(unit: str | None) -> tuple[str, Fraction] | None:
    """Return the dimension of `unit` and its size in the base unit, or None if it is not convertible."""
    return _UNITS.get(unit or "")


def are_quantities_equal(first: Quantity, second: Quantity) -> bool:
    """Compare two quantities. Units count only if both have one, and 60% equals both 60 and 0.6."""
    first_size, second_size = get_unit_size(first.unit), get_unit_size(second.unit)
    if first_size and second_size:
        pairs = [(first.value * first_size[1], second.value * second_size[1])]
        if first_size[0] != second_size[0]:
            return False
    else:
        first_divisor, second_divisor = (100 if side.unit == "%" else 1 for side in (first, second))
        pairs = [(first.value, second.value), (first.value / first_divisor, second.value / second_divisor)]
    return any(format_number(left) == format_number(right) for left, right in pairs)
