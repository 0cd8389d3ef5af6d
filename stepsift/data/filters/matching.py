"""Deciding whether a question is a copy of one benchmark question.

Questions are compared by their stems: their text without options and diagram code. A stem matches if it has most
of the benchmark stem's n-grams, and its numbers in order. Shared n-grams are no evidence for a short or templated
stem, which must instead occur verbatim, as whole sentences. Images, and options if both have any, must agree.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain

from stepsift.data.filters.normalization import (
    Ngram,
    is_bracket_sequence,
    is_latex,
    iterate_ngrams,
    normalize_text,
    split_diagrams,
    tokenize,
    tokenize_sentences,
)
from stepsift.data.records.options import find_labelled_options

NGRAM_LENGTH = 4
MIN_NGRAM_FRACTION = 0.7
MIN_FUZZY_TOKENS = 12
"""A stem with fewer tokens must occur verbatim."""

_MIN_LONG_TOKENS = 40
_MIN_DISTINCTIVE_NUMBERS = 3
_MIN_REWORDED_FRACTION = 0.3
_MAX_TEMPLATE_FRACTION = 0.5
_MIN_OPTION_FRACTION = 0.75
_NUMBER_WORDS = dict(
    zip(
        "two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "  # noqa: SIM905
        "eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety hundred thousand half twice".split(),
        map(str, [*range(2, 21), *range(30, 101, 10), 1000, "half", 2]),
        strict=True,
    )
)


class QuestionText:
    """A text and the forms in which it is compared, each computed on first use."""

    def __init__(self, text: str) -> None:
        self.text, self._diagram = split_diagrams(text)
        self.normalized = normalize_text(self.text)
        self.is_bracket_sequence = is_bracket_sequence(self.text)
        self.tokens = tokenize(self.normalized, self.is_bracket_sequence)
        self._sentences: dict[bool, tuple[str, set[int]]] = {}

    @cached_property
    def ngrams(self) -> set[Ngram]:
        return set(self.iterate_ngrams())

    def iterate_ngrams(self) -> Iterator[Ngram]:
        """Yield the n-grams of the tokens. Brackets in a long run may be content or markup, so yield both readings."""
        ngrams = iterate_ngrams(self.tokens, NGRAM_LENGTH)
        return (
            chain(ngrams, iterate_ngrams(tokenize(self.normalized), NGRAM_LENGTH))
            if self.is_bracket_sequence
            else ngrams
        )

    @cached_property
    def numbers(self) -> list[str]:
        return _get_numbers(self.tokens)

    @cached_property
    def diagram(self) -> list[str]:
        return tokenize(self._diagram)

    @cached_property
    def stem_and_options(self) -> tuple[QuestionText, set[str]]:
        if (labelled := find_labelled_options(self.text)) is None or not self.text[: labelled.start].strip():
            return self, set()
        options = {"".join(tokenize(normalize_text(option.text))) for option in labelled.options}
        return QuestionText(f"{self.text[: labelled.start]}\n{self.text[labelled.end :]}"), options

    def contains_sentences(self, tokens: Sequence[str], keep_brackets: bool) -> bool:
        """Return whether `tokens` occur up to the end of a sentence, from its start or from one of its words."""
        if keep_brackets not in self._sentences:
            sentences = [" ".join(item) + " " for item in tokenize_sentences(self.normalized, keep_brackets)]
            self._sentences[keep_brackets] = " " + "".join(sentences), {0, *accumulate(map(len, sentences))}
        text, boundaries = self._sentences[keep_brackets]
        pattern, start = f" {' '.join(tokens)} ", -1
        while (start := text.find(pattern, start + 1)) >= 0:
            follows_word = tokens[0].isalpha() and len(tokens[0]) > 1 and text[start - 1].isalpha()
            if start + len(pattern) - 1 in boundaries and (start in boundaries or follows_word):
                return True
        return False


@dataclass(frozen=True)
class BenchmarkQuestion:
    """A benchmark question, reduced to what identifies it among the benchmark's other questions."""

    images: Ngram
    text: QuestionText
    tokens: list[str]
    """The stem, without the sentences that it shares with other questions."""
    bracket_tokens: list[str] | None
    """The same with brackets, unless the question has LaTeX."""
    ngrams: frozenset[Ngram]
    numbers: list[str]
    is_verbatim: bool
    is_generic: bool
    """Whether the stem identifies no question without its options, as in "Which statement is true?"."""

    @cached_property
    def min_ngram_fraction(self) -> float:
        """Distinctive numbers identify a question even if much of it is reworded."""
        if len(set(_get_large_numbers(self.numbers))) >= _MIN_DISTINCTIVE_NUMBERS:
            return _MIN_REWORDED_FRACTION
        is_number_rich = (
            len(self.numbers) >= 2 * _MIN_DISTINCTIVE_NUMBERS and len(self.tokens) >= _MIN_LONG_TOKENS
        )
        return (MIN_NGRAM_FRACTION + _MIN_REWORDED_FRACTION) / 2 if is_number_rich else MIN_NGRAM_FRACTION

    @cached_property
    def required_digits(self) -> list[str]:
        """Numbers that every copy spells in digits, which reject most other questions quickly."""
        return [number for number in _get_large_numbers(self.numbers) if number not in _NUMBER_WORDS.values()]

    def has_compatible_numbers(self, numbers: list[str]) -> bool:
        """A transcription of a long question may drop or move one-digit numbers, but replaces no number."""
        if _is_subsequence(self.numbers, numbers):
            return True
        if (
            self.is_verbatim
            or len(self.tokens) < _MIN_LONG_TOKENS
            or len(numbers) < 2 * _MIN_DISTINCTIVE_NUMBERS
        ):
            return False
        large_numbers = _get_large_numbers(self.numbers)
        return _is_subsequence(large_numbers, numbers) and Counter(numbers) <= Counter(self.numbers)

    def has_same_text(self, text: QuestionText) -> bool:
        """Given that the concatenated tokens are equal, compare what they hide: numbers, brackets and diagrams."""
        if self.is_verbatim and not (is_latex(self.text.text) or is_latex(text.text)):
            expected, actual = (
                "".join(tokenize(item.normalized, keep_brackets=True)) for item in (self.text, text)
            )
            if expected != actual:
                return False
        expected_digits, actual_digits = (
            list(filter(str.isdigit, item.tokens)) for item in (self.text, text)
        )
        return expected_digits == actual_digits and self.has_compatible_diagram(text)

    def has_compatible_diagram(self, text: QuestionText) -> bool:
        """A stem such as "Find the shaded area" is the same question only with the same diagram, or none."""
        if self.numbers and len(self.tokens) >= MIN_FUZZY_TOKENS:
            return True
        return (
            not (self.is_verbatim and self.text.diagram and text.diagram) or self.text.diagram == text.diagram
        )

    def is_copied_by(self, text: QuestionText, images: Ngram) -> bool:
        """Return whether the question with `text` and `images` is a copy of this one."""
        if images != self.images or not all(map(text.normalized.__contains__, self.required_digits)):
            return False
        if not self.has_compatible_numbers(text.numbers):
            return False
        if not self.is_verbatim:
            has_stem = len(self.ngrams & text.ngrams) >= self.min_ngram_fraction * len(self.ngrams)
            return has_stem and self.has_compatible_options(text)
        keep_brackets = self.bracket_tokens is not None and not is_latex(text.text)
        tokens = self.bracket_tokens if keep_brackets and self.bracket_tokens else self.tokens
        stem = text.stem_and_options[0]
        if not any(item.contains_sentences(tokens, keep_brackets) for item in dict.fromkeys((text, stem))):
            return False
        # "How many pens are there?" ends many word problems.
        if (
            len(tokens) < MIN_FUZZY_TOKENS
            and all(map(str.isalpha, tokens))
            and stem.numbers
            and not (self.numbers or images)
        ):
            return False
        return self.has_compatible_diagram(text) and self.has_compatible_options(text)

    def has_compatible_options(self, text: QuestionText) -> bool:
        """Options may be dropped, added, reordered or relabelled, but not replaced."""
        stem, expected = self.text.stem_and_options
        if not expected:
            return True
        actual = text.stem_and_options[1]
        # Numbered statements in the stem look like options once the real options are gone.
        stem_text = "".join(stem.tokens)
        if not actual or (actual != expected and all(item in stem_text for item in actual)):
            return not self.is_generic or all(option in "".join(text.tokens) for option in expected)
        min_fraction = 1 if self.is_verbatim else _MIN_OPTION_FRACTION
        return len(actual & expected) >= min_fraction * min(len(actual), len(expected))


def build_benchmark_question(
    images: Ngram,
    text: QuestionText,
    sentence_counts: Counter[Ngram],
    ngram_counts: Counter[Ngram],
    instruction_count: int,
    verbatim: bool,
    is_generic: bool,
) -> BenchmarkQuestion:
    """Prepare `text` for matching.

    Args:
        sentence_counts: The number of the benchmark's stems that contain each sentence.
        ngram_counts: The same for each n-gram.
        instruction_count: A sentence in at least this many stems is the benchmark's instruction.
        verbatim: Whether to require a verbatim copy even of a distinctive stem.
    """
    stem = text.stem_and_options[0]
    bracket_sentences = tokenize_sentences(stem.normalized, keep_brackets=True)
    sentences = [tuple(tokenize(" ".join(sentence).replace("- ", "-"))) for sentence in bracket_sentences]
    counts = [sentence_counts[sentence] if sentence else 1 for sentence in sentences]
    span = _trim_shared_sentences(counts, 2)
    tokens = list(chain(*sentences[span]))
    ngrams = frozenset(iterate_ngrams(tokens, NGRAM_LENGTH))
    is_templated = sum(ngram_counts[ngram] > 1 for ngram in ngrams) > _MAX_TEMPLATE_FRACTION * len(ngrams)
    is_verbatim = verbatim or is_templated or len(tokens) < MIN_FUZZY_TOKENS or stem.is_bracket_sequence
    if is_verbatim:
        span = _trim_shared_sentences(counts, instruction_count)
        # The few tokens that distinguish a question from its template mean little without the template.
        if verbatim or sum(map(len, bracket_sentences[span])) < MIN_FUZZY_TOKENS / 2:
            span = slice(None)
        tokens = list(chain(*(bracket_sentences if stem.is_bracket_sequence else sentences)[span]))
        ngrams = frozenset(iterate_ngrams(tokens, NGRAM_LENGTH))
    bracket_tokens = None if is_latex(stem.text) else list(chain(*bracket_sentences[span]))
    return BenchmarkQuestion(
        images, text, tokens, bracket_tokens, ngrams, _get_numbers(tokens), is_verbatim, is_generic
    )


def _trim_shared_sentences(counts: list[int], min_count: int) -> slice:
    """Return the span between the first and last sentence that occur in fewer than `min_count` questions."""
    indices = [index for index, count in enumerate(counts) if count < min_count]
    return slice(indices[0], indices[-1] + 1) if indices else slice(None)


def _get_numbers(tokens: Sequence[str]) -> list[str]:
    return [_NUMBER_WORDS.get(token, token) for token in tokens if token.isdigit() or token in _NUMBER_WORDS]


def _get_large_numbers(numbers: Sequence[str]) -> list[str]:
    return [number for number in numbers if len(number) > 1]


def _is_subsequence(items: Sequence[str], sequence: Sequence[str]) -> bool:
    iterator = iter(sequence)
    return all(item in iterator for item in items)
