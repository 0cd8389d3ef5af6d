"""The answers of a pool's traces, for votes and for the comparison with their golds."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import lru_cache
from typing import Any

import pyarrow as pa

from stepsift.grading.extraction import extract_answer
from stepsift.grading.golds import parse_gold
from stepsift.grading.grader import Grader
from stepsift.grading.numbers import get_unit_size
from stepsift.grading.prose import find_values
from stepsift.grading.questions import Question
from stepsift.grading.replies import get_final_reply
from stepsift.grading.values import MAX_ANSWER_LENGTH, Answer, normalize_words
from stepsift.prompt import Prompt

GRADES = pa.schema(
    {"answer": pa.string(), "answer_type": pa.string(), "answer_key": pa.string(), "matches_gold": pa.bool_()}
)
_BATCH_SIZE = 2048
_SEARCHED_ENDING_LENGTH = 2000


def grade_traces(traces: pa.Table, grader: Grader | None = None) -> pa.Table:
    """Return one row of `GRADES` for each row of `traces`, which has `prompt`, `response` and `gold`.

    `answer_key` is equal for equivalent answers to one question. It and `matches_gold` are null wherever the
    extraction or the comparison is unsure. Pass one `grader` to several calls to share its process and cache.
    """
    rows: list[list[Any]] = []
    units: defaultdict[tuple[int, str], dict[int, str]] = defaultdict(dict)
    with nullcontext(grader) if grader else Grader() as grader:
        for batch in traces.select(["prompt", "response", "gold"]).to_batches(_BATCH_SIZE):
            for prompt, response, gold in zip(*batch.to_pydict().values(), strict=True):
                readings, question = _parse_problem(prompt, gold)
                answer = extract_answer(response, question)
                matches_gold = _match_gold(grader, readings, answer, question, response) if readings else None
                if answer is None or not (answer.is_certain or matches_gold):
                    rows.append([None, None, None, matches_gold])
                    continue
                key = grader.compute_key(answer, question)
                if key and answer.quantity and (size := get_unit_size(answer.quantity.unit)):
                    units[hash(question.text), key][len(rows)] = f"{key} × {size[1]} {size[0]}"
                rows.append([answer.text[:MAX_ANSWER_LENGTH], answer.type, key, matches_gold])
    # 5 km agrees with a bare 5, so the unit enters the key only where it conflicts with another, as in 5 cm.
    for keys in units.values():
        if len(set(keys.values())) > 1:
            for index, key in keys.items():
                rows[index][2] = key
    columns = zip(*rows, strict=True) if rows else [()] * len(GRADES)
    return pa.table(list(map(list, columns)), schema=GRADES)


@lru_cache(maxsize=4096)
def _parse_problem(prompt: str, gold: str | None) -> tuple[list[Answer], Question]:
    return parse_gold(gold or "", Prompt.from_json(prompt).question)


def _match_gold(
    grader: Grader, readings: Sequence[Answer], answer: Answer | None, question: Question, response: str
) -> bool | None:
    """Return False only if no reading of the response equals the gold."""
    with suppress(TimeoutError):
        result = grader.match_gold(readings, answer, question) if answer else False
        if result is not False or (answer and answer.is_certain and not answer.context):
            return result
        if question.form != "value" and not (answer and answer.is_certain):
            return None
        context = answer.context if answer and answer.is_certain else get_final_reply(response) or response
        ending = context[-_SEARCHED_ENDING_LENGTH:]
        words = f" {normalize_words(ending)} "
        keys = {value.key for value in find_values(ending)}
        is_mentioned = any(
            gold.key in keys or (not gold.quantity and f" {gold.key} " in words) for gold in readings
        )
        is_readable = answer is not None or all(gold.quantity for gold in readings)
        return False if is_readable and not is_mentioned else None
    return None
