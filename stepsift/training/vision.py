"""The vision encoder during training."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from stepsift.modeling.tokenized_trace import ImageInputs

_MAX_CACHE_BYTES = 2**30


class ImageFeatureCache:
    """Caches a frozen vision encoder's output, so that later candidates and epochs do not encode an image again.

    It wraps `image_inputs`, from which it learns which images the model sees next. Once full, it stops adding
    entries: in shuffled epochs, eviction would not raise the hit rate.
    """

    def __init__(self, model: Any, image_inputs: ImageInputs) -> None:
        self._image_inputs = image_inputs
        self._encode_images = model.base_model.get_image_features
        model.base_model.get_image_features = self._get_features
        self._current_names: tuple[str, ...] = ()
        self._features: dict[tuple[str, ...], Any] = {}
        self._free_bytes = _MAX_CACHE_BYTES

    def __call__(self, names: Sequence[str]) -> dict[str, Any]:
        self._current_names = tuple(names)
        return self._image_inputs(names)

    @torch.no_grad()
    def _get_features(self, *arguments: Any, **options: Any) -> Any:
        if self._current_names in self._features:
            return self._features[self._current_names]
        # The language model takes only the projected features, which are far smaller than the encoder's states.
        features = replace(
            self._encode_images(*arguments, **options), last_hidden_state=None, hidden_states=None
        )
        if self._free_bytes > 0:
            self._features[self._current_names] = features
            self._free_bytes -= sum(
                leaf.nbytes for leaf in tree_leaves(features) if isinstance(leaf, torch.Tensor)
            )
        return features


def iterate_vision_parameters(model: Any) -> Iterator[torch.Tensor]:
    """Yield all parameters outside the language model and its head."""
    language_modules = {*model.get_decoder().modules(), *model.get_output_embeddings().modules()}
    for module in model.modules():
        if module not in language_modules:
            yield from module.parameters(recurse=False)
