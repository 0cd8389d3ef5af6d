"""The features that `sift` and the eligibility rules take from one trace's text and signals."""

from functools import lru_cache
from itertools import pairwise

import numpy as np
import pyarrow as pa

from stepsift.grading.grader import Grader
from stepsift.grading.numbers import NUMBER
from stepsift.grading.replies import get_final_reply, split_code_blocks
from stepsift.grading.traces import grade_traces
from stepsift.methods.defects import find_text_defects
from stepsift.methods.repetition import measure_repetition
from stepsift.methods.segments import Segments, safe_divide
from stepsift.methods.sketches import SKETCH_SIZE, compute_sketches
from stepsift.prompt import Prompt

# A step that only loops scores as if its tokens were this much less probable, in nats.
_STEP_LOOP_PENALTY = 3.0
_NON_NUMERIC_TYPES = ("choice", "text", "code")
_CONCLUSION_CHARACTERS = 200
_MAX_SKETCH_CHARACTERS = 4000


def extract_features(
    traces: pa.Table, spans: pa.Table, segments: Segments, grader: Grader
) -> tuple[dict[str, np.ndarray | pa.Array], dict[str, np.ndarray]]:
    """Return columns with one entry per trace, and columns with one entry per segment."""
    responses = traces["response"].to_pylist()
    segment_texts = [
        [response[start:end] for start, end in pairwise([0, *ends])]
        for response, ends in zip(responses, spans["char_end"].to_pylist(), strict=True)
    ]
    repetition = measure_repetition([text for texts in segment_texts for text in texts], segments.trace_index)
    looped_words, cycled_words, word_count = map(
        segments.sum_by_trace, (repetition.looped_words, repetition.cycled_words, repetition.word_count)
    )
    grades = grade_traces(traces, grader)
    defects = find_text_defects(traces, (cycled_words, word_count))
    answers, answer_types = grades["answer"].to_pylist(), grades["answer_type"].to_pylist()
    question_numbers = map(_find_question_numbers, traces["prompt"].to_pylist())
    coherence = [
        0.0 if answer_type in _NON_NUMERIC_TYPES else measure_coherence(numbers, texts)
        for numbers, texts, answer_type in zip(question_numbers, segment_texts, answer_types, strict=True)
    ]
    sketches = compute_sketches(list(map(_get_solution_text, responses)))

    # A step's first token is where reasoning branches, so it is improbable in sound traces too.
    has_rest = segments.token_count > 1
    rest_logp = segments.get_signal("logp_sum") - segments.sum_opening_tokens(1)[0] * has_rest
    rest_count = segments.token_count - has_rest
    # Repeated text is always probable, so it gets no weight.
    novelty = 1 - repetition.repeated_fraction
    trace_features = {
        **{name: table[name] for table in (grades, defects) for name in table.column_names},
        "ends_with_answer": np.array(
            list(map(_ends_with_answer, responses, answers, answer_types, strict=True)), bool
        ),
        "coherence": np.array(coherence),
        "loop_size": looped_words / np.sqrt(word_count),
        "naturalness": safe_divide(*map(segments.sum_by_trace, (novelty * rest_logp, novelty * rest_count))),
        "end_logp": segments.signals["end_logp"].to_numpy(),
        "sketch": pa.FixedSizeListArray.from_arrays(sketches.ravel(), SKETCH_SIZE),
    }
    alignment = np.nansum([segments.get_signal("a_ans"), segments.get_signal("a_hist")], axis=0)
    loop_penalty = _STEP_LOOP_PENALTY * repetition.looped_words / repetition.word_count
    step_sift = rest_logp / rest_count + alignment - loop_penalty
    return trace_features, {"sift": step_sift, "repeated_share": repetition.repeated_fraction}


def measure_coherence(question_numbers: frozenset[str], segment_texts: list[str]) -> float:
    """Return ln(1 + used values) − ln(1 + unused values), which is 0 for a trace without numbers.

    The values are the question's numbers and each step's last number. One is used if a later segment has it.
    """
    numbers = list(map(_find_numbers, segment_texts))
    last_use = {number: index for index, step_numbers in enumerate(numbers) for number in step_numbers}
    origin = {step_numbers[-1]: index for index, step_numbers in enumerate(numbers[:-1]) if step_numbers}
    origin |= dict.fromkeys(question_numbers, -1)
    used_count = sum(last_use.get(number, -1) > index for number, index in origin.items())
    return float(np.log((1 + used_count) / (1 + len(origin) - used_count)))


def _find_numbers(text: str) -> list[str]:
    numbers = (match[0].replace(",", "") for match in NUMBER.finditer(text))
    return [number.rstrip("0").rstrip(".").lstrip("0") if "." in number else number for number in numbers]


@lru_cache(maxsize=1024)
def _find_question_numbers(prompt: str) -> frozenset[str]:
    return frozenset(_find_numbers(Prompt.from_json(prompt).question))


def _ends_with_answer(response: str, answer: str | None, answer_type: str | None) -> bool:
    if answer is None or answer_type == "code":
        return answer_type == "code"
    return answer in response[-len(answer) - _CONCLUSION_CHARACTERS :]


def _get_solution_text(response: str) -> str:
    """Return the part that candidates are compared on: the reply's last code block, or else the reply's end."""
    reply = get_final_reply(response) or response
    return (split_code_blocks(reply)[1::2] or [reply])[-1][-_MAX_SKETCH_CHARACTERS:]
