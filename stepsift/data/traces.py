"""Converting the rows of a file to rows of `schemas.TRACES` and `schemas.REJECTED`."""

import re
import unicodedata
from typing import Any, NamedTuple

import orjson

from stepsift.data.images import ImageStore
from stepsift.data.layouts.detection import LaidOutRow
from stepsift.data.layouts.layout import Layout
from stepsift.data.markup import canonicalize_generic_tags, has_unclosed_reasoning
from stepsift.data.messages import Turn, get_message_text
from stepsift.data.records.candidates import read_candidates
from stepsift.data.records.golds import format_answer, read_gold
from stepsift.data.records.prompts import read_prompt
from stepsift.data.records.splitting import MAX_UNSPLIT_CANDIDATES, RecordSplitter
from stepsift.data.values import Record, dump_json, get_value, is_blank
from stepsift.errors import Rejection
from stepsift.prompt import Message, Prompt
from stepsift.utils.storage import compute_digest

_INVALID_TEXT = Rejection("invalid_text", "The text contains a lone surrogate, which is not valid Unicode.")
_QUESTION_SIGN = re.compile(r"[?？]|(?<![\w.-])\d")
_GENERIC_REQUEST = re.compile(
    r"\b(?:it|this|above|the (?:problem|question|task))\b|\bstep by step|^\W*(?:\w++\W*){0,2}$", re.IGNORECASE
)
_MAX_GENERIC_REQUEST_LENGTH = 80


class Trace(NamedTuple):
    id: str
    question_id: str
    source: str
    row: int
    candidate: int
    prompt: str
    response: str
    step_starts: list[int] | None
    teacher: str | None
    gold: str | None
    record: str
    truncated: bool | None


class RejectedTrace(NamedTuple):
    source: str
    row: int
    reason: str
    detail: str
    id: str | None = None


class _SerializedPrompt(NamedTuple):
    text: str
    digest: str
    question_id: str


class TraceReader:
    """Reads the traces of the file `source`. See `pool.turns` for `all_turns`."""

    def __init__(self, source: str, images: ImageStore, all_turns: bool) -> None:
        self._source = source
        self._images = images
        self._all_turns = all_turns
        self._previous_prompt: tuple[Layout, list[Any], _SerializedPrompt | Rejection] | None = None

    def read_row(self, row: LaidOutRow) -> list[Trace | RejectedTrace]:
        """Return one result for each candidate of `row`, or one rejection if it has none."""
        if isinstance(layout := row.layout, Rejection):
            return [self._reject(row, layout)]
        try:
            candidates = read_candidates(row.record, layout, self._all_turns)
        except Rejection as rejection:
            return [self._reject(row, rejection)]
        gold, solution = read_gold(row.record, layout) if layout.gold else (None, None)
        is_split = len(candidates) > MAX_UNSPLIT_CANDIDATES and not layout.conversation
        splitter = RecordSplitter(row.record, layout) if is_split else None
        results: list[Trace | RejectedTrace] = []
        prompt: _SerializedPrompt | Rejection | None = None
        for index, candidate in enumerate(candidates):
            if isinstance(candidate, Rejection):
                results.append(self._reject(row, candidate))
                continue
            response, step_starts, teacher, truncated, context = candidate
            if context is not None:
                prompt = self._serialize_prompt(row.record, layout, context)
            elif prompt is None:
                prompt = self._get_column_prompt(row.record, layout)
            if isinstance(prompt, Rejection):
                results.append(self._reject(row, prompt))
                continue
            if step_starts is None:
                response = canonicalize_generic_tags(response, prompt.text)
            try:
                trace_id = compute_digest(prompt.digest, response)
                f"{teacher}{gold}".encode()  # Arrow would refuse the whole part.
            except orjson.JSONEncodeError, UnicodeError:
                results.append(self._reject(row, _INVALID_TEXT))
                continue
            # A response that repeats the reference solution would be graded against itself.
            is_reference = solution is not None and solution in response
            is_earlier_turn = context is not None and index < len(candidates) - 1
            trace = Trace(
                trace_id,
                prompt.question_id,
                self._source,
                row.number,
                index,
                prompt.text,
                response,
                step_starts,
                teacher,
                None if is_reference or is_earlier_turn else gold,
                dump_json(splitter.build_fragment(index)) if splitter else row.text,
                has_unclosed_reasoning(response) or truncated,
            )
            results.append(trace)
        return results

    def _reject(self, row: LaidOutRow, rejection: Rejection) -> RejectedTrace:
        detail = rejection.detail.encode(errors="replace").decode()
        return RejectedTrace(self._source, row.number, rejection.reason, detail)

    def _get_column_prompt(self, record: Record, layout: Layout) -> _SerializedPrompt | Rejection:
        """The candidates of a question are usually adjacent rows, whose prompt is serialized once."""
        values = [record.get(key) for key in layout.prompt_keys]
        if (previous := self._previous_prompt) and previous[0] is layout and previous[1] == values:
            return previous[2]
        prompt = self._serialize_prompt(record, layout, None)
        # 1, 1.0 and true are equal in Python, but give different prompts.
        is_text = all(value is None or isinstance(value, str) for value in values)
        self._previous_prompt = (layout, values, prompt) if is_text else None
        return prompt

    def _serialize_prompt(
        self, record: Record, layout: Layout, context: list[Turn] | None
    ) -> _SerializedPrompt | Rejection:
        try:
            prompt = read_prompt(record, layout, context, self._images.store)
            text = prompt.to_json()
            digest = compute_prompt_digest(prompt) if '"weight":0' in text else compute_digest(text)
            return _SerializedPrompt(text, digest, _compute_question_id(record, layout, prompt, digest))
        except Rejection as rejection:
            return rejection
        except orjson.JSONEncodeError, UnicodeError:
            return _INVALID_TEXT


def compute_prompt_digest(prompt: Prompt) -> str:
    """Return the digest from which trace ids are computed. Loss flags do not affect it."""
    messages = [{"role": message["role"], "content": message["content"]} for message in prompt.messages]
    return compute_digest(Prompt(messages, prompt.tools).to_json())


def is_question_in_system_prompt(prompt: Prompt) -> bool:
    """Return whether the system prompt states the problem, and the user's turn is only a request to solve it."""
    if (
        prompt.messages[0]["role"] != "system"
        or len(question := prompt.question) > _MAX_GENERIC_REQUEST_LENGTH
    ):
        return False
    if _QUESTION_SIGN.search(question) or not _GENERIC_REQUEST.search(question):
        return False
    return _QUESTION_SIGN.search(get_message_text(prompt.messages[0])) is not None


def _compute_question_id(record: Record, layout: Layout, prompt: Prompt, prompt_digest: str) -> str:
    """Digest the column `pool.question_id`, or else the prompt without its system prompt and outer whitespace."""
    messages = prompt.messages
    if layout.question_id and not is_blank(value := get_value(record, layout.question_id)):
        # Each turn of a conversation answers another question.
        return compute_digest(format_answer(value), sum(message["role"] != "system" for message in messages))
    if len(messages) > 1 and not (layout.system_in_question or is_question_in_system_prompt(prompt)):
        messages = [message for message in messages if message["role"] != "system"]
    messages = list(map(_normalize_message, messages))
    return (
        prompt_digest
        if messages == prompt.messages
        else compute_prompt_digest(Prompt(messages, prompt.tools))
    )


def _normalize_message(message: Message) -> Message:
    """Normalize a message's Unicode, and remove the whitespace around its text and at the ends of its lines."""
    if isinstance(content := message["content"], str):
        text = _normalize_text(content)
        return message if text is content else message | {"content": text}
    parts = list(content)
    for index, strip in ((0, str.lstrip), (-1, str.rstrip)):
        if "text" in parts[index]:
            parts[index] = parts[index] | {"text": strip(parts[index]["text"])}
    return message | {"content": [part for part in parts if part.get("text") != ""]}


def _normalize_text(text: str) -> str:
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).replace("\u00a0", " ")
    return "\n".join(map(str.rstrip, text.strip().split("\n"))) if "\n" in text else text.strip()
