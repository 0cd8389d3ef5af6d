"""The forward pass of a model's backbone, without its LM head."""

import inspect
from typing import Any

import numpy as np
import torch

from stepsift.modeling.tokenized_trace import ImageInputs


def get_backbone(model: Any) -> Any:
    """Return the module of `model` that computes the final hidden states."""
    if model.base_model is not model:
        return model.base_model
    # In Llama 4, `base_model` is the whole model, and the decoder includes the LM head.
    decoder = model.get_decoder()
    return getattr(decoder, "model", decoder)


def compute_hidden_states(model: Any, **inputs: Any) -> torch.Tensor:
    """Return the final hidden states [batch, tokens, hidden], without computing logits."""
    if "pixel_values" in inputs and model.base_model is model:
        # Only the whole model inserts the image features.
        return model(**inputs, use_cache=False, logits_to_keep=1, output_hidden_states=True).hidden_states[-1]
    return get_backbone(model)(**inputs, use_cache=False)[0]


def build_model_inputs(
    model: Any, tokens: np.ndarray, images: tuple[str, ...] = (), image_inputs: ImageInputs | None = None
) -> dict[str, Any]:
    """Build the model's keyword arguments for `tokens` [batch, length], whose image placeholders refer to `images`."""
    input_ids = torch.tensor(tokens, dtype=torch.long).to(model.device, non_blocking=True)
    if not images:
        return {"input_ids": input_ids}
    assert image_inputs is not None
    inputs = {
        name: value.to(model.device, model.dtype if value.is_floating_point() else None)
        for name, value in image_inputs(images).items()
    }
    parameters = inspect.signature(model.base_model.forward).parameters
    for name in parameters.keys() & {"mm_token_type_ids", "token_type_ids"}:
        inputs[name] = (input_ids == model.config.image_token_id).long()
    return inputs | {"input_ids": input_ids}
