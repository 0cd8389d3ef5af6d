"""Properties of a model's configuration that the self-check's short probe cannot detect."""

import math
from typing import Any

import torch


def supports_packing(model: Any) -> bool:
    """Return whether the tokens of `model` interact only through full or sliding-window attention.

    A probe can miss a recurrent state that decays quickly, or attention in chunks of thousands of tokens.
    """
    layer_types = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    has_convolution = any(isinstance(layer, torch.nn.Conv1d) for layer in model.modules())
    return not has_convolution and layer_types <= {"full_attention", "sliding_attention"}


def get_max_packed_length(config: Any) -> float:
    """Return the length above which LongRoPE changes the rotary frequencies of a whole call, or infinity."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf


def list_layer_configs(config: Any) -> list[Any]:
    """Return the configuration of each layer if they differ, as in Gemma 4, and otherwise only `config`."""
    return list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]
