"""Tokenizing questions for comparison, so that case, spacing, punctuation and LaTeX spelling do not matter."""

import re
import unicodedata
from collections.abc import Sequence

Ngram = tuple[str, ...]

_TOKEN_PATTERN = r"[a-z]+|\d+|[\u3040-\u9fff+*/^=<>]|[^\W\d_a-z\u3040-\u9fff]+|-(?=\s*\d)"
_TOKEN = re.compile(_TOKEN_PATTERN)
_ASCII_TOKEN = re.compile(r"[a-z]+|[0-9]+|[+*/^=<>]|-(?=\s*[0-9])")
_TOKEN_OR_BRACKET = re.compile(_TOKEN_PATTERN + r"|[()\[\]{}&|~%#@-]")
_BRACKET_RUN = re.compile(r"[()\[\]{}<>](?: ?[()\[\]{}<>]){3}")
_THOUSANDS_SEPARATOR = re.compile(r",(?<=\d,)(?=\d{3}(?!\d))")
_SENTENCE_END = re.compile(r"[.?!:](?!\d)|[\n。]")
_DIAGRAM = re.compile(
    r"\[asy\](?:(?!\[asy\]).)*?(?:\[[/\\]asy\]|\Z)|```asy[^`]*+```|!\[[^\]\n]{0,200}\]\([^)\n]{0,500}\)|<img[^<>]*+>"
    r"|\\begin\{(?:tikzpicture|asy)\}.*?(?:\\end\{(?:tikzpicture|asy)\}|\Z)"
    r"|\\includegraphics(?:\[[^\]]{0,200}\])?\{[^}]{0,500}\}",
    re.DOTALL | re.IGNORECASE,
)

_SCRIPT = r"(?:\{(?:[^{}]|\{[^{}]*+\}){0,40}\}|\\[a-zA-Z]+|\w)"
_SUPERSCRIPT_FIRST = re.compile(rf"(\^{_SCRIPT})\s*(_{_SCRIPT})")
_UNBRACED_ARGUMENTS = re.compile(
    r"(\\[dtc]?(?:frac|binom))\s*(?:(\w)\s*(?:(\w)|(?=[{\\]))|(\{[^{}]*+\})\s*(\w))"
)
_MARKUP = re.compile(
    r"\\(?:begin|end)\{\w+\*?\}(?:\{[clr| ]+\})?|\^\s*\{?\s*\\circ\s*\}?|\\[hv]space\{[^{}]*+\}|\\\\|(?<=\d)\\!"
)
_COMMAND = re.compile(r"\\([a-zA-Z]+)")
_ARGUMENT_BOUNDARY = re.compile(r"\}\s*\{")
_IGNORED_COMMANDS = (
    "frac dfrac tfrac cfrac left right big Big bigg Bigg bigl bigr Bigl Bigr biggl biggr text textbf textit textrm "
    "textnormal textsf texttt mathrm mathbf mathit mathbb mathcal mathsf mathscr boldsymbol bm bold operatorname "
    "mbox hbox emph rm bf it displaystyle textstyle limits quad qquad ldots cdots dots dotsb dotsc vdots ddots "
    "overline bar underline vec overrightarrow widehat overarc hat lvert rvert vert mid lbrace rbrace langle "
    "rangle lfloor rfloor lceil rceil degree circ prime item hline allowbreak textdollar colon ensuremath"
)
_COMMAND_SPELLINGS = dict.fromkeys(_IGNORED_COMMANDS.split(), "") | {
    **dict.fromkeys(("le", "leq", "leqslant", "leqq"), "<="),
    **dict.fromkeys(("ge", "geq", "geqslant", "geqq"), ">="),
    **dict.fromkeys(("ne", "neq"), "="),
    **dict.fromkeys(("cdot", "times", "ast"), "*"),
    **dict.fromkeys(("dbinom", "tbinom", "choose"), "binom"),
    **dict.fromkeys(("div", "over"), "/"),
    **dict.fromkeys(("pmod", "bmod"), "mod"),
    **dict.fromkeys(("rightarrow", "longrightarrow"), "to"),
    **{
        "lt": "<",
        "gt": ">",
        "varphi": "phi",
        "varepsilon": "epsilon",
        "bigtriangleup": "triangle",
        "ell": "l",
    },
}
_GREEK_LETTERS = {
    chr(code): unicodedata.name(chr(code)).split()[-1].lower().replace("lamda", "lambda")
    for code in range(ord("α"), ord("ω") + 1)
}
_SYMBOL_SPELLINGS = {
    **{
        "≤": "<=",
        "⩽": "<=",
        "≥": ">=",
        "⩾": ">=",
        "≠": "=",
        "×": "*",
        "·": "*",
        "⋅": "*",
        "÷": "/",
        "⁄": "/",
    },
    **{"−": "-", "–": "-", "√": "sqrt", "∞": "infty", "∠": "angle", "△": "triangle", "∑": "sum", "∏": "prod"},
    **{"∫": "int", "±": "pm", "∈": "in", "≡": "equiv", "→": "to", "⊥": "perp", "∥": "parallel", "∪": "cup"},
    **{"∩": "cap", "≈": "approx", "∼": "sim", "≅": "cong", "⊂": "subset", "⊆": "subseteq"},
}
_SYMBOL_TABLE = str.maketrans(
    {key: f" {text} " for key, text in (_GREEK_LETTERS | _SYMBOL_SPELLINGS).items()}
)
_SUPERSCRIPTS = re.compile("[⁻⁰¹²³⁴⁵⁶⁷⁸⁹ⁿ]+")


def split_diagrams(text: str) -> tuple[str, str]:
    """Return `text` without diagram code and image links, and what was removed."""
    if "[" not in text and "\\" not in text and "<" not in text and "`" not in text:
        return text, ""
    return _DIAGRAM.sub("\n", text), " ".join(_DIAGRAM.findall(text))


def normalize_text(text: str) -> str:
    """Return `text` in lower case, with one spelling for each mathematical symbol."""
    if "\\" in text or "^" in text or "{," in text:
        text = _MARKUP.sub(" ", text.replace(",\\!", ",").replace("{,}", ","))
        text = _SUPERSCRIPT_FIRST.sub(r"\2\1", text)
        text = _UNBRACED_ARGUMENTS.sub(_add_braces, text)
        text = _COMMAND.sub(lambda match: f" {_COMMAND_SPELLINGS.get(match[1], match[1])} ", text)
        text = _ARGUMENT_BOUNDARY.sub("/", text).replace("{", " ").replace("}", " ")
    if not text.isascii():
        text = _SUPERSCRIPTS.sub(r"^\g<0> ", text)
        text = unicodedata.normalize("NFKC", text).casefold().translate(_SYMBOL_TABLE)
    text = text.lower().replace("**", " ")
    return _THOUSANDS_SEPARATOR.sub("", text) if "," in text else text


def tokenize(normalized_text: str, keep_brackets: bool = False) -> list[str]:
    """Split the result of `normalize_text` into words, numbers, operators and CJK characters."""
    pattern = _TOKEN_OR_BRACKET if keep_brackets else _ASCII_TOKEN if normalized_text.isascii() else _TOKEN
    return pattern.findall(normalized_text)


def tokenize_sentences(normalized_text: str, keep_brackets: bool = False) -> list[Ngram]:
    """Return the tokens of `tokenize`, grouped by sentence or line."""
    sentences = (
        tuple(tokenize(sentence, keep_brackets)) for sentence in _SENTENCE_END.split(normalized_text)
    )
    return list(filter(None, sentences))


def is_latex(text: str) -> bool:
    """Return whether `text` may contain LaTeX, whose brackets vary with its spelling."""
    return "\\" in text or "^" in text or text.count("$") > 1


def is_bracket_sequence(text: str) -> bool:
    """Return whether brackets are the content of `text`, as in a Dyck word, rather than its markup."""
    return _BRACKET_RUN.search(text) is not None and not is_latex(text)


def iterate_ngrams(tokens: Sequence[str], length: int) -> zip[Ngram]:
    """Return an iterator over the n-grams of `tokens`."""
    return zip(*(tokens[start:] for start in range(length)), strict=False)


def _add_braces(match: re.Match[str]) -> str:
    if match[4]:
        return f"{match[1]}{match[4]}{{{match[5]}}}"
    return f"{match[1]}{{{match[2]}}}" + (f"{{{match[3]}}}" if match[3] else "")
