"""What evaluation takes from the pool: the default of `evaluate.max_new_tokens`, and the thinking mode.

They are stored in a small file of their own, so that a refresh repeats evaluations only if one of them changes.
"""

import numpy as np
import pyarrow.compute as pc

from stepsift.artifacts import Artifacts
from stepsift.errors import StepsiftError
from stepsift.settings import Settings
from stepsift.settings.steps import ChatSettings
from stepsift.utils.storage import list_parts, read_json, read_table, write_json

_MIN_LIMIT = 1024
_LENGTH_QUANTILE = 0.99
_HEADROOM = 1.25


def compute_generation_limit(response_lengths: np.ndarray) -> int:
    """Return a limit that a model which imitates responses of these token counts rarely reaches.

    It is a power of two, so that small changes of the pool do not change it and repeat every evaluation.
    """
    length = np.quantile(response_lengths, _LENGTH_QUANTILE) if len(response_lengths) else 0
    return 1 << (max(_MIN_LIMIT, int(_HEADROOM * length)) - 1).bit_length()


def write_generation_limit(artifacts: Artifacts, thinking: bool | None = None) -> None:
    """Derive the limit from `artifacts.spans`, and write it and the pool's `thinking` mode."""
    lengths = [np.empty(0)]
    for part in list_parts(artifacts.spans):
        segment_ends = read_table(part, ["token_end"])["token_end"]
        last_indices = np.cumsum(pc.list_value_length(segment_ends).to_numpy(), dtype=np.int64) - 1
        lengths.append(pc.list_flatten(segment_ends).to_numpy()[last_indices])
    limit = compute_generation_limit(np.concatenate(lengths))
    write_json({"max_new_tokens": limit, "thinking": thinking}, artifacts.generation_limit)


def resolve_max_new_tokens(settings: Settings, artifacts: Artifacts) -> int:
    """Return `evaluate.max_new_tokens`, or the derived limit if that is null."""
    if settings.evaluate.max_new_tokens is not None:
        return settings.evaluate.max_new_tokens
    if not artifacts.generation_limit.exists():
        raise StepsiftError(
            f"{artifacts.generation_limit} does not exist. Run the validate stage, or set evaluate.max_new_tokens."
        )
    return int(read_json(artifacts.generation_limit)["max_new_tokens"])


def resolve_chat_settings(settings: Settings, artifacts: Artifacts) -> ChatSettings:
    """Return `settings.chat` in the pool's thinking mode, so that the base model is prompted like a trained one."""
    if settings.chat.thinking is not None or not artifacts.generation_limit.exists():
        return settings.chat
    return settings.chat.model_copy(update={"thinking": read_json(artifacts.generation_limit)["thinking"]})
