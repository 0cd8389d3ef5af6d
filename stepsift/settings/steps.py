"""Settings of the validate stage: step segmentation, the chat template and the rejection limit."""

from typing import Literal

from pydantic import Field, JsonValue, field_validator

from stepsift.settings.section import Section

SplitMode = Literal["auto", "paragraph", "line", "sentence", "marker", "aslec"]

_RESERVED_TEMPLATE_ARGUMENTS = ("messages", "tools", "add_generation_prompt")


class StepSettings(Section):
    split: SplitMode = "auto"
    """How a response is split into steps: auto, paragraph, line, sentence, marker or aslec."""


class ChatSettings(Section):
    thinking: bool | None = None
    """The chat template's thinking mode, if it has one. Null enables it if any trace has reasoning."""
    template_arguments: dict[str, JsonValue] = Field(default={})
    """Variables for the chat template, such as {reasoning_effort: high}."""

    @field_validator("template_arguments")
    @classmethod
    def _check_argument_names(cls, arguments: dict[str, JsonValue]) -> dict[str, JsonValue]:
        for name in arguments:
            if not (name.isascii() and name.isidentifier()) or name in _RESERVED_TEMPLATE_ARGUMENTS:
                raise ValueError(f"{name!r} cannot be set as a template variable.")
        return arguments


class ValidateSettings(Section):
    max_rejected_share: float = Field(default=0.5, ge=0, le=1)
    """Fail if a larger fraction of the traces is invalid. Duplicates and held-out questions do not count."""
