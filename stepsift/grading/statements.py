"""Answers that a text marks: with a box, or with a label such as `Answer:`, `####` or "the answer is"."""

import re
from typing import NamedTuple

from stepsift.grading.markers import find_closing_brace, to_aligned_lowercase
from stepsift.grading.values import MAX_ANSWER_LENGTH, parse_value

_BOX = re.compile(r"\\(?:boxed|fbox) ?\{(?! ?\})")
_BOX_SEPARATOR = re.compile(r"\}[\s$\\()]{0,9}(?:,|,? ?and|,? ?or)[\s$\\()]{0,9}(?:\w ?= ?)?")
# Each alternative starts with a literal, which lets the regex engine skip the text between labels.
_LABEL = re.compile(
    r"answer(?:s?(?: to [^.\n]{1,60}?)? (?P<verb>is|are|(?:would|should|must|will) be)\b"
    r"|s?[*\"]{0,2} ?[:：]|(?<=final answer)\**(?=[ \r]*\n)|(?<=<answer)>|(?<=\[answer)\])"
    r"|答案(?:应该)?[是为:：选】]|故选|应选|答[:：]|\na:(?=[^\n]*\Z)"
    r"|\n####(?= *[^\sa-z*#]\S* *$| *[a-z]+ *$| *[-$\\\d](?!\d*\. ))",
    re.MULTILINE,
)
_LINE = re.compile(r"[\s:：]*+(?:\*\*[\s:：]*+)?(?:(?:\$\$|\\\[)\s*+)?([^\n]*)")
_CLOSING_TAG = re.compile(r"</\w+>|\[/ANSWER\]")
_SENTENCE_END = re.compile(r"(?<!\b[A-Z])(?<!\b(?:Mr|Dr|St))(?<!Mrs)\. |。|\$\$|\\\]|,? (?:because|since) ")
_REMARK = re.compile(
    r"(?:not|also|indeed|still|(?:in)?correct|right|wrong|consistent|reasonable|unknown|unclear|valid"
    r"|as follows)\b(?! ?[-$\\\d])|not\b",
)
_OTHER_OPTION_LINE = re.compile(r"\n[b-j]:")
_NEXT_QUESTION = re.compile(r"\n[#* ]{0,6}(?:Question|Q|Problem|Human|User) ?\d{0,3}\**[:：]")
_MAX_LABELS = 8
_MAX_BOXES = 20


class Statement(NamedTuple):
    text: str
    """The content of the box, or the sentence after the label."""
    line: str
    """The whole line after the label, in which a program's output keeps its punctuation."""
    start: int
    is_boxed: bool = False


def extract_stated_answer(text: str) -> str | None:
    """Return the last answer that `text` marks, as written."""
    statement = find_statement(text)
    return statement.text if statement else None


def find_statement(text: str) -> Statement | None:
    """Return the last marked answer. A box outranks a later "the answer is", unless that names an option."""
    box, box_end = _find_last_box(text)
    lowered = "\n" + to_aligned_lowercase(text[box_end:])
    for label in reversed(list(_LABEL.finditer(lowered))[-_MAX_LABELS:]):
        label_end = box_end + label.end() - 1
        following = text[label_end : label_end + 4 * MAX_ANSWER_LENGTH]
        line = _CLOSING_TAG.split(next(_LINE.finditer(following))[1], maxsplit=1)[0].strip()
        if label[0].startswith('answer"'):
            line = line.removesuffix("}").rstrip(", ").removeprefix('"').removesuffix('"')
        sentence = _SENTENCE_END.split(line, maxsplit=1)[0].strip("* ").removesuffix(".").strip("* ")
        is_explicit = not label["verb"] or following.lstrip("* ").startswith((":", "：", "\n"))
        reviews_options = label[0] == "\na:" and _OTHER_OPTION_LINE.search(lowered)
        if not line or reviews_options or (not is_explicit and _REMARK.match(sentence)):
            continue
        if is_explicit or not box or parse_value(sentence).type == "choice":
            return Statement(sentence, line, max(0, box_end + label.start() - 1))
    return box


def _find_last_box(text: str) -> tuple[Statement | None, int]:
    """Return the last box and its end. Boxes that only a comma, "and" or "or" separates are one answer."""
    contents: list[str] = []
    start = last_end = 0
    for box in reversed(list(_BOX.finditer(text))[-_MAX_BOXES:]):
        end = find_closing_brace(text[: start if contents else None], box.end())
        if end is None or (contents and not _BOX_SEPARATOR.fullmatch(text, end, start)):
            break
        contents.append(text[box.end() : end].strip())
        start, last_end = box.start(), last_end or end
    if len(contents) > 1:
        contents = list({parse_value(content).key: content for content in reversed(contents)}.values())
    joined = ", ".join(contents)
    return (Statement(joined, joined, start, is_boxed=True) if joined else None), last_end


def remove_invented_question(reply: str) -> str:
    """Cut `reply` where it goes on to a new question after it has stated an answer."""
    question = _NEXT_QUESTION.search(reply)
    if question and not _NEXT_QUESTION.match(f"\n{reply[:30]}") and find_statement(reply[: question.start()]):
        return reply[: question.start()].rstrip()
    return reply
