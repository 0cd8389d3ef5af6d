"""Finding exact and near duplicates across a whole pool."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from stepsift.data.filters.normalization import is_bracket_sequence, iterate_ngrams, normalize_text, tokenize
from stepsift.prompt import Prompt

_RESPONSE_HASH_COUNT = 128
_QUESTION_HASH_COUNT = 64
_BAND_WIDTH = 4
_SHINGLE_LENGTH = 3
_PAIR_CHUNK_SIZE = 100_000
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def find_first_occurrences(values: NDArray[np.generic]) -> NDArray[np.intp]:
    """Return, for each value, the index of the first equal value."""
    _, first_indices, groups = np.unique(values, return_index=True, return_inverse=True)
    return first_indices[groups]


def compute_signatures(traces: pa.Table) -> NDArray[np.uint16]:
    """Return a row for each trace: the low bits of its response's MinHash, then those of its question's."""
    questions = (_build_question_shingles(Prompt.from_json(text)) for text in traces["prompt"].to_pylist())
    responses = map(_build_shingles, traces["response"].to_pylist())
    return np.hstack(
        [
            _compute_minhashes(responses, _RESPONSE_HASH_COUNT),
            _compute_minhashes(questions, _QUESTION_HASH_COUNT),
        ]
    )


def find_representatives(
    ids: NDArray[np.bytes_], signatures: NDArray[np.uint16], min_similarity: float
) -> NDArray[np.intp]:
    """Return, for each trace, the index of the similar trace that represents it, which may be its own.

    The representative has the smallest id, so the result does not depend on the order of the pool.
    """
    order = np.argsort(ids)
    representatives = np.arange(len(ids))
    for start in range(0, _RESPONSE_HASH_COUNT, _BAND_WIDTH):
        order = order[representatives[order] == order]
        band = np.ascontiguousarray(signatures[order, start : start + _BAND_WIDTH]).view(np.uint64).ravel()
        # One hash of the question keeps equal responses to different questions in different buckets.
        question_hash = signatures[order, _RESPONSE_HASH_COUNT + start // _BAND_WIDTH].astype(np.uint64)
        bucket_heads = order[find_first_occurrences(band + question_hash * _HASH_MULTIPLIER)]
        collisions = np.flatnonzero(bucket_heads != order)
        for chunk in np.array_split(collisions, 1 + len(collisions) // _PAIR_CHUNK_SIZE):
            is_equal = signatures[order[chunk]] == signatures[bucket_heads[chunk]]
            similarities = np.minimum(
                is_equal[:, :_RESPONSE_HASH_COUNT].mean(1), is_equal[:, _RESPONSE_HASH_COUNT:].mean(1)
            )
            similar = chunk[similarities >= min_similarity]
            representatives[order[similar]] = bucket_heads[similar]
    return representatives


def _build_shingles(text: str, salt: str = "") -> list[bytes]:
    ngrams = iterate_ngrams(tokenize(normalize_text(text), is_bracket_sequence(text)), _SHINGLE_LENGTH)
    return [(salt + " ".join(ngram)).encode() for ngram in ngrams] or [(salt + text).encode()]


def _build_question_shingles(prompt: Prompt) -> list[bytes]:
    """Questions with different images or different numbers share no shingle."""
    numbers = filter(str.isdigit, tokenize(normalize_text(prompt.question)))
    return _build_shingles(prompt.question, " ".join([*prompt.images, *numbers]))


def _compute_minhashes(shingles: Iterable[list[bytes]], hash_count: int) -> NDArray[np.uint16]:
    from datasketch import MinHash

    minhashes = MinHash.generator(shingles, num_perm=hash_count, hashfunc=xxhash.xxh32_intdigest)
    return np.array([minhash.hashvalues.astype(np.uint16) for minhash in minhashes])
