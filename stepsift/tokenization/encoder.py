"""The one encoding of a conversation, shared by scoring, training and evaluation."""

import json
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding

from stepsift.errors import Rejection, StepsiftError
from stepsift.modeling.loading import silence_transformers
from stepsift.prompt import Prompt
from stepsift.settings.steps import ChatSettings
from stepsift.tokenization.alignment import find_first_tokens, map_boundaries, merge_empty_segments
from stepsift.tokenization.chat_template import ChatTemplate
from stepsift.tokenization.model_files import (
    get_config_path,
    get_generation_config_path,
    get_tokenizer_directory,
    list_tokenizer_files,
)
from stepsift.tokenization.special_tokens import RESERVED, SEPARATOR, AliasTokenizer
from stepsift.tokenization.vision import ImageEncoder, load_processor

if TYPE_CHECKING:
    from torch import Tensor

_BATCH_CHARACTERS = 250_000  # The tokenizer's output takes about 100 bytes per token.
_MAX_CHARACTERS_PER_TOKEN = 256
_NO_LIMIT = 2**31 - 1
_PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else image_token }}{% endfor %}{% endif %}"
    "{{ '\n' if add_generation_prompt or not loop.last }}{% endfor %}"
)
"""For a model without a chat template: the messages, separated by newlines."""


@dataclass(slots=True)
class Encoded:
    tokens: NDArray[np.int32]
    """The generation prompt with its image tokens, the response, and one end-of-turn token."""
    n_prompt: int
    images: list[str]
    char_ends: list[int]
    token_ends: list[int]
    """Where each segment ends, within the response."""


@dataclass(slots=True)
class _RenderedTrace:
    index: int
    prompt_text: str
    response_text: str
    boundaries: list[int]
    """Where in `response_text` each segment but the first begins."""
    char_ends: Sequence[int]
    images: list[str]


class Encoder:
    """Converts prompts and responses to the token ids of one model.

    Args:
        max_tokens: Longer conversations are rejected, as are those over the model's own limit.
        images: The directory of the images that prompts name.
        chat: The thinking mode and template arguments. By default the template's own apply, which in a trained
            model's directory are those that it was trained with.
    """

    def __init__(
        self,
        model_directory: Path,
        max_tokens: int | None = None,
        images: Path | None = None,
        chat: ChatSettings | None = None,
    ) -> None:
        self._model_directory = model_directory
        self._image_directory = images
        self._config, self.tokenizer = _load_config_and_tokenizer(model_directory)
        self._aliases = AliasTokenizer(self.tokenizer.backend_tokenizer)
        self._tokenize_prompt_ending = lru_cache(64)(self._aliases.tokenize)
        declared_stop_ids = self._read_stop_ids()
        self._original_source = self._read_template_source()
        self._template = ChatTemplate(
            self.tokenizer,
            self._aliases,
            self._original_source or self._build_plain_template(),
            chat or ChatSettings(),
            declared_stop_ids,
        )
        model_limit = getattr(self._config.get_text_config(), "max_position_embeddings", None)
        self.max_tokens: int = min(max_tokens or _NO_LIMIT, model_limit or _NO_LIMIT)
        self.opens_thinking = self._template.opens_thinking
        self.end_of_turn = self._template.end_of_turn
        self.stop_ids = list(dict.fromkeys([self.end_of_turn, *declared_stop_ids]))

    def encode(
        self, prompts: Sequence[Prompt], responses: Sequence[str], ends: Sequence[Sequence[int]] | None = None
    ) -> list[Encoded | Rejection]:
        """Encode each conversation. Its first `n_prompt` tokens are exactly those of `encode_prompt`.

        Args:
            prompts: Candidates that share one `Prompt` object have it rendered once.
            ends: The character offsets at which each response's segments end. By default it is one segment.
        """
        results: dict[int, Encoded | Rejection] = {}
        batches = self._render_batches(
            prompts, responses, ends or [[len(text)] for text in responses], results
        )
        # The tokenizer releases the GIL, so it works on one batch while the next is rendered.
        with ThreadPoolExecutor(1) as executor:
            jobs = (
                (
                    batch,
                    executor.submit(
                        self._aliases.encode, [trace.prompt_text + trace.response_text for trace in batch]
                    ),
                )
                for batch in batches
            )
            job = next(jobs, None)
            while job:
                (batch, future), job = job, next(jobs, None)
                for trace, encoding in zip(batch, future.result(), strict=True):
                    results[trace.index] = self._build_encoded(trace, encoding)
        return [results[index] for index in range(len(responses))]

    def encode_prompt(self, prompt: Prompt) -> list[int]:
        """Return the tokens that generation starts from. Raises `Rejection` if the model cannot take `prompt`."""
        tokens: list[int] = self._aliases.tokenize(self._render_prompt(prompt)).tolist()
        return tokens

    def decode_response(self, tokens: Sequence[int]) -> str:
        """Decode generated tokens, without the stop token, to text with any reasoning in think tags."""
        return self.normalize_response(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def normalize_response(self, text: str) -> str:
        """Convert the reasoning in generated text, which must keep its special tokens, to think tags."""
        return self._template.normalize_response(text)

    def image_inputs(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Return the processor's outputs, such as `pixel_values`, for the images of one conversation."""
        return self._image_encoder.build_inputs(names) if len(names) else {}

    def save(self, output_directory: Path) -> None:
        """Write the tokenizer, the processor and the chat template, whose defaults become this encoder's mode."""
        output_directory.mkdir(parents=True, exist_ok=True)
        for path in list_tokenizer_files(self._model_directory):
            shutil.copyfile(path, output_directory / path.name)
        if self._original_source and self._template.source != self._original_source:
            (output_directory / "chat_template.json").unlink(missing_ok=True)
            (output_directory / "chat_template.jinja").write_text(self._template.source, encoding="utf-8")

    def _render_batches(
        self,
        prompts: Sequence[Prompt],
        responses: Sequence[str],
        ends: Sequence[Sequence[int]],
        results: dict[int, Encoded | Rejection],
    ) -> Iterator[list[_RenderedTrace]]:
        """Yield the rendered traces in batches of bounded size, and put the rejections into `results`."""
        prompt_texts: dict[int, str] = {}
        batch: list[_RenderedTrace] = []
        batch_characters = 0
        for index, (prompt, response, char_ends) in enumerate(zip(prompts, responses, ends, strict=True)):
            try:
                if id(prompt) not in prompt_texts:
                    prompt_texts[id(prompt)] = self._render_prompt(prompt)
                prompt_text = prompt_texts[id(prompt)]
                length = len(prompt_text) + len(response)
                if length > self.max_tokens * _MAX_CHARACTERS_PER_TOKEN:
                    raise Rejection(
                        "too_long", f"{length:,} characters; the limit is {self.max_tokens:,} tokens."
                    )
                pieces = self._template.render_response(prompt, prompt_text, response)
            except Rejection as rejection:
                results[index] = rejection.with_traceback(None)
                continue
            response_text = "".join(piece.rendered for piece in pieces)
            boundaries = map_boundaries(char_ends[:-1], pieces)
            batch.append(
                _RenderedTrace(index, prompt_text, response_text, boundaries, char_ends, prompt.images)
            )
            batch_characters += length
            if batch_characters >= _BATCH_CHARACTERS:
                yield batch
                batch, batch_characters = [], 0
        yield batch

    def _build_encoded(self, trace: _RenderedTrace, encoding: Encoding) -> Encoded | Rejection:
        prefix, tokens = trace.prompt_text, self._aliases.get_ids(encoding)
        if (n_prompt := self._count_prompt_tokens(prefix, encoding, tokens)) is None:
            # The response changed the prompt's last tokens, which generation cannot do.
            prefix += SEPARATOR
            [encoding] = self._aliases.encode([prefix + trace.response_text])
            n_prompt = encoding.ids.index(self._aliases.separator_id)
            tokens = np.delete(self._aliases.get_ids(encoding), n_prompt)
        if len(tokens) > self.max_tokens:
            return Rejection("too_long", f"{len(tokens):,} tokens; the limit is {self.max_tokens:,}.")
        if n_prompt == 0:
            return Rejection("no_prompt", "The prompt has no token.")
        if (response_length := len(tokens) - n_prompt - 1) <= 0:
            return Rejection("no_response", "The response has no token.")
        offsets = [len(prefix) + boundary for boundary in trace.boundaries]
        response_start = len(encoding) - response_length - 1
        token_ends = [
            min(max(index - response_start, 0), response_length)
            for index in (*find_first_tokens(encoding, prefix + trace.response_text, offsets), len(encoding))
        ]
        return Encoded(tokens, n_prompt, trace.images, *merge_empty_segments(trace.char_ends, token_ends))

    def _count_prompt_tokens(
        self, prompt_text: str, encoding: Encoding, tokens: NDArray[np.int32]
    ) -> int | None:
        """Return the prompt's length if the conversation's `tokens` start with those of the prompt alone.

        No token spans a special token, so only the text from the prompt's last special token on is compared.
        """
        offset = max(prompt_text.rfind(RESERVED), 0)
        expected = self._tokenize_prompt_ending(prompt_text[offset:])
        if (start := encoding.char_to_token(offset) if offset else 0) is None:
            return None
        end: int = start + len(expected)
        return end if tokens[start:end].tobytes() == expected.tobytes() else None

    def _render_prompt(self, prompt: Prompt) -> str:
        """Render the generation prompt, with each image's placeholder expanded to its tokens."""
        if not (names := prompt.images):
            return self._template.render_prompt(prompt)
        placeholder = self._aliases.alias(self._image_encoder.processor.image_token)
        first, *pieces = self._template.render_prompt(prompt).split(placeholder)
        if len(pieces) != len(names):
            raise Rejection(
                "template_error", f"The chat template shows {len(pieces)} of {len(names)} images."
            )
        expansions = (self._aliases.alias(self._image_encoder.get_expansion(name)) for name in names)
        return first + "".join(image + piece for image, piece in zip(expansions, pieces, strict=True))

    @cached_property
    def _processor_directory(self) -> Path | None:
        if getattr(self._config, "vision_config", None) is None:
            return None
        paths = list_tokenizer_files(self._model_directory)
        return next((path.parent for path in paths if "processor" in path.name), None)

    @cached_property
    def _image_encoder(self) -> ImageEncoder:
        """Loaded for the first image, since many processors need libraries that a text pool does not."""
        if self._processor_directory is None:
            raise StepsiftError(
                "The data has images, but the model reads only text. "
                "Use a vision-language model, such as HuggingFaceTB/SmolVLM-256M-Instruct."
            )
        with _translate_load_errors("image processor", self._processor_directory):
            processor = load_processor(self._processor_directory, self._config, self.tokenizer)
        return ImageEncoder(processor, self._image_directory)

    def _read_template_source(self) -> str | None:
        """Return the chat template. A vision-language model may store it with its processor."""
        source = None
        if self._processor_directory is not None:
            from transformers import ProcessorMixin

            with _translate_load_errors("chat template", self._processor_directory):
                source = ProcessorMixin.get_processor_dict(self._processor_directory)[0].get("chat_template")
        source = source or self.tokenizer.chat_template
        return source.get("default") if isinstance(source, dict) else source

    def _build_plain_template(self) -> str:
        adds_bos = self.tokenizer.encode("Hi")[0] == self.tokenizer.bos_token_id
        return "{{ bos_token }}" * adds_bos + _PLAIN_TEMPLATE

    def _read_stop_ids(self) -> list[int]:
        path = get_generation_config_path(self._model_directory)
        configured = json.loads(path.read_bytes()).get("eos_token_id") if path.exists() else None
        token_ids = [
            self.tokenizer.eos_token_id,
            *(configured if isinstance(configured, list) else [configured]),
        ]
        # A generation config may name a row of the head that the tokenizer lacks.
        return [token_id for token_id in token_ids if token_id is not None and token_id < len(self.tokenizer)]


@contextmanager
def _translate_load_errors(component: str, directory: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise StepsiftError(f"Cannot load the {component} in {directory}: {reason}") from error


def _load_config_and_tokenizer(model_directory: Path) -> tuple[Any, Any]:
    from transformers import AutoConfig, AutoTokenizer

    silence_transformers()
    directory = get_tokenizer_directory(model_directory)
    with _translate_load_errors("tokenizer or configuration", directory):
        config = AutoConfig.from_pretrained(get_config_path(model_directory).parent, trust_remote_code=False)
        if (directory / "tekken.json").exists() and not any(directory.glob("tokenizer*")):
            # AutoTokenizer would name no special token, or need mistral-common, which gives no offsets.
            from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

            tokenizer: Any = convert_tekken_tokenizer(str(directory / "tekken.json"))
            tokenizer.add_bos_token = True
        else:
            tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer.encode("Hi", add_special_tokens=False):
        raise StepsiftError(
            f"{directory} has no tokenizer that gives character offsets. Add its tokenizer.json."
        )
    return config, tokenizer
