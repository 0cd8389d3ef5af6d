"""Settings for reading and filtering a pool."""

import codecs
from typing import Literal

from pydantic import Field, PositiveInt, field_validator

from stepsift.settings.section import Section

_COLUMN_SETTINGS = (
    "question", "options", "question_id", "response", "reasoning", "steps", "system", "gold", "teacher", "images",
)  # fmt: skip


class PoolSettings(Section):
    paths: list[str] = []
    """Files, directories, globs or hf:// datasets that hold the traces."""
    question: list[str] = []
    """Column of the question or conversation, dotted if nested. Several are joined. Empty means detect."""
    options: list[str] = []
    """Column of a question's options, or one column for each option. Empty means detect."""
    question_id: str | None = None
    """Column whose equal values mark one question. Null compares prompts, ignoring system prompts."""
    response: list[str] = []
    """Columns of the responses, dotted if nested. Each gives one candidate or a list. Empty means detect."""
    reasoning: str | None = None
    """Column of reasoning that is stored apart from the response. Null means detect."""
    steps: str | None = None
    """Column that holds the response as a list of steps. Null means detect."""
    turns: Literal["last", "all"] = "last"
    """Which assistant turns of a conversation become traces: the last that carries loss, or all that do."""
    system: str | None = None
    """Column of the system prompt. Null means detect."""
    gold: str | None = None
    """Column of the right answer. Null means detect."""
    option_reference: Literal["text", "index0", "index1"] | None = None
    """Whether integer golds are an option's text or its index from 0 or 1, if several fit. Null means detect."""
    decimal_comma: bool | None = None
    """Whether golds use a decimal comma, as in 7,5. Null detects it in semicolon-separated files."""
    teacher: str | None = None
    """Column that names the model that wrote the response. Null means detect."""
    images: str | None = None
    """Column of image paths or bytes. Null means detect."""
    ignore: list[str] = []
    """Columns that are never detected as a question, gold, label or anything else. Exports keep them."""
    image_root: str | None = None
    """Directory that image paths are relative to, tried before the directory of the file that names them."""
    fetch_urls: bool = False
    """Download the images that rows name by an http or https URL."""
    max_image_pixels: PositiveInt = 50_000_000
    """Reject traces with a larger image."""
    encoding: str = "utf-8"
    """Encoding of the pool's text files, such as cp1252 or utf-16."""
    held_out_share: float = Field(default=0.1, gt=0, lt=1)
    """Fraction of the questions that `init` holds out when it is given no benchmark."""
    max_held_out: PositiveInt = 500
    """Maximum number of questions that `init` holds out."""

    @property
    def configured_columns(self) -> dict[str, str]:
        """The key of the setting that names each column, by column name."""
        keys_by_name: dict[str, str] = {}
        for key in _COLUMN_SETTINGS:
            value = getattr(self, key)
            keys_by_name |= {
                name: f"pool.{key}" for name in (value if isinstance(value, list) else [value]) if name
            }
        return keys_by_name

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, name: str) -> str:
        try:
            return codecs.lookup(name).name
        except LookupError:
            raise ValueError(f"{name} is not an encoding. Try utf-8, cp1252 or utf-16.") from None


class CleanSettings(Section):
    benchmark_overlap: bool = True
    """Decontamination: reject traces whose question is a copy of one in `evaluate.benchmarks`."""
    near_duplicates: bool = False
    """Reject traces whose question and response are both nearly those of another trace, by MinHash."""
    near_duplicate_similarity: float = Field(default=0.8, ge=0.5, le=1)
    """Minimum Jaccard similarity of word 3-grams for two texts to be near duplicates."""
    match_gold: bool = False
    """Reject traces whose final answer is not the gold answer. Traces with no gold are kept."""
