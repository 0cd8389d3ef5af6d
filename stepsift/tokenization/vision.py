"""Images as a vision-language model takes them: placeholder tokens in the text, and pixel tensors beside it."""

import inspect
from collections.abc import Hashable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from stepsift.errors import Rejection, StepsiftError

if TYPE_CHECKING:
    from torch import Tensor

_TEXT_OUTPUTS = (
    "input_ids",
    "attention_mask",
    "token_type_ids",
    "mm_token_type_ids",
    "text_replacement_offsets",
)
_USED_COMPONENTS = ("image_processor", "tokenizer")
_EXPANSION_CACHE_SIZE = 20_000
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # EXIF orientations that swap width and height


def open_image(path: Path) -> Image.Image:
    """Open an image in RGB as a viewer shows it: upright, and on white where it is transparent."""
    with Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I;16"):
        # Pillow clips 16-bit grayscale to white instead of scaling it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _read_upright_size(path: Path) -> tuple[int, int]:
    with Image.open(path) as image:
        is_transposed = image.getexif().get(ExifTags.Base.Orientation) in _TRANSPOSING_ORIENTATIONS
        return (image.height, image.width) if is_transposed else image.size


def load_processor(directory: Path, config: Any, tokenizer: Any) -> Any:
    """Load the model's processor without its video and audio components, which need further libraries."""
    from transformers import PROCESSOR_MAPPING, AutoImageProcessor, ProcessorMixin

    processor_class: Any = PROCESSOR_MAPPING[type(config)]
    components = processor_class.get_attributes()

    class WithoutUnusedComponents(ProcessorMixin):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options |= zip(components, arguments, strict=False)
            unused = set(components) - set(_USED_COMPONENTS)
            super().__init__(**{name: value for name, value in options.items() if name not in unused})

    members = {"get_attributes": classmethod(lambda _: list(_USED_COMPONENTS))}
    image_only_class = type(processor_class.__name__, (processor_class, WithoutUnusedComponents), members)
    parameters = inspect.signature(processor_class).parameters
    arguments = {
        name: value
        for name, value in processor_class.get_processor_dict(directory)[0].items()
        if name in parameters
    }
    arguments |= dict.fromkeys(components)
    arguments |= {"image_processor": AutoImageProcessor.from_pretrained(directory), "tokenizer": tokenizer}
    return image_only_class(**arguments)


class ImageEncoder:
    """Applies a model's processor to the images in one directory."""

    def __init__(self, processor: Any, image_directory: Path | None) -> None:
        self.processor = processor
        self._image_directory = image_directory
        self._expansion_by_patches: dict[Hashable, str] = {}
        self._expansion_by_size: dict[tuple[int, int], str] = {}
        self.get_expansion = lru_cache(_EXPANSION_CACHE_SIZE)(self._compute_expansion)

    def build_inputs(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Return the processor's image tensors for the images of one conversation."""
        outputs = self._run_processor([open_image(self._get_path(name)) for name in names])
        return {name: value for name, value in outputs.items() if name not in _TEXT_OUTPUTS}

    def _get_path(self, name: str) -> Path:
        if self._image_directory is None or not (self._image_directory / name).is_file():
            raise StepsiftError(f"The stored image {name} is missing. Run the ingest stage again.")
        return self._image_directory / name

    def _compute_expansion(self, name: str) -> str:
        """Return the text with which the processor replaces this image's placeholder."""
        try:
            return self._compute_expansion_for_size(*_read_upright_size(self._get_path(name)))
        except (OSError, ValueError) as error:
            raise Rejection("unusable_image", f"The processor cannot take {name}: {error}") from error

    def _compute_expansion_for_size(self, width: int, height: int) -> str:
        """Processing pixels is slow, so one blank image represents all that have the same patch grid."""
        size = (width, height)
        count_patches = getattr(self.processor.image_processor, "get_number_of_image_patches", None)
        patches = count_patches(height, width, {}) if count_patches else None
        if cached := self._expansion_by_patches.get(patches) or self._expansion_by_size.get(size):
            return cached
        outputs = self._run_processor([Image.new("RGB", size)])
        expansion: str = outputs["text_replacement_offsets"][0][0]["replacement"]
        # A patch count alone does not say where rows end, which some processors mark in the text.
        if isinstance(patches, tuple) or (patches and not expansion.replace(self.processor.image_token, "")):
            self._expansion_by_patches[patches] = expansion
        else:
            self._expansion_by_size[size] = expansion
        return expansion

    def _run_processor(self, images: list[Image.Image]) -> Any:
        return self.processor(
            text=[self.processor.image_token * len(images)],
            images=[images],
            return_text_replacement_offsets=True,
            return_tensors="pt",
        )
