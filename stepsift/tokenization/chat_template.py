"""Rendering a trace as the model's generation prompt, followed by what the model should generate.

The prompt is always the template's generation prompt. The response is laid out after it in the template's own
markup, since a template that renders a finished conversation may drop the reasoning or change the prompt.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import count
from os.path import commonprefix
from typing import Any

from stepsift.errors import Rejection, StepsiftError
from stepsift.prompt import Message, Prompt
from stepsift.settings.steps import ChatSettings
from stepsift.tokenization.alignment import RenderedPiece
from stepsift.tokenization.completeness import require_complete_rendering
from stepsift.tokenization.jinja_template import PROBE_QUESTION, QUESTION_PLACEHOLDER, JinjaTemplate
from stepsift.tokenization.markup import (
    PROBE_CALL,
    PROBE_REPLY,
    REASONING_PLACEHOLDER,
    REPLY_PLACEHOLDER,
    MessageFormat,
    ReasoningMarkup,
)
from stepsift.tokenization.responses import THINK_END, THINK_START, parse_response
from stepsift.tokenization.special_tokens import RESERVED, AliasTokenizer

_PLACEHOLDER = re.compile(f"{REASONING_PLACEHOLDER}|{REPLY_PLACEHOLDER}")


class ChatTemplate:
    """A chat template in one thinking mode. In the text that it renders, special tokens are aliases.

    Args:
        stop_ids: The tokens at which the model's own files say that generation stops.
    """

    def __init__(
        self,
        tokenizer: Any,
        aliases: AliasTokenizer,
        source: str,
        chat: ChatSettings,
        stop_ids: Sequence[int],
    ) -> None:
        self._tokenizer = tokenizer
        self._aliases = aliases
        self._template, thinking_template = JinjaTemplate(tokenizer, source).configure(chat)
        self.source = self._template.source
        """The template with the mode and the arguments as its defaults."""
        self._is_thinking_disabled = thinking_template is not self._template
        self._markup = ReasoningMarkup.from_template(thinking_template)
        self._message_format = MessageFormat.from_template(self._template, self._markup)
        try:
            self._probe_prompt = self._template.render([PROBE_QUESTION], generation=True)
            rendered = self._template.render([PROBE_QUESTION, PROBE_REPLY])
        except Rejection as error:
            raise StepsiftError(
                f"The model's chat template fails on a plain question: {error.detail} "
                "Check the template and chat.template_arguments."
            ) from error
        self._before_reply, _, self._after_reply = rendered.partition(REPLY_PLACEHOLDER)
        self._opening, self._closing = (
            (aliases.alias(self._markup.opening), aliases.alias(self._markup.closing))
            if self._markup
            else ("", "")
        )
        self._reply_prefix = ""
        if self._before_reply.startswith(self._probe_prompt) and REPLY_PLACEHOLDER in rendered:
            self._reply_prefix = self._before_reply.removeprefix(self._probe_prompt)
        self.opens_thinking = self._ends_with(aliases.alias(self._probe_prompt), self._opening)
        self._aliased_reply_prefix = "" if self.opens_thinking else aliases.alias(self._reply_prefix)
        self._question_frame = self._find_question_frame()
        self.end_of_turn, self._turn_ending = self._find_turn_ending(stop_ids)
        self._stop_aliases = [self._get_token_alias(token_id) for token_id in (self.end_of_turn, *stop_ids)]
        self._trim_reply_edges = lru_cache(256)(self._render_reply_edges)

    def render_prompt(self, prompt: Prompt) -> str:
        """Render the text that generation starts from. Raises `Rejection` if the template fails or drops text."""
        # Rendering costs a third as much as tokenizing, so the most common kind of prompt skips it.
        if self._question_frame and (question := _get_plain_question(prompt)):
            return question.join(self._question_frame)
        return self._render_conversation(prompt)

    def render_response(self, prompt: Prompt, prompt_text: str, response: str) -> list[RenderedPiece]:
        """Render what follows `prompt_text`, through the token that ends the turn.

        Returns:
            Pieces whose sources concatenate to `response`.

        Raises:
            Rejection: The template cannot express the response in this mode.
        """
        _require_unreserved(response)
        reasoning, reply, calls = parse_response(
            response,
            reasoning=self._markup is not None,
            tool_calls=self._message_format.argument_type is not None,
        )
        has_reasoning = bool(reasoning and response[reasoning])
        layout = self._build_layout(prompt_text, has_reasoning)
        if reply is None:
            layout = layout.removesuffix(self._closing + REPLY_PLACEHOLDER).removesuffix(REPLY_PLACEHOLDER)
            layout += self._turn_ending
        elif calls:
            layout = self._add_tool_calls(layout, prompt, bool(response[reply]), calls)
        elif reasoning is None and response[reply] != response and response[reply]:
            leading, trailing = self._trim_reply_edges(response[: reply.start], response[reply.stop :])
            layout = (
                layout.replace(REPLY_PLACEHOLDER, leading + REPLY_PLACEHOLDER + trailing) + self._turn_ending
            )
        else:
            layout += self._turn_ending

        *markups, ending = _PLACEHOLDER.split(layout)
        spans = [span for span in (reasoning if has_reasoning else None, reply) if span]
        pieces, offset = [], 0
        for markup, span in zip(markups, spans, strict=True):
            pieces += [
                RenderedPiece(response[offset : span.start], markup),
                RenderedPiece(text := response[span], text),
            ]
            offset = span.stop
        return [*pieces, RenderedPiece(response[offset:], ending)]

    def normalize_response(self, text: str) -> str:
        """Convert text that was generated after a question from the model's markup to think tags."""
        end_token = self._tokenizer.convert_ids_to_tokens(self.end_of_turn)
        if end_token in self._after_reply:
            text = text.removesuffix(self._after_reply.partition(end_token)[0])
        if self._markup:
            opening = "" if self.opens_thinking else self._markup.opening
            if match := re.match(_build_flexible_pattern(opening), text):
                reasoning, *reply = re.split(
                    _build_flexible_pattern(self._markup.closing), text[match.end() :], maxsplit=1
                )
                if not reply:
                    return f"{THINK_START}\n{reasoning}"
                return f"{THINK_START}\n{reasoning}\n{THINK_END}\n\n{reply[0]}" if reasoning else reply[0]
        return text.removeprefix(self._reply_prefix)

    def _build_layout(self, prompt_text: str, has_reasoning: bool) -> str:
        """Return the text from the prompt's end to the reply's end, with placeholders for the content."""
        is_closed = self._ends_with(prompt_text, self._closing)
        if has_reasoning and (self._is_thinking_disabled or is_closed):
            raise Rejection(
                "thinking_disabled",
                "The trace has reasoning, but thinking is disabled by chat.thinking, by chat.template_arguments "
                "or by the prompt.",
            )
        reasoning = REASONING_PLACEHOLDER if has_reasoning else ""
        if self._ends_with(prompt_text, self._opening):
            whitespace = self._opening[len(self._opening.rstrip()) :]
            opening = "" if prompt_text[-1].isspace() else whitespace
            return opening + reasoning + self._closing + REPLY_PLACEHOLDER
        if has_reasoning:
            return self._opening + reasoning + self._closing + REPLY_PLACEHOLDER
        return self._aliased_reply_prefix + REPLY_PLACEHOLDER

    def _add_tool_calls(
        self, layout: str, prompt: Prompt, has_reply: bool, calls: list[dict[str, Any]]
    ) -> str:
        """Extend `layout` by the tool calls as the template renders them, and by the token that ends the turn."""
        has_reasoning = REASONING_PLACEHOLDER in layout
        earlier_messages = self._message_format.structure_messages(prompt.messages)
        call_numbers = count(sum(len(message.get("tool_calls", ())) for message in earlier_messages))
        turn = self._message_format.build_assistant_message(
            REASONING_PLACEHOLDER * has_reasoning,
            REPLY_PLACEHOLDER * has_reply,
            self._aliases.escape(calls),
            call_numbers,
        )
        rendered = self._template.render([PROBE_QUESTION, turn]).rstrip()
        require_complete_rendering(self._template, [PROBE_QUESTION, turn], None, generation=False)
        lead = layout.removesuffix(REPLY_PLACEHOLDER)
        if has_reasoning and REASONING_PLACEHOLDER in rendered:
            rest = rendered.partition(REASONING_PLACEHOLDER)[2]
            layout = (
                layout.partition(REASONING_PLACEHOLDER)[0] + REASONING_PLACEHOLDER + self._aliases.alias(rest)
            )
        elif rendered.startswith(self._before_reply):
            layout = lead + self._aliases.alias(rendered.removeprefix(self._before_reply))
        elif rendered.startswith(self._probe_prompt) and not has_reasoning:
            layout = self._aliases.alias(rendered.removeprefix(self._probe_prompt))
        else:
            raise Rejection(
                "template_error", "The chat template's tool calls do not follow its generation prompt."
            )
        if not has_reply:  # An empty reply separates the reasoning's markup from the calls.
            offset = len(commonprefix([lead, layout]))  # noqa: RUF071  These are not paths.
            layout = layout[:offset] + REPLY_PLACEHOLDER + layout[offset:]
        expected = [REASONING_PLACEHOLDER] * has_reasoning + [REPLY_PLACEHOLDER]
        if _PLACEHOLDER.findall(layout) != expected:
            raise Rejection(
                "template_error", "The chat template repeats or reorders the text beside a tool call."
            )

        start = layout.index(REPLY_PLACEHOLDER)
        for stop_alias in self._stop_aliases:
            if (offset := layout.rfind(stop_alias, start)) >= 0:
                return layout[:offset] + stop_alias
        return layout + self._find_call_ending()

    def _find_call_ending(self) -> str:
        """Return the stop token that the template writes between a tool call and its result, as GLM's does."""
        turn = self._message_format.build_assistant_message("", "", [PROBE_CALL], count())
        result: Message = {
            "role": "tool",
            "name": PROBE_CALL["name"],
            "tool_call_id": "call00000",
            "content": "x",
        }
        call, answered = (self._template.try_render([PROBE_QUESTION, turn, *rest]) for rest in ([], [result]))
        following = self._aliases.alias(answered.removeprefix(call.rstrip())).lstrip()
        return next(filter(following.startswith, self._stop_aliases), self._turn_ending)

    def _render_conversation(self, prompt: Prompt) -> str:
        _require_unreserved(prompt.to_json())
        messages = self._aliases.escape(self._message_format.structure_messages(prompt.messages))
        rendered = self._template.render(messages, self._aliases.escape(prompt.tools), generation=True)
        require_complete_rendering(self._template, messages, prompt.tools, generation=True)
        return self._aliases.alias(rendered)

    def _render_reply_edges(self, leading: str, trailing: str) -> tuple[str, str]:
        """Return what the template keeps of the whitespace around a reply."""
        turn = PROBE_REPLY | {"content": leading + REPLY_PLACEHOLDER + trailing}
        before, _, after = self._template.try_render([PROBE_QUESTION, turn]).partition(REPLY_PLACEHOLDER)
        edges = before.removeprefix(self._before_reply), after.removesuffix(self._after_reply)
        return (leading, trailing) if "".join(edges).strip() else edges

    def _find_question_frame(self) -> tuple[str, str] | None:
        """Return the text before and after a lone question, if the template copies every question unchanged.

        The probe question contains the template's source, and so every string that the template searches for.
        """
        before, placeholder, after = self._aliases.alias(self._probe_prompt).partition(QUESTION_PLACEHOLDER)
        question = f"{QUESTION_PLACEHOLDER} {self.source} \"'\\&é\t  \r\n\n\n{QUESTION_PLACEHOLDER}"
        rendered = self._template.try_render(
            [{"role": "user", "content": self._aliases.escape(question)}], generation=True
        )
        return (
            (before, after)
            if placeholder and self._aliases.alias(rendered) == before + question + after
            else None
        )

    def _find_turn_ending(self, stop_ids: Sequence[int]) -> tuple[int, str]:
        """Return the token that ends a reply, and the text from the reply's end through that token."""
        ending = self._aliases.alias(self._after_reply)
        for token_id, end in self._list_added_tokens(ending):
            # A token that also closes the reasoning would stop generation before the reply.
            if self._get_token_alias(token_id) not in self._closing:
                return token_id, ending[:end]
        # GLM's turns have no closing token: the model stops by starting the user's next turn.
        continued = self._template.try_render([PROBE_QUESTION, PROBE_REPLY, PROBE_QUESTION], generation=True)
        ending = self._aliases.alias(
            continued.partition(REPLY_PLACEHOLDER)[2].partition(QUESTION_PLACEHOLDER)[0]
        )
        for token_id, end in self._list_added_tokens(ending)[:1]:
            if token_id in stop_ids:
                return token_id, ending[:end]
        if not stop_ids:
            raise StepsiftError("The model has no end-of-turn token. Give its tokenizer an eos_token.")
        return stop_ids[0], self._get_token_alias(stop_ids[0])

    def _list_added_tokens(self, text: str) -> list[tuple[int, int]]:
        """List the id and the end offset of each added token in `text` that is not whitespace."""
        added_tokens = self._tokenizer.added_tokens_decoder
        [encoding] = self._aliases.encode([text])
        return [
            (token_id, end)
            for token_id, (_, end) in zip(
                self._aliases.get_ids(encoding).tolist(), encoding.offsets, strict=True
            )
            if token_id in added_tokens and not added_tokens[token_id].content.isspace()
        ]

    def _get_token_alias(self, token_id: int) -> str:
        return self._aliases.alias(self._tokenizer.convert_ids_to_tokens(token_id))

    @staticmethod
    def _ends_with(text: str, markup: str) -> bool:
        return bool(markup.strip()) and text.rstrip().endswith(markup.strip())


def _get_plain_question(prompt: Prompt) -> str | None:
    """Return the question if it is the whole prompt, and has nothing at its ends for a template to trim or test."""
    question = prompt.question
    is_alone = not prompt.tools and prompt.messages == [{"role": "user", "content": question}]
    is_plain = question == question.strip() and not question.startswith("<") and RESERVED not in question
    return question if is_alone and is_plain else None


def _build_flexible_pattern(markup: str) -> str:
    """Build a regular expression that matches `markup` with any whitespace around and inside it."""
    return r"(?<!\s)\s*+" + "".join(rf"{re.escape(word)}\s*+" for word in markup.split())


def _require_unreserved(text: str) -> None:
    if RESERVED in text:
        raise Rejection("reserved_text", "The text holds the noncharacters U+FDD0 U+10FFFE.")
