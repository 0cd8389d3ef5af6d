"""The spans of a response in which no segment may begin: code and formulas.

Every search stops at the next delimiter of its kind or is known beforehand to succeed, so the time is linear
even for text made of unclosed delimiters.
"""

import re
from collections.abc import Iterator
from functools import cached_property

_OPENER = re.compile(r"`++|~~~++|\$\$?|\\(?:begin\{[\w*]{1,40}\}|boxed\{|.)")
_CLOSER = re.compile(r"\$\$|\\(?:end\{[\w*]{1,40}\}|.)")
_BRACE = re.compile(r"\\.|[{}]")
_FENCE = re.compile(r"^[ \t]*+(`{3,}+|~{3,}+)([^`\n]*+)$", re.MULTILINE)
_FENCE_END = re.compile(r"(?<![`~])(`{3,}+|~{3,}+)[^\S\n]*+$", re.MULTILINE)
_REST_OF_INLINE_CODE = re.compile(r"[^`\n]++`")
_REST_OF_INLINE_FORMULA = re.compile(r"(?:[^$\\\n]|\\.)++\$")
_AMOUNT = re.compile(r"<<| ?\.?\d(?:[.,]?\d)*+")
_PROSE = re.compile(r"[.,;!?]?\s++[^\W\d_]{2}|[.!?]\s++[A-Z]|[\u3000-\u9fff！？，]")
_BRACKETS = {"\\[": "\\]", "\\(": "\\)"}


def may_span_lines(text: str) -> bool:
    """Return False if no protected span can contain a newline, which lets most short traces skip the scan."""
    return "\\" in text or "$$" in text or "```" in text or "~~~" in text


def find_protected_spans(text: str) -> list[tuple[int, int]]:
    """Return the half-open spans of code and formulas, in order and without overlap."""
    return list(_Scanner(text).iterate_spans())


class _Scanner:
    def __init__(self, text: str) -> None:
        self._text = text

    def iterate_spans(self) -> Iterator[tuple[int, int]]:
        position = 0
        while opener := _OPENER.search(self._text, position):
            end = self._find_end(opener[0], opener.start(), opener.end())
            if end:
                yield opener.start(), end
            position = end or opener.end()

    def _find_end(self, opener: str, start: int, content_start: int) -> int | None:
        if opener == "$":
            return self._find_inline_formula_end(content_start)
        if opener == "`":
            code = _REST_OF_INLINE_CODE.match(self._text, content_start)
            return code.end() if code else None
        if opener.startswith(("```", "~~~")):
            return self._find_fence_end(opener, start, content_start)
        if opener == "\\boxed{":
            return self._group_ends.get(content_start)
        if opener in _BRACKETS:
            return self._find_bracket_end(opener, content_start)
        closer = opener.replace("\\begin", "\\end") if opener.startswith(("\\begin", "$$")) else None
        if closer is None or self._last_closers.get(closer, -1) < content_start:
            return None
        return self._text.index(closer, content_start) + len(closer)

    def _find_bracket_end(self, opener: str, content_start: int) -> int | None:
        """A formula that is opened again before it is closed was never closed."""
        closer = _BRACKETS[opener]
        brackets = (
            match for match in _CLOSER.finditer(self._text, content_start) if match[0] in (opener, closer)
        )
        following = next(brackets, None)
        return following.end() if following and following[0] == closer else None

    def _find_fence_end(self, fence: str, start: int, content_start: int) -> int | None:
        if start not in self._fence_starts:
            # Models also open a fence in the middle of a line. That one counts only if it is closed.
            closed_at = self._text.find("```", content_start) if fence[0] == "`" else -1
            return closed_at + 3 if closed_at >= 0 else None
        closers = (
            match for match in _FENCE_END.finditer(self._text, content_start) if match[1].startswith(fence)
        )
        return next((closer.end(1) for closer in closers), len(self._text))

    def _find_inline_formula_end(self, content_start: int) -> int | None:
        text = self._text
        rest = _REST_OF_INLINE_FORMULA.match(text, content_start)
        if rest is None or text[max(content_start - 2, 0)].isdigit():
            return None
        end = rest.end()
        is_detached = text[end - 2].isspace()
        if amount := _AMOUNT.match(text, content_start):
            # `$2x$` is a formula. In `$2 and $3`, or `$2. Then $x$`, the second sign closes nothing.
            opens_another = re.match(r"[A-Za-z\d\\<]", text[end : end + 1])
            is_unbalanced = is_detached != text[content_start].isspace()
            return None if opens_another or is_unbalanced or _PROSE.match(text, amount.end()) else end
        return None if is_detached and text[end : end + 1].isdigit() else end

    @cached_property
    def _fence_starts(self) -> set[int]:
        return {match.start(1) for match in _FENCE.finditer(self._text)}

    @cached_property
    def _last_closers(self) -> dict[str, int]:
        return {match[0]: match.start() for match in _CLOSER.finditer(self._text)}

    @cached_property
    def _group_ends(self) -> dict[int, int]:
        """Maps the offset after each opening brace to the offset after its closing brace."""
        opened: list[int] = []
        ends = {}
        for brace in _BRACE.finditer(self._text):
            if brace[0] == "{":
                opened.append(brace.end())
            elif brace[0] == "}" and opened:
                ends[opened.pop()] = brace.end()
        return ends
