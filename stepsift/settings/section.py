"""The base class of the sections of params.yaml."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """A field's one-line docstring becomes its comment in params.yaml and its row in the settings reference."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
    )
