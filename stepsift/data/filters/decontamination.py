"""Finding the benchmark question that a pool's question copies, in time linear in the pool."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache

from stepsift.data.filters.matching import (
    MIN_FUZZY_TOKENS,
    MIN_NGRAM_FRACTION,
    NGRAM_LENGTH,
    BenchmarkQuestion,
    QuestionText,
    build_benchmark_question,
)
from stepsift.data.filters.normalization import (
    Ngram,
    tokenize_sentences,
)
from stepsift.data.messages import get_message_text
from stepsift.data.traces import is_question_in_system_prompt
from stepsift.prompt import Prompt


class ContaminationIndex:
    """An index of one benchmark's questions.

    With `verbatim`, every stem must occur verbatim. That suits questions held out of the pool itself, where a
    few of them do not reveal the templates that they share with the rest.
    """

    def __init__(self, prompts: Sequence[Prompt], verbatim: bool = False) -> None:
        user_texts = [_get_role_text(prompt, "user") for prompt in prompts]
        user_text_counts = Counter(user_texts)
        texts, self._uses_system_prompts = [], False
        for prompt, user_text in zip(prompts, user_texts, strict=True):
            is_ambiguous = user_text_counts[user_text] > 1 and not prompt.images
            system_text = _get_role_text(prompt, "system")
            uses_system_prompt = bool(system_text) and (is_ambiguous or is_question_in_system_prompt(prompt))
            self._uses_system_prompts |= uses_system_prompt
            texts.append(QuestionText(f"{system_text}\n{user_text}" if uses_system_prompt else user_text))
        stems = [text.stem_and_options[0] for text in texts]
        distinct_stems = {tuple(stem.tokens): stem for stem in stems}.values()
        sentence_counts = Counter(
            item for stem in distinct_stems for item in set(tokenize_sentences(stem.normalized))
        )
        ngram_counts = Counter(ngram for stem in distinct_stems for ngram in stem.ngrams)
        variant_counts = Counter(
            stem
            for stem, _ in {(tuple(text.stem_and_options[0].tokens), tuple(text.tokens)) for text in texts}
        )
        instruction_count = max(2, len(distinct_stems) // 2) + 1

        self._questions: list[BenchmarkQuestion] = []
        self._indices_by_text: dict[tuple[Ngram, str], list[int]] = defaultdict(list)
        self._indices_by_token: dict[str, list[int]] = defaultdict(list)
        self._indices_by_ngram: dict[Ngram, list[int]] = defaultdict(list)
        for index, (prompt, text, stem) in enumerate(zip(prompts, texts, stems, strict=True)):
            # Benchmarks do repeat a long stem with other options, but only a formulaic one many times.
            max_variant_count = 1 if len(stem.tokens) < MIN_FUZZY_TOKENS else 3
            is_trivial = len(stem.tokens) < NGRAM_LENGTH and not stem.numbers
            is_generic = is_trivial or variant_counts[tuple(stem.tokens)] > max_variant_count
            question = build_benchmark_question(
                tuple(prompt.images),
                text,
                sentence_counts,
                ngram_counts,
                instruction_count,
                verbatim,
                is_generic,
            )
            self._questions.append(question)
            self._indices_by_text[question.images, "".join(text.tokens)].append(index)
            # A stem that is too short for an n-gram is a whole question only with a number or options.
            if not question.ngrams and question.tokens and (question.numbers or stem is not text):
                self._indices_by_token[max(question.tokens, key=len)].append(index)
            # A copy lacks at most 1 - MIN_NGRAM_FRACTION of the n-grams, so it has one of that many plus one.
            # A reworded copy almost always has one of them too.
            rarest = sorted(question.ngrams, key=lambda ngram: (ngram_counts[ngram], ngram))
            key_count = 1 if question.is_verbatim else int(len(rarest) * (1 - MIN_NGRAM_FRACTION)) + 1
            for ngram in rarest[:key_count]:
                self._indices_by_ngram[ngram].append(index)
        self._find_in_system_prompt = lru_cache(maxsize=1024)(self._find_in_text)

    def find_copied_question(self, prompt: Prompt) -> int | None:
        """Return the index of the benchmark question of which `prompt` is a copy, or None."""
        images, user_text = tuple(prompt.images), _get_role_text(prompt, "user")
        index = self._find_in_text(user_text, images)
        if index is None and (system_text := _get_role_text(prompt, "system")):
            if self._uses_system_prompts:
                return self._find_in_text(f"{system_text}\n{user_text}", images)
            return self._find_in_system_prompt(system_text, images)
        return index

    def _find_in_text(self, raw_text: str, images: Ngram) -> int | None:
        text = QuestionText(raw_text)
        for index in self._indices_by_text.get((images, "".join(text.tokens)), ()):
            if self._questions[index].has_same_text(text):
                return index
        ngrams = self._indices_by_ngram.keys() & text.iterate_ngrams()
        indices = {index for ngram in ngrams for index in self._indices_by_ngram[ngram]}
        if self._indices_by_token:
            tokens = self._indices_by_token.keys() & text.tokens
            indices.update(index for token in tokens for index in self._indices_by_token[token])
        return next(
            (index for index in sorted(indices) if self._questions[index].is_copied_by(text, images)), None
        )


def _get_role_text(prompt: Prompt, role: str) -> str:
    return "\n".join(
        [get_message_text(message, " ") for message in prompt.messages if message["role"] == role]
    )
