"""The answer of a response. Voting, filtering and evaluation all use this extractor."""

import re
from string import ascii_uppercase

from stepsift.grading.choices import find_mentioned_option, find_verdict, parse_letters
from stepsift.grading.prose import (
    CONCLUSION_START,
    extract_concluding_value,
    extract_concluding_words,
    extract_sentence_value,
    split_last_sentences,
)
from stepsift.grading.questions import Question
from stepsift.grading.replies import get_final_reply, split_code_blocks
from stepsift.grading.statements import Statement, find_statement, remove_invented_question
from stepsift.grading.values import Answer, is_string_literal, parse_literal, parse_value

_UNLISTED_OPTIONS = dict.fromkeys(ascii_uppercase[:10], "")
_STATEMENT_PREFIX = re.compile(r"(?i)(?:\W*(?:so|thus|therefore|hence|the|final|correct)\b)*\W*")
_INTRODUCES_ANSWER = re.compile(r"(?i)(?:answer|output|result)(?: is| will be)?[:*\s]*$")
_INLINE_LITERAL = re.compile(r"(?:\bis|\bbe|returns?|prints?|outputs?|==|:) (`[^`]+`|\S+|[\[({'\"].*)$")
_MAX_NAME_WORDS = 3
_VERDICT_SEARCH_LENGTH = 3000


def extract_answer(response: str, question: Question) -> Answer | None:
    """Return the answer in the final reply of `response`, or None if it gives none."""
    reply = remove_invented_question(get_final_reply(response))
    parts = split_code_blocks(reply)
    if len(parts) > 1:
        return _extract_around_code(parts, question)
    return _extract_from_prose(reply, question) if reply else None


def _extract_around_code(parts: list[str], question: Question) -> Answer | None:
    """Return the last code block, unless the prose around it clearly gives another answer."""
    before, code, after = (part.strip() for part in parts[-3:])
    if "\n" not in code and _INTRODUCES_ANSWER.search(before[-40:]) and not find_statement(after):
        return _parse_statement(Statement(code, code, 0), question)
    prose = "\n".join(parts[::2]).strip()
    statement = find_statement(prose)
    if statement and statement.start >= len(prose) - len(after) - 1:
        # An explanation of code says "if the list is empty, the answer is 0" in passing.
        prefix = "".join(split_last_sentences(prose[: statement.start] + "_")[:1]).removesuffix("_")
        is_stated = statement.is_boxed or _STATEMENT_PREFIX.fullmatch(prefix[-40:]) is not None
    else:
        is_stated = statement is not None and statement.is_boxed
    computes_value = question.form == "value" and not question.has_code
    concludes = computes_value and any(map(CONCLUSION_START.match, split_last_sentences(after)[:1]))
    if is_stated or concludes or question.options or (question.gold_form and after):
        return (_extract_from_prose(prose, question) if prose else None) or Answer(code, "code", None)
    return Answer(code, "code", None)


def _extract_from_prose(reply: str, question: Question) -> Answer | None:
    statement = find_statement(reply)
    options = question.options or (_UNLISTED_OPTIONS if question.gold_form == "choice" else {})
    if options and (choice := _extract_choice(reply, statement, options, question)):
        return choice
    if question.form == "literal" and reply.endswith("answer is"):
        return parse_literal("")  # An empty string without quotes.
    stated = _parse_statement(statement, question) if statement else None
    if statement and stated:
        # "Answer:" may introduce the whole solution and not its result.
        is_introduction = not statement.is_boxed and len(reply) - statement.start > len(statement.text) + 30
        if not (is_introduction and stated.type == "text" and question.form == "value"):
            return stated
    sentences = split_last_sentences(reply)
    if not sentences:
        return stated
    if question.form == "literal" and (literal := _INLINE_LITERAL.search(sentences[0].removesuffix("."))):
        is_delimited = literal[1][0] in "`[({'\"" or parse_value(literal[1]).type == "number"
        return parse_literal(literal[1])._replace(is_certain=is_delimited, context=sentences[0])
    if question.form != "words" and (value := extract_concluding_value(sentences, question)):
        return value._replace(is_certain=False) if options else value
    if question.form in ("value", "essay", "choice"):
        return stated
    words = extract_concluding_words(reply, sentences[0], question)
    return words._replace(is_certain=False) if options or question.form == "literal" else words


def _parse_statement(statement: Statement, question: Question) -> Answer:
    value = parse_value(statement.text)
    if question.form == "literal":
        is_marked_up = statement.is_boxed or statement.line.endswith((".", "**"))
        if is_marked_up and value.type == "number" and "'" not in statement.text:
            return value
        is_whole_line = is_string_literal(statement.line) or not is_string_literal(statement.text)
        return parse_literal(statement.line if is_whole_line else statement.text)
    if value.type != "text" or question.form == "words" or value.key in ("yes", "no"):
        return value
    # Without a hint from the question, "Apollo 11" is a name.
    is_name = question.form != "value" and len(statement.text.split()) <= _MAX_NAME_WORDS
    return value if is_name else extract_sentence_value(statement.text, question) or value


def _extract_choice(
    reply: str, statement: Statement | None, options: dict[str, str], question: Question
) -> Answer | None:
    if statement:
        choice = parse_letters(statement.text, options) or find_mentioned_option(statement.text, options)
        if choice:
            return choice
    if verdict := find_verdict(reply[-_VERDICT_SEARCH_LENGTH:], options):
        return verdict
    sentences = split_last_sentences(reply)
    if not statement and "\n" not in reply and (choice := parse_letters(reply, options)):
        return choice
    if not sentences:
        return None
    last_line = reply.rpartition("\n")[2]
    is_option_list = any(parse_letters(line[:20], options) for line in reply[-700:].split("\n")[-2:-1])
    if is_option_list and parse_letters(last_line[:20], options):
        return parse_letters(reply.partition("\n")[0], options) if len(reply.partition("\n")[0]) < 6 else None
    if choice := find_mentioned_option(sentences[0], options):
        return choice._replace(is_certain=statement is None)
    value = (
        _parse_statement(statement, question) if statement else extract_sentence_value(sentences[0], question)
    )
    if value and (choice := find_mentioned_option(value.text, options)):
        return choice._replace(is_certain=value.is_certain and (bool(statement) or reply.endswith(".")))
    return None
