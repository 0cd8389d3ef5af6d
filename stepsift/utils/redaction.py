"""Masking passwords and tokens in messages, run records and trackers."""

import os
import re
from collections.abc import Iterator
from typing import Any

MASK = "***"

_CREDENTIAL = (
    r"pass(?:word|wd|phrase)|secret|credentials?|authorization"
    r"|(?:api|access|secret|private|account)[_-]?keys?"
)
_CREDENTIAL_NAME = re.compile(rf"(?i:{_CREDENTIAL})$|[A-Z]_(?:KEY|PASS|PWD|AUTH_STRING)$")
# These words also occur in prose and in paths, where they name no secret.
_AMBIGUOUS_NAME = re.compile(r"(?i:token|(?<![a-z])(?:signature|sig|auth|cookie))$")
_TOKENIZER_NAME = re.compile(
    r"(?<![a-z])(?:max|min|num|n|per|new|first|last|next|start|end|stop|[be]os|eot|pad|unk|sep|mask|image)[_-]?token$",
    re.IGNORECASE,
)
_NAME = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]++)(?P<quote>\\?["'])?"""
    r"(?P<separator>[ \t]*=(?!=)[ \t]*|:[ \t]*|,\s*(?=\\?[\"'])|(?:\s|\\\n)++)"
    r"(?:(?i:bearer|basic|token) +(?=\S))?"
)
_QUOTED = r"""\\"[^"]*+"|"(?:\\.|[^"\\])*+"|'[^']*+'"""
# A mask, a list or a shell word. A quote that never closes extends to the end of the line.
_VALUE = re.compile(rf"""\*\*\*(?=[,)}}])|\[[^\]\n]*+\]|(?:{_QUOTED}|\$\([^)]*+\)|\\.|[^\s"'])++|["'].*""")
_QUOTED_VALUE = re.compile(_QUOTED)
_QUERY_VALUE = re.compile(r"""[^\s&"']++""")
_FURTHER_KEYS = re.compile(rf"""(?: +(?:{_QUOTED}|\w[^\s"']*+))*+""")
_VARIABLE_REFERENCE = re.compile(r"""("?)\$(?:[A-Z_][A-Z0-9_]*|\{\w+\})\1""")
_UNNAMED_SECRET = re.compile(
    r"://([^\s/:@]*+:\S{0,512}|[^\s/'\"]{1,512})@"  # scheme://USER:PASSWORD@host and scheme://TOKEN@host
    rf"|(?<!\S)(?:-u|--user)[ =]((?=[^\s:]*+:)(?:{_QUOTED}|\S)++)"  # curl's USER:PASSWORD
    r"|\bBearer +([\w.~+/=-]{8,})"
    r"|\b(hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,}|gh[opsu]_[A-Za-z0-9]{30,})"
)
_SECRET_VARIABLE = re.compile(r"SECRET|PASSWORD|(?:TOKEN|_KEY|AUTH_STRING)$")
# Shorter values are switches such as 1 or true, or would match ordinary words.
_MIN_SECRET_LENGTH = 8

_registered_secrets: set[str] = set()


def redact(value: Any) -> Any:
    """Return a copy of a JSON-like value with the credentials in its URLs, commands and headers masked."""
    if isinstance(value, dict):
        return {
            key: MASK if isinstance(item, str) and _CREDENTIAL_NAME.search(str(key)) else redact(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [redact(item) for item in value]
    if not isinstance(value, str):
        return value
    pieces, position = [], 0
    for start, end in sorted(_find_secrets(value)):
        if start >= position:
            pieces += [value[position:start], MASK]
        position = max(position, end)
    return "".join([*pieces, value[position:]])


def register_secrets(text: str) -> None:
    """Make `redact_message` mask the credentials in `text` wherever they appear, as when a server echoes one."""
    for start, end in _find_secrets(text):
        secret = text[start:end]
        _registered_secrets.update((secret.strip("\\\"'"), secret.rpartition(":")[2].strip("\\\"'")))


def redact_message(message: str) -> str:
    """Redact a message. A library can quote anything, so registered and environment secrets are masked too."""
    secrets = _registered_secrets | {
        value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)
    }
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            message = message.replace(secret, MASK)
    return str(redact(message))


def _find_secrets(text: str) -> Iterator[tuple[int, int]]:
    """Yield the spans to mask. They may overlap."""
    for match in _UNNAMED_SECRET.finditer(text):
        yield match.span(match.lastindex or 0)
    end = 0
    for match in _NAME.finditer(text):
        preceding = text[match.start() - 1 : match.start()]
        if match.start() >= end and _is_secret_name(match, preceding):
            start, end = match.end(), _find_value_end(match, preceding)
            if start < end and not _VARIABLE_REFERENCE.fullmatch(text, start, end):
                yield start, end


def _is_secret_name(match: re.Match[str], preceding: str) -> bool:
    name, separator = match["name"], match["separator"].strip()
    if separator not in ("=", ":") and not name.startswith("--"):
        return False
    if _CREDENTIAL_NAME.search(name):
        return True
    is_prose = separator == ":" and name.isalpha() and not match["quote"] and name != "Cookie"
    return bool(_AMBIGUOUS_NAME.search(name)) and not (
        is_prose or preceding == "/" or _TOKENIZER_NAME.search(name)
    )


def _find_value_end(match: re.Match[str], preceding: str) -> int:
    text, start = match.string, match.end()
    if preceding in ('"', "'") and not match["quote"] and text[start : start + 1] not in "\"'":
        # The quotes enclose both name and value, as in "Authorization: Bearer VALUE".
        value = re.compile(rf"(?:\\.|[^{preceding}\\])*+").match(text, start)
    elif preceding in ("?", "&"):
        value = _QUERY_VALUE.match(text, start) or _VALUE.match(text, start)
    elif match["quote"] and match["separator"].strip() in (":", ","):
        value = _QUOTED_VALUE.match(text, start) or _VALUE.match(text, start)
    else:
        value = _VALUE.match(text, start)
        if value and match["name"].replace("_", "-") == "--api-key":  # vLLM takes several keys.
            value = _FURTHER_KEYS.match(text, value.end())
    return value.end() if value else start
