"""Defects that a trace's text shows with certainty: truncation, looping and refusal."""

import re

import numpy as np
import pyarrow as pa

from stepsift.grading.markers import find_last_marker
from stepsift.grading.replies import get_final_reply
from stepsift.methods.repetition import measure_repetition

_MIN_CYCLED_WORDS = 6
_MIN_CYCLED_FRACTION = 0.1

_TAIL_CHARACTERS = 300
_FENCE = re.compile(r"^\s*```|```\s*$", re.MULTILINE)
_INLINE_FENCE = re.compile(r"```[^\n]*?```")
_DANGLING_END = re.compile(
    r"(?:\b(?:the|an|of|and|or|to|is|are|was|has|have|that|with|by|for|from|so|we|then|since|because|if)"
    r"|\b[a-z]{2,} a|\s[-+*/×=(\[{]|[,:，、：]|\w[=(\[{])\Z"
)
_BRACKETS = (("(", ")"), ("{", "}"), ("<<", ">>"))
_LIST_ITEM_OR_CODE = re.compile(r"\s*(?:[-*•>|#]|\d+[.)] )|\s{2,}")
_CONCLUSION = re.compile(
    r"(?:=|\b(?:is|are|has|was|be|so|thus|therefore|hence|answer)\b.*?)\W*\d\S*(?: \S+){0,3}\Z", re.I
)
_SENTENCE_END = re.compile(r"[.!?]\s+|[。！？]")

_MAX_REFUSAL_CHARACTERS = 600
_REFUSAL = re.compile(
    r"\W*(?:(?:i['’]m|i am) (?:\w+ )?sorry|sorry|i apologi[sz]e|unfortunately|as an ai[^.,]*)?\W*(?:but )?"
    r"i(?: can['’]?t| cannot| can not| won['’]t| will not| must decline|(?:['’]m| am) (?:unable|not able) to)\b"
    r"(?! (?:find|see) (?:any|a) (?:error|mistake|bug|flaw)| help but)"
    r"|\W*(?:很?抱歉|对不起)\W*(?:但是?)?我(?:无法|不能)",
    re.IGNORECASE,
)


def find_text_defects(traces: pa.Table, word_counts: tuple[np.ndarray, np.ndarray] | None = None) -> pa.Table:
    """Return the boolean columns `truncated`, `looping` and `refusal` for a table of traces.

    `traces` needs the column `response`. Its column `truncated`, if present, holds what the source reported.
    `word_counts` are each trace's cycled words and all its words, if the caller has measured them.
    """
    responses = traces["response"].to_pylist()
    reported = traces["truncated"].to_pylist() if "truncated" in traces.column_names else [None] * len(traces)
    if word_counts is None:
        repetition = measure_repetition(responses, np.arange(len(responses)))
        word_counts = repetition.cycled_words, repetition.word_count
    cycled_words, word_count = word_counts
    return pa.table(
        {
            "truncated": pa.array(map(is_truncated, responses, reported, strict=True), pa.bool_()),
            "looping": cycled_words >= np.maximum(_MIN_CYCLED_WORDS, _MIN_CYCLED_FRACTION * word_count),
            "refusal": pa.array(map(is_refusal, responses), pa.bool_()),
        }
    )


def is_truncated(response: str, reported: bool | None = None) -> bool:
    """Return whether a response stops before its reply, or inside markup or a sentence.

    `reported` is the source's own flag."""
    if reported:
        return True
    if not (reply := get_final_reply(response)):
        return True
    if "```" in reply and len(_FENCE.findall(_INLINE_FENCE.sub("", reply))) % 2:
        return True
    tail = reply[-_TAIL_CHARACTERS:]
    last_line = tail.rpartition("\n")[2]
    if (box := last_line.rfind("\\boxed{")) >= 0 and last_line.count("{", box) > last_line.count("}", box):
        return True
    last_sentence = _SENTENCE_END.split(last_line)[-1]
    if (marker := find_last_marker(last_sentence)) >= 0:
        return last_sentence[marker:].lower().rstrip(" :*") in (
            "the answer is",
            "final answer",
            "final answer is",
        )
    is_unbalanced = any(last_sentence.count(left) > last_sentence.count(right) for left, right in _BRACKETS)
    if _DANGLING_END.search(last_sentence[-12:]) or (is_unbalanced and last_sentence[-1].isalnum()):
        return True
    # A last sentence without a full stop may be a finished one that gives a value, or an item of a list.
    return (
        last_sentence[-1:].isalpha()
        and len(last_sentence.split()) > 2
        and not _CONCLUSION.search(last_sentence)
        and not _LIST_ITEM_OR_CODE.match(last_line)
        and find_last_marker(tail) < 0
        and _SENTENCE_END.search(tail) is not None
    )


def is_refusal(response: str) -> bool:
    """Return whether the reply after any reasoning is short, opens by declining, and gives no answer."""
    reply = get_final_reply(response)
    return (
        len(reply) <= _MAX_REFUSAL_CHARACTERS
        and _REFUSAL.match(reply) is not None
        and "```" not in reply
        and find_last_marker(reply) < 0
    )
