"""Mapping segment boundaries from a response to its rendering, and from characters to tokens.

A token belongs to the segment that holds its first visible character. A whitespace-only token belongs to the
segment that holds its first character.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from tokenizers import Encoding


class RenderedPiece(NamedTuple):
    """A substring of a response, and the text that takes its place in the model's input."""

    source: str
    rendered: str


def map_boundaries(boundaries: Sequence[int], pieces: Sequence[RenderedPiece]) -> list[int]:
    """Convert ascending offsets in the concatenated sources of `pieces` to offsets in their rendering.

    Where a piece changes more than whitespace, a boundary inside it moves to its end.
    """
    mapped: list[int] = []
    source_start = rendered_start = 0
    for source, rendered in pieces:
        source_end = source_start + len(source)
        offsets = [
            offset - source_start for offset in boundaries[len(mapped) : bisect_left(boundaries, source_end)]
        ]
        if offsets and not rendered.startswith(source):
            offsets = _map_by_visible_characters(offsets, source, rendered)
        mapped += [rendered_start + offset for offset in offsets]
        source_start, rendered_start = source_end, rendered_start + len(rendered)
    return mapped + [rendered_start] * (len(boundaries) - len(mapped))


def _map_by_visible_characters(offsets: list[int], source: str, rendered: str) -> list[int]:
    visible_offsets = [index for index, character in enumerate(rendered) if not character.isspace()]
    is_same_text = _remove_whitespace(rendered).startswith(_remove_whitespace(source))
    mapped = []
    visible_count = 0
    for start, end in pairwise([0, *offsets]):
        visible_count += len(_remove_whitespace(source[start:end]))
        is_mappable = visible_count < len(visible_offsets) and (is_same_text or visible_count == 0)
        mapped.append(visible_offsets[visible_count] if is_mappable else len(rendered))
    return mapped


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())


def find_first_tokens(encoding: Encoding, text: str, offsets: Sequence[int]) -> list[int]:
    """Return, for each ascending offset in `text`, the index of the first token that belongs at or after it."""
    token_indices = range(len(encoding))
    get_span: Any = encoding.token_to_chars  # Bisecting with it avoids a Python tuple for every token.
    first_tokens = []
    index = 0
    for offset in offsets:
        index = bisect_left(token_indices, (offset, 0), index, key=get_span)
        if index:
            start, end = get_span(index - 1)
            if end > offset and text[start:offset].isspace() and not text[offset:end].isspace():
                index -= 1
        first_tokens.append(index)
    return first_tokens


def merge_empty_segments(char_ends: Sequence[int], token_ends: Sequence[int]) -> tuple[list[int], list[int]]:
    """Merge each segment that has no token into the previous one, or into the next if it is the first."""
    char_end_by_token_end = dict(zip(token_ends, char_ends, strict=True))
    char_end_by_token_end.pop(0, None)
    return list(char_end_by_token_end.values()), list(char_end_by_token_end)
