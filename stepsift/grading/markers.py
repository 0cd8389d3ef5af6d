"""The position of a final-answer marker. Step segmentation and stored signals depend on these results."""

import re

_PHRASES = ("\\boxed{", "†answer:", "final answer", "the answer is")
_LINE_LABELS = ("\n####", "\na:")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)


def find_last_marker(text: str) -> int:
    """Return the offset of the last final-answer marker in `text`, or -1."""
    lowered = to_aligned_lowercase(text.replace("\r", "\n"))
    return max(*map(lowered.rfind, _PHRASES), *map(f"\n{lowered}".rfind, _LINE_LABELS))


def to_aligned_lowercase(text: str) -> str:
    """Return `text` in lower case, with every character at its original offset."""
    # İ is the only character whose lower case is longer.
    return text.replace("İ", "I").lower()


def find_closing_brace(text: str, start: int) -> int | None:
    """Return the offset of the brace that closes the group whose content begins at `start`."""
    depth = 1
    for match in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if depth == 0:
            return match.start()
    return None
