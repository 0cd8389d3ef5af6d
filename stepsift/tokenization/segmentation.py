"""Splitting a response into steps and one answer segment.

A boundary is the offset at which a segment begins. It lies on the segment's first visible character, since
whitespace after a segment belongs to that segment.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from stepsift.grading.markers import find_last_marker
from stepsift.settings.steps import SplitMode
from stepsift.tokenization.protected import find_protected_spans, may_span_lines

GIVEN_MODE = "given"
"""The mode recorded for a row that lists its own steps."""

_AUTO_ORDER = ("paragraph", "marker", "line", "sentence")
_MIN_AUTO_SEGMENTS = 3

_LONE_RETURN = re.compile(r"\r(?!\n)")
_BLANK_LINE = re.compile(r"\n[^\S\n]*+\n\s*+")
_LINE_END = re.compile(r"\n\s*+")
_LABEL = r"""(?:\#{1,6}[ \t]*+)?[*_]{0,3}
    (?: (?i:step)[ \t]*+\#?\d{1,4}(?:\.\d{1,3})?[*_]{0,3}[ \t]*+(?:[:：)\-–—]|\.(?!\d)|\r?$)
      | (?:\d{1,3}(?:[.．](?!\d)|[)）、])|[(（]\d{1,3}[)）])(?![ \t]*+(?:[-+=×/]|\*[ \t]|\r?$))
      | 第[\d一二三四五六七八九十]{1,4}步 | 步骤[ ]?[\d一二三四五六七八九十]{1,4} )"""
_MARKER = re.compile(rf"\n[ \t]*+(?={_LABEL})", re.VERBOSE | re.MULTILINE)
_SENTENCE_END = re.compile(
    rf"""^[ \t]*+{_LABEL}(?P<label>)
    | \b(?:Mrs?|Ms|Dr|Prof|St|vs|e\.g|i\.e|E\.g|I\.e|cf|approx)\.(?P<abbreviation>)
    | (?:\b(?:etc|[ap]\.m|U\.S|No|Fig|Eq)\.|\.\.\.)(?=[ ][a-z\d(])(?P<continued>)
    | [.!?](?:["'”’)\]*_$]|\\\))*+[^\S\n]++(?=[^\s=+×/^])
    | [!?](?=[\u4e00-\u9fff])
    | [。！？][。！？!?"”’」』）)*]*+[^\S\n]*+(?:(?=\S)|(?P<line_end>))""",
    re.VERBOSE | re.MULTILINE,
)
# ASLEC's program splits at these alone: inside formulas too, and with no rule for the answer.
_ASLEC_SENTENCE_END = re.compile(r"[.?] \s*+")
_TAG = r"<(?:/?[A-Za-z][\w:-]{0,40}|\|\w{1,40}\|)>"
_TAG_LINES = re.compile(rf"^[^\S\n]*+((?:(?:{_TAG}[^\S\n]*+)++(?:\n\s*+|\Z))++)", re.MULTILINE)
_TAG_AT_LINE_END = re.compile(r">[^\S\n]*+(?:\n|\Z)")
_OPENING_TAG = re.compile(r"<(?!/|\|(?:im_)?end)")


class Segmentation(NamedTuple):
    ends: list[int]
    """Where each segment ends, in code points. The last segment is the answer."""
    mode: str


def split_response(response: str, mode: SplitMode, step_starts: Sequence[int] | None = None) -> Segmentation:
    """Split `response` by `mode`, or at `step_starts` if its row lists its own steps."""
    text = _LONE_RETURN.sub("\n", response) if "\r" in response else response
    answer_offset = find_last_marker(text)
    if step_starts is not None:
        steps = pairwise([*step_starts, len(text)])
        boundaries = [start for start, end in steps if text[start:end].strip()]
        return Segmentation(_compute_segment_ends(text, boundaries, answer_offset), GIVEN_MODE)

    if mode == "aslec":
        ends = [match.end() for match in _ASLEC_SENTENCE_END.finditer(text) if match.end() < len(text)]
        return Segmentation([*ends, len(text)], mode)

    for candidate_mode in _AUTO_ORDER if mode == "auto" else (mode,):
        boundaries = _BOUNDARY_FINDERS[candidate_mode](text)
        if boundaries and (candidate_mode == "sentence" or may_span_lines(text)):
            boundaries = _remove_protected(boundaries, find_protected_spans(text))
        ends = _compute_segment_ends(text, boundaries, answer_offset) if boundaries else [len(text)]
        if len(ends) >= _MIN_AUTO_SEGMENTS:
            break
    return Segmentation(ends, candidate_mode)


def _build_finder(pattern: re.Pattern[str]) -> Callable[[str], list[int]]:
    return lambda text: [match.end() for match in pattern.finditer(text)]


def _find_sentence_boundaries(text: str) -> list[int]:
    # The named groups match full stops that end no sentence, so that the scan skips them.
    ends = [match.end() for match in _SENTENCE_END.finditer(text) if match.lastgroup is None]
    return sorted(ends + _BOUNDARY_FINDERS["line"](text))


_BOUNDARY_FINDERS = {
    "paragraph": _build_finder(_BLANK_LINE),
    "marker": _build_finder(_MARKER),
    "line": _build_finder(_LINE_END),
    "sentence": _find_sentence_boundaries,
}


def _remove_protected(boundaries: list[int], spans: list[tuple[int, int]]) -> list[int]:
    unprotected = []
    index = 0
    for start, end in spans:
        unprotected += boundaries[index : bisect_right(boundaries, start)]
        index = bisect_left(boundaries, end)
    return unprotected + boundaries[index:]


def _compute_segment_ends(text: str, boundaries: list[int], answer_offset: int) -> list[int]:
    """Drop boundaries so that no segment is blank or only a tag, and the answer segment runs to the end."""
    first = len(text) - len(text.lstrip())
    if _TAG_AT_LINE_END.search(text):
        boundaries = _move_boundaries_around_tags(text, boundaries, first)
    last = answer_offset if answer_offset >= 0 else len(text) - 1
    return [*boundaries[bisect_right(boundaries, first) : bisect_right(boundaries, last)], len(text)]


def _move_boundaries_around_tags(text: str, boundaries: list[int], first: int) -> list[int]:
    """Among lines that hold only tags, keep one boundary: after the closing tags and before the opening ones."""
    moved = []
    index = 0
    for lines in _TAG_LINES.finditer(text):
        start, end = lines.span(1)
        before, after = bisect_left(boundaries, start), bisect_right(boundaries, end)
        moved += boundaries[index:before]
        index = after
        if before < after and start > first and end < len(text):
            opening = _OPENING_TAG.search(text, start, end)
            moved.append(opening.start() if opening else end)
    return moved + boundaries[index:]
