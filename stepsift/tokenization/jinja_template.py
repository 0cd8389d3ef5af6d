"""Running a model's Jinja chat template, with the thinking mode and template arguments as its defaults."""

import re
from collections.abc import Mapping
from datetime import date
from typing import Any

from jinja2 import TemplateError

from stepsift.errors import Rejection
from stepsift.prompt import Message
from stepsift.settings.steps import ChatSettings

QUESTION_PLACEHOLDER = "StepsiftQuestion7f3a9c"
PROBE_QUESTION: Message = {"role": "user", "content": QUESTION_PLACEHOLDER}

_THINKING_SWITCHES = (
    ("enable_thinking", False, True),
    ("thinking", False, True),
    ("reasoning_effort", "none", "high"),
)
"""The variables by which templates switch thinking, each with its value for off and for on."""
# Some templates print the current date, which would change every token id, and so every cache key, overnight.
_CURRENT_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DATE = date(2025, 1, 1)


class JinjaTemplate:
    """A chat template's source and the tokenizer whose special tokens it refers to."""

    def __init__(self, tokenizer: Any, source: str) -> None:
        self.source = source
        self._tokenizer = tokenizer
        self._dated_source = _CURRENT_DATE.sub(lambda call: repr(_FIXED_DATE.strftime(call[2])), source)
        self._requires_parts = False  # Some vision-language templates read only lists of content parts.
        self._requires_parts = QUESTION_PLACEHOLDER not in self.try_render([PROBE_QUESTION], generation=True)

    def render(self, messages: list[Message], tools: Any = None, *, generation: bool = False) -> str:
        """Render a conversation, followed by the generation prompt if `generation` is set.

        Raises:
            Rejection: The template raises an error for this conversation.
        """
        if self._requires_parts:
            messages = [message | {"content": get_content_parts(message)} for message in messages]
        try:
            rendered: str = self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self._dated_source,
                add_generation_prompt=generation,
                tokenize=False,
            )
        except (TemplateError, TypeError, ValueError, AttributeError, LookupError) as error:
            raise Rejection("template_error", str(error)) from error
        return rendered

    def try_render(self, messages: list[Message], tools: Any = None, *, generation: bool = False) -> str:
        """Render like `render`, but return an empty string if the template raises an error."""
        try:
            return self.render(messages, tools, generation=generation)
        except Rejection:
            return ""

    def with_defaults(self, variables: Mapping[str, Any]) -> JinjaTemplate:
        """Return this template with defaults for `variables`, which any program that loads its source applies."""
        assignments = "".join(
            f"{{%- if {name} is not defined %}}{{%- set {name} = {value!r} %}}{{%- endif %}}\n"
            for name, value in variables.items()
        )
        return JinjaTemplate(self._tokenizer, assignments + self.source) if variables else self

    def configure(self, chat: ChatSettings) -> tuple[JinjaTemplate, JinjaTemplate]:
        """Return the template in the mode of `chat`, and in thinking mode.

        They are the same object if thinking is on or the template has no switch for it. An explicit
        template argument takes precedence over `chat.thinking`, and a null `thinking` keeps the default mode.
        """
        for name, off_value, on_value in _THINKING_SWITCHES:
            # A string value is valid only if the template names it.
            if name not in self.source or (
                isinstance(off_value, str) and not re.search(f"""["']{off_value}["']""", self.source)
            ):
                continue
            disabled, enabled = (
                self.with_defaults(chat.template_arguments | {name: value}) for value in (off_value, on_value)
            )
            disabled_prompt, enabled_prompt = disabled._render_probe(), enabled._render_probe()
            if not disabled_prompt or not enabled_prompt or disabled_prompt == enabled_prompt:
                continue
            if chat.thinking is not None and name not in chat.template_arguments:
                return enabled if chat.thinking else disabled, enabled
            configured = self.with_defaults(chat.template_arguments)
            return configured, enabled if configured._render_probe() == disabled_prompt else configured
        configured = self.with_defaults(chat.template_arguments)
        return configured, configured

    def _render_probe(self) -> str:
        return self.try_render([PROBE_QUESTION], generation=True)


def get_content_parts(message: Message) -> list[dict[str, Any]]:
    """Return the content of `message` as a list of text and image parts."""
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
