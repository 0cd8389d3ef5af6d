"""Repetition and loop detection over the words of traces.

A word is *repeated* if it is part of a trigram that occurred earlier in its trace. Sound traces repeat
themselves often, when they verify or summarise. A word is *looped* to the extent that no new words have occurred
since the trigram's previous occurrence, which is rare in sound traces. Fenced code is ignored, since drafting
code and then giving it is no loop.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_NGRAM_SIZE = 3
# With this fraction of new words between two occurrences of a trigram, the second is not looped.
_NOVELTY_THRESHOLD = 0.5
_FENCED_CODE = r"(?s)```.*?```"
_STEP_NUMBER = r"(?im)^\W*(?:step )?\d+[.:)]\s"
# Shorter cycles, such as "8 + 8 + 8 + 8", are degenerate only if they go on for long.
_MIN_CYCLE_WORDS = 4
_MAX_SHORT_CYCLE_WORDS = 60
# Scripts without spaces are split at each character, and unbroken runs such as "!!!!…" into chunks.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]|[^\s\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{24}"
_HASH_BASE = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Repetition:
    """Arrays with one entry per text."""

    word_count: np.ndarray
    repeated_fraction: np.ndarray
    looped_words: np.ndarray
    """Loops in which the numbers change count half, since a sound enumeration of cases looks alike."""
    cycled_words: np.ndarray
    """Words that a trace has used in this order at least twice, with no new word since."""


def measure_repetition(texts: list[str], trace_index: np.ndarray) -> Repetition:
    """Count repeated and looped words. `texts` are segments in order, and `trace_index` is the trace of each."""
    prose = pc.replace_substring_regex(pa.array(texts, pa.large_string()), _FENCED_CODE, " code ")
    prose = pc.replace_substring_regex(prose, _STEP_NUMBER, "step ")
    spaced = pc.replace_substring_regex(pc.utf8_lower(prose), _UNSPACED, r"\0 ")
    words = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(spaced))
    text_index = pc.list_parent_indices(words).to_numpy()
    encoded = pc.list_flatten(words).dictionary_encode()
    word_ids = encoded.indices.to_numpy()
    template_ids = pc.replace_substring_regex(encoded.dictionary, r"\d+", "0").dictionary_encode().indices
    is_repeated, looped, period = _find_repeats(word_ids, trace_index[text_index])
    _, template_looped, _ = _find_repeats(template_ids.to_numpy()[word_ids], trace_index[text_index])
    word_count = np.bincount(text_index)
    is_cycled, is_short = looped == 1, period < _MIN_CYCLE_WORDS
    short_cycled = np.bincount(text_index, is_cycled & is_short)
    return Repetition(
        word_count,
        np.bincount(text_index, is_repeated) / word_count,
        np.bincount(text_index, looped + template_looped) / 2,
        np.bincount(text_index, is_cycled & ~is_short)
        + short_cycled * (short_cycled > _MAX_SHORT_CYCLE_WORDS),
    )


def _find_repeats(word_ids: np.ndarray, trace_index: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return whether each word is repeated, how looped it is (0 to 1), and its distance from the last occurrence."""
    ngram_hash = trace_index.astype(np.uint64)
    for offset in range(_NGRAM_SIZE):
        ngram_hash = ngram_hash * _HASH_BASE + np.roll(word_ids, offset).astype(np.uint64)
    position = np.arange(len(word_ids))
    ends = position[position - np.searchsorted(trace_index, trace_index) >= _NGRAM_SIZE - 1]
    ends = ends[np.argsort(ngram_hash[ends], kind="stable")]
    is_same = ngram_hash[ends[1:]] == ngram_hash[ends[:-1]]
    current, previous = ends[1:][is_same], ends[:-1][is_same]

    is_repeated = np.zeros(len(word_ids), bool)
    for offset in range(_NGRAM_SIZE):
        is_repeated[current - offset] = True
    new_word_count = np.cumsum(~is_repeated)
    novelty = (new_word_count[current] - new_word_count[previous]) / (current - previous)
    looped = np.zeros(len(word_ids))
    looped[current] = np.maximum(0, 1 - novelty / _NOVELTY_THRESHOLD)
    period = np.zeros(len(word_ids), int)
    period[current] = current - previous
    return is_repeated, looped, period
