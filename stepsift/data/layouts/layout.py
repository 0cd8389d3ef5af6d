"""The description of which columns of a record hold what. It is stored in `sources.json`."""

from functools import cached_property
from typing import Literal

from pydantic import BaseModel

from stepsift.data.values import Column


class Response(BaseModel):
    """The columns of one candidate, or of a list of candidates."""

    column: Column
    reasoning: Column | None = None
    steps: bool = False
    """Whether a list in `column` is the steps of one response rather than several responses."""
    reply: Column | None = None
    """The text that follows the steps."""
    many: bool = False
    """Whether a string in `column` is a serialized list of candidates."""
    teacher: str | None = None
    truncation: list[Column] = []
    """Columns such as `finish_reason`. A candidate is truncated if any of them says so."""
    companions: list[Column] = []
    """Columns that an export removes together with a candidate. Lists among them have one item a candidate."""


class GoldFormat(BaseModel):
    """How to decode the values of a gold column."""

    option_reference: Literal["text", "index0", "index1"] = "text"
    """Whether an integer is an option's text, or its index from 0 or from 1."""
    decimal_comma: bool = False
    serialized_lists: bool = False
    """Whether strings are serialized lists."""
    python_literals: bool = False
    """Whether the values are Python literals, among which `None` is an answer and not a placeholder."""


class Layout(BaseModel):
    """The columns of all records with the same keys in one file."""

    name: str = "questions"
    question: list[Column] = []
    """Texts that are joined into the question, or one conversation."""
    conversation: Column | None = None
    """A conversation that includes the response."""
    responses: list[Response] = []
    system: Column | None = None
    system_in_question: bool = False
    """Whether system prompts distinguish the file's questions, and so belong to `question_id`."""
    question_id: Column | None = None
    history: Column | None = None
    tools: Column | None = None
    options: Column | None = None
    """All options in one cell."""
    option_columns: list[Column] = []
    """One column for each option."""
    shuffle_options: bool = False
    """Whether the first of `option_columns` is always the right option."""
    images: list[Column] = []
    media: list[Column] = []
    """Video and audio, which are not supported."""
    gold: list[Column] = []
    """The first of these that is not blank in a record holds its gold."""
    gold_format: GoldFormat = GoldFormat()
    label: Column | None = None
    """A preference label, which is false for a negative example."""
    truncation: list[Column] = []
    """As `Response.truncation`, for the last assistant turn of `conversation`."""
    teacher: Column | None = None

    @cached_property
    def prompt_keys(self) -> list[str]:
        """The top-level keys whose values determine the prompt and `question_id`, apart from `conversation`."""
        columns = [*self.question, *self.option_columns, *self.images, *self.media]
        optional_columns = (self.system, self.question_id, self.history, self.tools, self.options)
        return [column[0] for column in (*columns, *optional_columns) if column]
