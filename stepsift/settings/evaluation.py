"""Settings for evaluating models on benchmarks."""

import shlex
from typing import ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from stepsift.settings.section import Section


class EvaluateSettings(Section):
    EXECUTION_FIELDS: ClassVar[frozenset[str]] = frozenset({"processes", "server_requests"})

    benchmarks: list[str] = Field(default=[])
    """Files of questions with gold answers."""
    max_questions: PositiveInt | None = None
    """Evaluate on a fixed random sample of this many questions of each benchmark. Null means all."""
    instruction: str = ""
    """Text added after each benchmark question, such as a request to box the answer."""
    max_new_tokens: PositiveInt | None = None
    """A generation of this length is truncated and counts as wrong. Null derives it from the pool's lengths."""
    samples: NonNegativeInt = 0
    """The k of mean@k and pass@k: answers sampled for each question, besides the greedy one."""
    temperature: PositiveFloat = 0.6
    """Temperature of the sampled answers."""
    top_p: float = Field(default=0.95, gt=0, le=1)
    """Nucleus of the sampled answers."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Precision of local generation. auto is bfloat16 where the hardware is fast at it."""
    processes: PositiveInt | None = None
    """Processes for local generation, each with a copy of the model. Null means one a GPU, or one on a CPU."""
    grader: str | None = None
    """Your function that grades a generation, as FILE.py:function or module:function. Null uses the built-in one."""
    server_command: str | None = None
    """Starts an OpenAI-compatible server to generate with: vllm serve {model} --host {host} --port {port}."""
    server_requests: PositiveInt = 64
    """The number of concurrent requests to the server."""
    harness_command: str | None = None
    """Runs an external harness, such as lm_eval, that evaluates {model} and writes per-question results to {output}."""
    harness_metric: str | None = None
    """The per-question metric to read from lm_eval, as METRIC or METRIC,FILTER. Null means each task's first."""

    @property
    def grader_file(self) -> str | None:
        """The file that `grader` names, or None if it is unset or names a module."""
        source = (self.grader or "").rpartition(":")[0]
        return source if source.endswith(".py") else None

    @field_validator("grader")
    @classmethod
    def _validate_grader(cls, grader: str | None) -> str | None:
        if grader is not None:
            source, _, function_name = grader.rpartition(":")
            if not source or not function_name.isidentifier():
                raise ValueError("expected FILE.py:function or module:function")
        return grader

    @field_validator("server_command")
    @classmethod
    def _validate_server_command(cls, command: str | None) -> str | None:
        # Most servers listen on every interface by default.
        host = [] if "127.0.0.1" in (command or "") else ["{host}"]
        example = "vllm serve {model} --host {host} --port {port}"
        return _require_placeholders(command, ["{model}", "{port}", *host], example)

    @field_validator("harness_command")
    @classmethod
    def _validate_harness_command(cls, command: str | None) -> str | None:
        example = "lm_eval --model_args pretrained={model} --tasks gsm8k --log_samples --output_path {output}"
        return _require_placeholders(command, ["{model}", "{output}"], example)


def _require_placeholders(command: str | None, placeholders: list[str], example: str) -> str | None:
    if command is not None:
        shlex.split(command)  # Raises ValueError for an unclosed quotation.
        if missing := [placeholder for placeholder in placeholders if placeholder not in command]:
            raise ValueError(f"the command lacks {' and '.join(missing)}. For example: {example}")
    return command
