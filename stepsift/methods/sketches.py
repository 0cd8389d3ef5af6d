"""Fixed-size summaries of texts, computed by feature hashing."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

SKETCH_SIZE = 128
EMPTY_BIN = 0
TEXT_EMBEDDING_SIZE = 256

_SYMBOL_OR_IDEOGRAPH = r"[^\pL\pN\s_]|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]"
_HASH_BASE = np.uint64(0x9E3779B97F4A7C15)


def compute_sketches(texts: list[str]) -> np.ndarray:
    """Return a one-permutation MinHash [texts, SKETCH_SIZE] of each text's token bigrams, one byte per bin."""
    hashes, text_index = _hash_tokens(texts)
    is_bigram = text_index[1:] == text_index[:-1]
    bigrams = pd.util.hash_array((hashes[:-1] * _HASH_BASE + hashes[1:])[is_bigram])
    unset = np.iinfo(np.uint64).max
    minima = np.full(len(texts) * SKETCH_SIZE, unset)
    np.minimum.at(
        minima, text_index[1:][is_bigram] * SKETCH_SIZE + (bigrams % SKETCH_SIZE).astype(int), bigrams
    )
    return np.where(minima == unset, EMPTY_BIN, 1 + minima % 255).astype(np.uint8).reshape(-1, SKETCH_SIZE)


def embed_texts(texts: list[str]) -> np.ndarray:
    """Return [texts, TEXT_EMBEDDING_SIZE]: the signed hash of each text's tokens, with damped counts."""
    hashes, text_index = _hash_tokens(texts)
    cells = text_index * TEXT_EMBEDDING_SIZE + (hashes % TEXT_EMBEDDING_SIZE).astype(int)
    counts = np.bincount(cells, np.where(hashes >> 63, -1, 1), len(texts) * TEXT_EMBEDDING_SIZE)
    return (np.sign(counts) * np.log1p(np.abs(counts))).astype(np.float32).reshape(-1, TEXT_EMBEDDING_SIZE)


def _hash_tokens(texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the hash of every word and symbol, and the index of its text."""
    lowered = pc.utf8_lower(pa.array(texts, pa.large_string()))
    spaced = pc.replace_substring_regex(lowered, _SYMBOL_OR_IDEOGRAPH, r" \0 ")
    tokens = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(spaced))
    encoded = pc.list_flatten(tokens).dictionary_encode()
    hashes = pd.util.hash_array(encoded.dictionary.to_numpy(zero_copy_only=False), categorize=False)
    return hashes[encoded.indices.to_numpy()], pc.list_parent_indices(tokens).to_numpy()
