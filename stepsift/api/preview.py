"""Previewing the first rows of a pool, read exactly as a run would read them."""

from collections import Counter
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from stepsift.artifacts import Artifacts
from stepsift.data.layouts.layout import Layout
from stepsift.data.messages import get_message_text
from stepsift.data.readers.files import list_sources
from stepsift.data.sources import SourceMetadata
from stepsift.errors import Rejection
from stepsift.modeling.loading import resolve_model
from stepsift.prompt import Prompt
from stepsift.settings import Settings
from stepsift.settings.file import override_settings
from stepsift.tasks.ingest import run_ingest
from stepsift.tokenization.encoder import Encoded, Encoder
from stepsift.tokenization.responses import resolve_thinking
from stepsift.tokenization.segmentation import split_response
from stepsift.utils.storage import read_table

_MAX_FILES = 10


@dataclass(frozen=True)
class PreviewTrace:
    row: dict[str, Any]
    """The trace's row of `schemas.TRACES`."""
    prompt: Prompt
    split_mode: str
    encoded: Encoded


@dataclass
class Preview:
    file_count: int
    rows_per_file: int
    layouts: dict[str, list[Layout]]
    """The layouts of each file that was read, by source."""
    rejected: list[dict[str, Any]]
    valid: list[PreviewTrace] = field(default_factory=list)

    @property
    def reason_counts(self) -> Counter[str]:
        return Counter(row["reason"] for row in self.rejected)


def preview_pool(settings: Settings, row_count: int, count_image_tokens: bool) -> Preview:
    """Ingest and tokenize about `row_count` rows, from the start of at most ten evenly spaced files.

    Without `count_image_tokens`, only text is tokenized, so the model need not support images.
    """
    all_sources = list_sources(settings.pool.paths)
    sources = all_sources[:: ceil(len(all_sources) / _MAX_FILES)]
    rows_per_file = ceil(row_count / len(sources))
    with TemporaryDirectory() as directory:
        artifacts = Artifacts.from_score_directory(Path(directory))
        run_ingest(override_settings(settings, {"pool.paths": sources}), artifacts, rows_per_file)
        layouts = {
            source: list(items.values()) for source, items in SourceMetadata(artifacts).layouts.items()
        }
        preview = Preview(
            len(all_sources), rows_per_file, layouts, read_table(artifacts.ingest_rejected).to_pylist()
        )
        rows = (
            read_table(artifacts.ingested).drop_columns("record").sort_by([("row", "ascending")]).to_pylist()
        )
        if not rows:
            return preview
        model_directory = resolve_model(settings.model.name, settings.model.revision, weights=False)
        chat = resolve_thinking(settings.chat, [read_table(artifacts.ingested, ["response"])])
        encoder = Encoder(model_directory, settings.model.max_tokens, artifacts.images, chat)
        prompts = [Prompt.from_json(row["prompt"]) for row in rows]
        segmentations = [
            split_response(row["response"], settings.steps.split, row["step_starts"]) for row in rows
        ]
        encodings = encoder.encode(
            prompts if count_image_tokens else list(map(_remove_images, prompts)),
            [row["response"] for row in rows],
            [segmentation.ends for segmentation in segmentations],
        )
    for row, prompt, segmentation, encoded in zip(rows, prompts, segmentations, encodings, strict=True):
        if isinstance(encoded, Rejection):
            preview.rejected.append(row | {"reason": encoded.reason, "detail": encoded.detail})
        else:
            preview.valid.append(PreviewTrace(row, prompt, segmentation.mode, encoded))
    return preview


def _remove_images(prompt: Prompt) -> Prompt:
    return Prompt(
        [message | {"content": get_message_text(message)} for message in prompt.messages], prompt.tools
    )
