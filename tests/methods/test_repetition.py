import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepsift.methods.repetition import measure_repetition


def count_reference_repeats(words):
    repeated, previous, last_seen = [False] * len(words), {}, {}
    for end in range(2, len(words)):
        phrase = tuple(words[end - 2 : end + 1])
        if phrase in last_seen:
            previous[end] = last_seen[phrase]
            repeated[end - 2 : end + 1] = [True] * 3
        last_seen[phrase] = end
    novelties = (
        repeated[start + 1 : end + 1].count(False) / (end - start) for end, start in previous.items()
    )
    return sum(repeated), sum(max(0, 1 - 2 * novelty) for novelty in novelties)


segment = st.lists(st.sampled_from(["a", "A", "b", "1", "22"]), min_size=1, max_size=8).map(" ".join)


@given(st.lists(st.lists(segment, min_size=1, max_size=4), min_size=1, max_size=4))
def test_it_equals_the_reference_over_each_trace(traces):
    trace = np.repeat(np.arange(len(traces)), [len(texts) for texts in traces])
    repetition = measure_repetition([f"{text}\n" for texts in traces for text in texts], trace)
    for k, texts in enumerate(traces):
        text = " ".join(texts).lower()
        repeated, looped = count_reference_repeats(text.split())
        _, counting = count_reference_repeats(re.sub(r"\d+", "0", text).split())
        assert (repetition.repeated_fraction * repetition.word_count)[trace == k].sum() == pytest.approx(
            repeated
        )
        assert repetition.looped_words[trace == k].sum() == pytest.approx((looped + counting) / 2)


@pytest.mark.parametrize(
    "text", ["让我再检查一下。" * 4, "!" * 400, " ".join(f"{n}+1={n + 1}," for n in range(20)), "no " * 20]
)
def test_loops_are_repetition_without_spaces_and_with_changing_numbers(text):
    assert measure_repetition([text], np.zeros(1, int)).looped_words[0] > 5


def test_summing_up_after_new_work_is_no_loop():
    repetition = measure_repetition(
        ["the total is 12", "we check it by taking each part away", "the total is 12"], np.zeros(3, int)
    )
    assert repetition.repeated_fraction.tolist() == [0, 0, 1]
    assert not repetition.looped_words.any()


@given(st.lists(st.text(), min_size=1, max_size=3))
def test_any_text_gives_finite_numbers(texts):
    repetition = measure_repetition(texts, np.zeros(len(texts), int))
    assert np.isfinite([repetition.repeated_fraction, repetition.looped_words / repetition.word_count]).all()


def test_drafting_code_and_then_giving_it_is_no_loop():
    code = "```python\n" + "".join(f"if x > {n}: out.append(grid[r][c])\n" for n in range(6)) + "```\n"
    assert (
        measure_repetition(["Draft:\n" + code, "Final:\n" + code], np.zeros(2, int)).looped_words.sum() == 0
    )
