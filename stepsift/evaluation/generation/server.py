"""Generation through an OpenAI-compatible server that is started for one model."""

import base64
import io
import json
import logging
import socket
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx

from stepsift.errors import StepsiftError, TransientError
from stepsift.evaluation.commands import RunningCommand, start_command
from stepsift.evaluation.generation.request import Completion, Request
from stepsift.settings.evaluation import EvaluateSettings
from stepsift.tokenization.encoder import Encoder
from stepsift.tokenization.vision import open_image

logger = logging.getLogger(__name__)

_HOST = "127.0.0.1"
_START_TIMEOUT_SECONDS = 1800
_RETRY_DELAYS_SECONDS = (0, 1, 4, 16)
_MAX_RETOKENIZED_FRACTION = 0.05
# llama.cpp answers with this error if the model generates invalid UTF-8.
_INVALID_TEXT_ERROR = "Failed to parse input at pos"


def generate_with_server(
    settings: EvaluateSettings,
    model_directory: Path,
    encoder: Encoder,
    requests: Sequence[Request],
    image_directory: Path,
) -> Iterator[Completion]:
    """Start the server, yield completions as they finish, and stop the server.

    A request whose prompt fills the server's context gets no completion.
    """
    if not requests:
        return
    assert settings.server_command is not None
    retokenized = []
    # The server stops before the threads are joined, which ends the requests that are still running.
    with (
        ThreadPoolExecutor(settings.server_requests) as executor,
        start_server(settings.server_command, model_directory) as connection,
    ):
        client = _Client(connection, model_directory, encoder, image_directory)
        if any(client.get_token_limit(request) < request.max_new_tokens for request in requests):
            logger.warning(f"The server's context of {client.context_length:,} tokens lowers max_new_tokens.")
        try:
            futures = [
                executor.submit(client.complete, request, client.build_body(request))
                for request in requests
                if client.get_token_limit(request) > 0
            ]
            for future in as_completed(futures):
                completion, has_training_prompt = future.result()
                if has_training_prompt:
                    yield completion
                    continue
                retokenized.append(completion)
                if len(retokenized) > _MAX_RETOKENIZED_FRACTION * len(requests):
                    raise StepsiftError(
                        "The server of evaluate.server_command counts other prompt tokens than training did. "
                        "Give it the model's own tokenizer and chat template, or generate locally."
                    )
        finally:
            executor.shutdown(wait=False, cancel_futures=True)
    if retokenized:
        logger.warning(f"The server tokenized {len(retokenized):,} prompts differently from training.")
    yield from retokenized


class _Client:
    """Sends requests with the fields that the server's implementation needs. Other fields may be refused."""

    def __init__(
        self, connection: httpx.Client, model_directory: Path, encoder: Encoder, image_directory: Path
    ) -> None:
        self._connection = connection
        self._encoder = encoder
        self._image_directory = image_directory
        listing = connection.get("models")
        models = listing.json().get("data", []) if listing.is_success else []
        model_card = models[0] if len(models) == 1 else {}
        self._model_name = model_card.get("id", str(model_directory.resolve()))
        self._implementation = model_card.get("owned_by")
        self._stop_texts = [encoder.tokenizer.decode([token]) for token in encoder.stop_ids]
        self._added_tokens = list(encoder.tokenizer.get_added_vocab())
        self.context_length: int = (
            model_card.get("max_model_len")
            or (model_card.get("meta") or {}).get("n_ctx")
            or encoder.max_tokens
        )

    def get_token_limit(self, request: Request) -> int:
        return min(request.max_new_tokens, self.context_length - len(request.prompt_tokens))

    def build_body(self, request: Request) -> dict[str, Any]:
        """Build a body that overrides the model's sampling defaults, and keeps the reasoning's special tokens."""
        body: dict[str, Any] = {
            "model": self._model_name,
            "prompt": list(request.prompt_tokens),
            "max_tokens": self.get_token_limit(request),
            "temperature": request.temperature,
            "top_p": request.top_p,
            "seed": request.seed,
        }
        match self._implementation:
            case "vllm" | "sglang":
                body |= {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
                body |= {"skip_special_tokens": False, "stop_token_ids": self._encoder.stop_ids}
            case "llamacpp":
                body |= {"top_k": 0, "min_p": 0.0, "repeat_penalty": 1.0}
                body |= {"preserved_tokens": self._added_tokens, "stop": self._stop_texts}
            case _:
                # `transformers serve` takes only text, and stays greedy at any temperature without `do_sample`.
                config = {"do_sample": request.temperature > 0, "top_k": 0, "repetition_penalty": 1.0}
                body["generation_config"] = json.dumps(config | {"eos_token_id": self._encoder.stop_ids})
                body["prompt"] = self._decode_prompt(request.prompt_tokens)
        if request.prompt.images:
            del body["prompt"]
        return body

    def complete(self, request: Request, body: dict[str, Any]) -> tuple[Completion, bool]:
        """Return the completion, and whether the server counted as many prompt tokens as training did."""
        if request.prompt.images:  # Only the chat endpoint takes images.
            reply = self._post("chat/completions", body | self._build_chat_fields(request))
        else:
            reply = self._post("completions", body)
        if reply is None:
            return Completion(request.key, "", 0, finished=False), True
        choice, usage = reply["choices"][0], reply["usage"]
        finished = choice["finish_reason"] != "length"
        text = choice["text"] if "text" in choice else _join_message(choice["message"])
        for stop_text in self._stop_texts:
            text = text.removesuffix(stop_text)
        # Without its special tokens, finished reasoning could look unclosed.
        if "text" in choice and self._implementation in ("vllm", "sglang", "llamacpp"):
            text = self._encoder.normalize_response(text)
        # Servers count the stop token.
        completion = Completion(request.key, text, usage["completion_tokens"] - finished, finished)
        return completion, usage["prompt_tokens"] == len(request.prompt_tokens)

    def _decode_prompt(self, tokens: tuple[int, ...]) -> str:
        """Return the text that the server's tokenizer turns into `tokens`, given that it may add a BOS token."""
        tokenizer = self._encoder.tokenizer
        prefix = tuple(tokenizer("")["input_ids"])
        start = len(prefix) if tokens[: len(prefix)] == prefix else 0
        return tokenizer.decode(list(tokens[start:]), clean_up_tokenization_spaces=False)

    def _build_chat_fields(self, request: Request) -> dict[str, Any]:
        messages = [
            message
            if isinstance(message["content"], str)
            else message | {"content": list(map(self._inline_image, message["content"]))}
            for message in request.prompt.messages
        ]
        return {"messages": messages} | ({"tools": request.prompt.tools} if request.prompt.tools else {})

    def _inline_image(self, part: dict[str, Any]) -> dict[str, Any]:
        if part["type"] != "image":
            return part
        png = io.BytesIO()
        open_image(self._image_directory / part["image"]).save(png, "PNG")
        url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}

    def _post(self, endpoint: str, body: dict[str, Any]) -> Any:
        """Return the server's reply. None means that the generation is not text. Transient errors are retried."""
        for delay_seconds in _RETRY_DELAYS_SECONDS:
            time.sleep(delay_seconds)
            if self._connection.is_closed:
                break
            try:
                response = self._connection.post(endpoint, json=body)
            except httpx.TransportError as error:
                failure = repr(error)
                continue
            failure = f"HTTP {response.status_code}: {response.text[:500]}"
            if response.is_server_error and _INVALID_TEXT_ERROR in response.text:
                return None
            if response.is_success:
                reply = response.json()
                if (finish_reason := reply["choices"][0]["finish_reason"]) in (
                    "stop",
                    "length",
                    "tool_calls",
                ):
                    return reply
                failure = f"finish_reason is {finish_reason}"
            elif response.is_client_error and response.status_code != httpx.codes.TOO_MANY_REQUESTS:
                raise StepsiftError(f"The generation server refused a request ({failure}).")
        else:
            raise TransientError(f"The generation server failed ({failure}). Finished generations are saved.")
        raise TransientError("The generation server was stopped.")


def _join_message(message: dict[str, Any]) -> str:
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    return (f"<think>{reasoning}</think>" if reasoning else "") + (message.get("content") or "")


@contextmanager
def start_server(command: str, model_directory: Path) -> Iterator[httpx.Client]:
    """Run `command` on a free loopback port, and yield a connection to it once it is ready."""
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    logger.info(f"Starting the generation server on {_HOST}:{port}.")
    values = {"host": _HOST, "port": port, "model": model_directory.resolve()}
    with (
        httpx.Client(
            base_url=f"http://{_HOST}:{port}/v1/",
            timeout=None,
            limits=httpx.Limits(max_connections=None),
            trust_env=False,  # A proxy from the environment must not receive loopback requests.
        ) as connection,
        start_command("evaluate.server_command", command, **values) as server,
    ):
        _wait_until_ready(connection, server)
        yield connection


def _wait_until_ready(connection: httpx.Client, server: RunningCommand) -> None:
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while server.process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if connection.get("models", timeout=10).status_code != httpx.codes.SERVICE_UNAVAILABLE:
                return
        time.sleep(0.1)
    raise StepsiftError(
        f"evaluate.server_command did not start. Its output ended with:\n{server.read_log_tail()}"
    )
