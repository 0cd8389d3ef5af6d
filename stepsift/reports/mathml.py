"""Rendering the LaTeX in a user's text as MathML, which browsers display without scripts or downloads."""

import re
from xml.etree import ElementTree

from markupsafe import Markup
from math_core import LatexError, LatexToMathML

from stepsift.tokenization.protected import find_protected_spans

# Each opening delimiter, with the number of characters to strip from both ends, and whether it opens a block.
_DELIMITERS = {
    "$$": (2, True),
    "\\[": (2, True),
    "\\begin": (0, True),
    "$": (1, False),
    "\\(": (2, False),
    "\\boxed": (0, False),
}
# The converter recurses over nested groups.
_MAX_FORMULA_LENGTH = 2000
# A macro can double its input at each expansion, and % would hide the rest of the line as a comment.
_UNSUPPORTED_SYNTAX = re.compile(r"\\(?:[gex]?def|let|\w+command|Declare\w+)\b|(?<!\\)%")
_CONVERTER = LatexToMathML(fancy_error=False, allow_unreliable_rendering=True)
# The converter passes HTML through in the argument of \operatorname, so its output is checked too.
_ALLOWED_TAGS = re.compile(
    r"math|m(?:[ions]|text|space|row|frac|sqrt|root|style|padded|enclose|su[bp]|subsup|under|over|underover"
    r"|multiscripts|prescripts|table|tr|td)|[bi]"
)
_ALLOWED_ATTRIBUTES = re.compile(
    r"display(?:style)?|scriptlevel|style|mathvariant|notation|[lr]space|stretchy|symmetric|form|largeop"
    r"|(?:min|max)size|movablelimits|accent(?:under)?|linethickness|width|height|depth|voffset|columnspan"
)


def render_formulas(text: str) -> Markup:
    """Escape `text` for HTML, with its formulas as MathML. Code and invalid LaTeX stay as they were written."""
    pieces, position = [], 0
    for start, end in find_protected_spans(text):
        pieces += [text[position:start], _render_span(text[start:end])]
        position = end
    return Markup().join([*pieces, text[position:]])


def _render_span(span: str) -> str:
    opener = next((opener for opener in _DELIMITERS if span.startswith(opener)), None)
    if opener is None or len(span) > _MAX_FORMULA_LENGTH or _UNSUPPORTED_SYNTAX.search(span):
        return span
    width, is_block = _DELIMITERS[opener]
    latex = span[width : len(span) - width]
    try:
        mathml = _CONVERTER.convert_with_local_state(latex, displaystyle=is_block)
        formula = ElementTree.fromstring(mathml.replace("&ApplyFunction;", "\N{FUNCTION APPLICATION}"))
    except LatexError, ElementTree.ParseError:
        return span
    if not all(_is_allowed(element) for element in formula.iter()):
        return span
    mathml = ElementTree.tostring(formula, "unicode", short_empty_elements=False)
    return Markup('<span class="formula" title="{}">{}</span>').format(span, Markup(mathml))


def _is_allowed(element: ElementTree.Element) -> bool:
    return bool(_ALLOWED_TAGS.fullmatch(element.tag)) and all(
        map(_ALLOWED_ATTRIBUTES.fullmatch, element.attrib)
    )
