"""The options that a reply to a multiple-choice question chooses."""

import re

from stepsift.grading.values import Answer, normalize_words, parse_value, strip_markup

_LABEL = re.compile(
    r"(?:(?i:options?|choices?|letter|both) |选项)?[(\[{\"']?(?:([A-J])|(?<=\()([a-j])(?=\))|^([a-j])(?=[).]|$))"
    r"(?![A-Za-z\d'’^_=/+-]|\.[A-Za-z]\.)[)\]}\"']?"
)
_CONJUNCTION = re.compile(
    r" ?(?:,? ?(?:and|&|和|与)|[,;、]|(?P<alternative>,? ?(?:or|或))) ?| (?=\(?[A-J]\)?(?: |$))"
)
# "A" and "I" are also words.
_WORD_USE = re.compile(r"[AI] (?!(?:and|or|because|since|as|is|which|only)\b)[a-z]")
_LETTER = r"[\s:*$(\[]*+(?P<letter>[A-J])(?![A-Za-z\d'’])"
_VERDICTS = re.compile(
    rf"(?i:(?:correct|right|best|closest|final) (?:option|choice|one|statement)s?(?: is| are| would be|:)"
    rf"|\b(?:I|we)(?: would| will|'ll)? (?:choose|select|pick|go with))(?: (?i:option|choice))?{_LETTER}"
    rf"|(?:(?<!不)选择?|正确的?(?:选项)?[是为]){_LETTER.replace('letter', 'chinese')}"
    r"|(?<![A-Za-z])(?P<subject>[A-J])[)*]*(?: is (?:the )?(?:correct|right|best|answer)\b|选?项?是?正确)"
)
_MENTION = re.compile(
    r"(?:\(|\*\*|\b(?i:option|choice|is|be)[\s:*]+|^)([A-J])(?=[).:*]|\s*$)|(?i:option|choice) ([A-J])\b"
    r"|(?<![\\\w])[a-zà-ÿ]+ ([A-J])\.$"
)
_NEGATION = re.compile(r"\b(?:not|incorrect|wrong|false|fails?|eliminated?|rules? out)\b|n't|错误|不")
_REJECTION = re.compile(r" (?:is|are) (?:not|incorrect|wrong|false)\b")
_CLAUSE_END = re.compile(r"[,;] (?:so|but|thus|hence|therefore|leaving)\b")


def parse_letters(text: str, options: dict[str, str]) -> Answer | None:
    """Parse the option labels that `text` starts with, such as `B`, `(b) 12 cm`, `A and C` or `ACD`.

    Alternatives, as in "A or B", give an answer without a key.
    """
    rest = strip_markup(text)
    if len(rest) > 1 and rest in options.values():  # Such as "E. coli", or the segment AB.
        return None
    if 1 < len(rest) <= len(options) and list(rest) == sorted(set(rest) & set(options)):
        return Answer(text, "choice", ",".join(rest))
    letters: set[str] = set()
    is_hedged = False
    while (label := _LABEL.match(rest)) and not _WORD_USE.match(rest):
        if (letter := label[label.lastindex or 0].upper()) not in options:
            break
        rest = rest[label.end() :]
        if _REJECTION.match(rest):
            break
        letters.add(letter)
        if (option := strip_markup(options[letter])) and (repeated := rest.lstrip(".: ")).startswith(option):
            rest = repeated.removeprefix(option)
        if not (conjunction := _CONJUNCTION.match(rest)):
            break
        is_hedged |= bool(conjunction["alternative"])
        rest = rest[conjunction.end() :]
    if not letters:
        return None
    return Answer(text, "choice", None if is_hedged and len(letters) > 1 else ",".join(sorted(letters)))


def find_verdict(ending: str, options: dict[str, str]) -> Answer | None:
    """Return the options of the last phrase such as "the correct option is B" or "choice B is correct"."""
    verdicts = list(_VERDICTS.finditer(ending))
    if not verdicts:
        return None
    last = verdicts[-1]
    if not last["subject"]:
        return parse_letters(ending[last.start(last.lastindex or 0) :].partition("\n")[0], options)
    letters = {verdict["subject"] for verdict in verdicts if verdict["subject"] in options}
    # A review that calls several statements correct may or may not be the answer.
    return Answer(last[0], "choice", last["subject"], is_certain=len(letters) == 1) if letters else None


def find_mentioned_option(sentence: str, options: dict[str, str]) -> Answer | None:
    """Return the only option that the last clause of `sentence` names, by its letter or by its text."""
    clause = _CLAUSE_END.split(sentence)[-1]
    key = parse_value(clause).key
    letters = {letter for letter, option in options.items() if key and parse_value(option).key == key}
    if not letters and not _NEGATION.search(clause):
        letters = {match[match.lastindex or 0] for match in _MENTION.finditer(clause)} & set(options)
        if not letters:
            words = f" {normalize_words(clause)} "
            values = {letter: parse_value(option) for letter, option in options.items()}
            letters = {
                letter
                for letter, value in values.items()
                if value.type == "text" and f" {value.key} " in words
            }
    return Answer(sentence, "choice", letters.pop()) if len(letters) == 1 else None
