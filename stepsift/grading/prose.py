"""Answers that a text gives in an ordinary sentence, such as "So she has 18 eggs." """

import re

from stepsift.grading.numbers import NUMBER_IN_PROSE, NUMBER_IN_WORDS
from stepsift.grading.questions import Question
from stepsift.grading.values import Answer, parse_value

# A dollar sign before a digit or after a space closes no formula, so prices remain numbers.
_FORMULA = (
    r"\$\$([^$]{1,300})\$\$|\\\[(.{1,300}?)\\\]|\\\((.{1,300}?)\\\)|(?<!\\)\$([^$\n]*[^$\s\\(-])\$(?![\d<])"
)
_TYPED_ROOT = r"(?:(?<![\w)])-)?(?:\d+\*?)?(?:√|(?<![\\a-z])sqrt)(?:\(\d+\)|\d+)(?:/\d+)?"
_VALUE = re.compile(rf"{_FORMULA}|({_TYPED_ROOT}|{NUMBER_IN_PROSE.pattern})", re.DOTALL | re.ASCII)
_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")
_VARIABLE = re.compile(r"[A-Za-z](?:_\{?\w+\}?)?")
_BOLD = re.compile(r"\*\*([^*]+)\*\*")
_CONNECTIVE = r"(?:Therefore|Thus|Hence|So|In conclusion|Finally)\b|所以|因此"
CONCLUSION_START = re.compile(rf"\W*(?:{_CONNECTIVE})")
_SENTENCE_BREAK = re.compile(
    r"(?<=[.!?])(?<!Mr\.)(?<!Ms\.)(?<!Dr\.)(?<!Mrs\.)\s+(?![a-z])|\n\s*(?=[A-Z*\n-])|(?<=。)(?=.)"
    r"| (?=(?:Therefore|Thus|Hence|So),? )"
)
_SENTENCE_CLOSE = re.compile(r"[.!。][\"'”)*]*$|(?:\*\*|\$|\\[)\]])$")
_CONSEQUENCE = re.compile(r"[,;] (?:and )?(?:so|thus|hence|therefore)\b")
_EQUALS = re.compile(r"(?:=|≈|\\approx|\bequals)[\s$\\]*$")
_NAME = re.compile(r"\b(?:is|was|are|were) (?:the )?((?:[A-Z][\w'-]+ ?){1,4})\.$")
_YES_OR_NO = re.compile(rf"\W*(?:(?:{_CONNECTIVE}),? )?((?i:yes|no))(?:[,.!]|\*\*|$)")
_ENDING_LENGTH = 700
_MAX_TRAILING_SENTENCES = 3


def split_last_sentences(text: str) -> list[str]:
    """Return the sentences in the last few hundred characters of `text`, the last one first."""
    ending = _CALCULATOR_NOTE.sub("", text[-_ENDING_LENGTH:])
    return [
        stripped for sentence in reversed(_SENTENCE_BREAK.split(ending)) if (stripped := sentence.strip())
    ]


def find_values(text: str) -> list[Answer]:
    """Return the numbers and formulas in `text`, followed by its numbers in words."""
    written = [match[match.lastindex or 0] for match in _VALUE.finditer(text)]
    return list(map(_parse_result, written + NUMBER_IN_WORDS.findall(text.lower())))


def _parse_result(formula: str) -> Answer:
    """Parse a formula, or its right-hand side if that is a number."""
    result = parse_value(formula.rpartition("=")[2].strip())
    return result if result.type == "number" else parse_value(formula.strip())


def extract_sentence_value(sentence: str, question: Question) -> Answer | None:
    """Return the value that `sentence` gives as its result.

    Among several, that is the bold one, the result of an equation, or the only one that the question did not
    give. If none of these decides, the answer is the last value and is not certain.
    """
    clause = _CONSEQUENCE.split(sentence)[-1]
    bold = "".join(_BOLD.findall(sentence)[-1:])
    for scope in filter(None, (bold, clause, sentence)):
        if matches := list(_VALUE.finditer(scope)):
            break
    values = [_parse_result(match[match.lastindex or 0]) for match in matches]
    if len({value.key for value in values}) > 1:
        results = [
            value
            for match, value in zip(matches, values, strict=True)
            if "=" in match[0] or _EQUALS.search(scope[max(0, match.start() - 12) : match.start()])
        ]
        values = results[-1:] or values
    if all(value.key in question.number_keys for value in values):
        words = [parse_value(word) for word in NUMBER_IN_WORDS.findall(sentence.lower())]
        # "One" is more often a pronoun than a result.
        values += [word for word in words if word.key != "1"] or ([] if values else words)
    if len(values) > 1:
        values = [value for value in values if not _VARIABLE.fullmatch(value.text)] or values
        values = [value for value in values if value.key not in question.number_keys] or values
    if not values:
        return None
    has_bold_words = bold and scope is not bold and not bold.endswith(":")
    is_certain = len({value.key for value in values}) == 1 and not (
        has_bold_words and values[0].key in question.number_keys
    )
    # "18 eggs in 2 days" starts with its result, and "After 2 days she has 18" ends with it.
    starts_with_value = sentence.lstrip("$*\\ ").startswith(values[0].text)
    return values[0 if starts_with_value else -1]._replace(is_certain=is_certain, context=sentence)


def extract_concluding_value(sentences: list[str], question: Question) -> Answer | None:
    """Return the value that a text concludes with. `sentences` are its last ones, the last one first."""
    is_finished = _SENTENCE_CLOSE.search(sentences[0]) is not None
    candidates = sentences[: _MAX_TRAILING_SENTENCES if is_finished else 1]
    # A remark or a check may follow the conclusion.
    conclusions = [sentence for sentence in candidates if CONCLUSION_START.match(sentence)]
    for sentence in conclusions[:1] + candidates:
        if answer := extract_sentence_value(sentence, question):
            is_emphasised = "**" in sentence or sentence == answer.text
            is_result = is_emphasised or sentence in conclusions or "=" in sentence
            is_expected = question.form == "value" or (question.form is None and is_result)
            is_conclusion = is_result or (is_finished and sentence is sentences[0])
            if sentence is not sentences[0]:
                answer = answer._replace(context=" ".join(reversed(candidates)))
            return answer if is_expected and is_conclusion else answer._replace(is_certain=False)
    return None


def extract_concluding_words(reply: str, sentence: str, question: Question) -> Answer:
    """Return the words that `reply` concludes with: a bold phrase, a yes or no, a name, or all of `sentence`."""
    if bold := [phrase for phrase in _BOLD.findall(sentence) if not phrase.endswith(":")]:
        return parse_value(bold[-1])._replace(is_certain=len(bold) == 1, context=sentence)
    name = (question.form == "words" or CONCLUSION_START.match(sentence)) and _NAME.search(sentence)
    if match := _YES_OR_NO.match(sentence) or _YES_OR_NO.match(reply[:40]) or name:
        return parse_value(match[1])._replace(context=sentence)
    return parse_value(sentence)._replace(is_certain=sentence == reply and len(reply.split()) <= 2)
