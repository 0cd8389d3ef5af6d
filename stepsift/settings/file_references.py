"""The settings that name a user's file besides the pool, the benchmarks and the models."""

import re
from collections.abc import Callable, Mapping
from typing import Any

_FUNCTION_KEYS = ("select.by", "select.candidate_score", "evaluate.grader")
_FUNCTION_IN_FILE = re.compile(r"([^:]+\.py)(:[A-Za-z_][\w.]*)")


def map_file_references(values: Mapping[str, Any], map_path: Callable[[str], str]) -> dict[str, Any]:
    """Return `values`, by dotted key, with `map_path` applied to each path, and to FILE in `FILE.py:function`."""
    mapped = dict(values)
    for key in ("select.targets", "pool.image_root"):
        if values.get(key) and "://" not in str(values[key]):
            mapped[key] = map_path(str(values[key]))
    for key in _FUNCTION_KEYS:
        if match := _FUNCTION_IN_FILE.fullmatch(str(values.get(key))):
            mapped[key] = map_path(match[1]) + match[2]
    return mapped
