"""Predicting a training's peak memory and work, and choosing its pack size and activation checkpointing."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import psutil
import pyarrow.compute as pc
import torch

from stepsift.artifacts import Artifacts
from stepsift.errors import StepsiftError
from stepsift.modeling.attention.training import get_attention_shapes
from stepsift.modeling.capabilities import list_layer_configs
from stepsift.modeling.loading import get_default_device, get_model_class, resolve_dtype, resolve_model
from stepsift.settings import Settings
from stepsift.settings.training import TrainingConfig
from stepsift.tokenization.model_files import get_config_path
from stepsift.training.cross_entropy import TOKEN_CHUNK_SIZE
from stepsift.training.data import plan_step_bounds
from stepsift.training.weights import find_adapted_layers, list_trained_modules
from stepsift.utils.storage import list_parts, read_table

logger = logging.getLogger(__name__)

TrainingSection = Literal["warmup", "sft"]

_USABLE_FRACTION = 0.85
"""The rest of a device's memory is left for fragmentation, the runtime and the estimate's error."""
_REFUSAL_FRACTION = 1.1
_MAX_PACK_TOKENS = {"cpu": 2048, "cuda": 16384}
"""Larger packs are no faster."""
_MIN_PACK_TOKENS = 512


class Hardware(NamedTuple):
    device_type: str
    memory_bytes: int
    """The memory that one training process can use."""
    dtype: torch.dtype
    """The dtype of the matrix products."""

    @classmethod
    def detect(cls, config: TrainingConfig) -> Hardware:
        """Describe this machine. Total memory is used, not free memory, so that all ranks make the same plan."""
        device = get_default_device()
        if device.type == "cuda":
            indices = range(min(config.processes, torch.cuda.device_count()))
            memory_bytes = min(torch.cuda.get_device_properties(index).total_memory for index in indices)
        else:
            memory_bytes = psutil.virtual_memory().total // config.processes
        return cls(device.type, memory_bytes, resolve_dtype(config.dtype, device))


class MemoryPlan(NamedTuple):
    pack_tokens: int
    max_uncheckpointed_tokens: int
    """A forward pass of more tokens uses activation checkpointing."""
    peak_bytes: int
    """The predicted peak of tensor memory in one process."""


class MemoryModel:
    """The sizes of the tensors that training keeps, from the shape of a model without adapters."""

    def __init__(self, model: Any, config: TrainingConfig, hardware: Hardware) -> None:
        self._config, self._hardware = config, hardware
        text_config = model.config.get_text_config()
        self.layer_count: int = text_config.num_hidden_layers
        head_weight = model.get_output_embeddings().weight
        vocabulary_size, hidden_size = head_weight.shape
        parameter_count = model.num_parameters()
        compute_size = hardware.dtype.itemsize
        # Trained weights stay in float32, and so does the residual stream that their embeddings start.
        weight_size = compute_size if config.lora_rank else 4
        if config.lora_rank:
            trained_count = config.lora_rank * sum(
                sum(layer.weight.shape) for layer in find_adapted_layers(model, config).values()
            )
        else:
            trained = {
                parameter
                for module in list_trained_modules(model, config)
                for parameter in module.parameters()
            }
            trained_count = sum(parameter.numel() for parameter in trained)

        shard_count = config.processes if config.parallel == "fsdp" else 1
        self._gradient_bytes = 4 * trained_count / shard_count
        self._state_bytes = weight_size * parameter_count / shard_count + self._gradient_bytes * (
            3 if config.lora_rank else 2
        )
        self._cast_weight_bytes = 0.0
        if shard_count > 1:  # The embeddings, the head and two layers are gathered, with their gradients.
            self._state_bytes += (
                2 * compute_size * 2 * (head_weight.numel() + parameter_count / self.layer_count)
            )
        elif config.processes > 1:  # DDP's buckets
            self._state_bytes += self._gradient_bytes
        if shard_count == 1 and compute_size < weight_size:
            self._cast_weight_bytes = compute_size * parameter_count
        # The head's gradient, and with LoRA the copies into which PEFT merges the trained rows.
        self._head_bytes = head_weight.numel() * (4 + (2 * compute_size if config.lora_rank else 0))
        self._logit_bytes = vocabulary_size * (4 + (compute_size if hardware.device_type == "cuda" else 0))
        self._stream_bytes = hidden_size * weight_size

        widths = [_get_layer_widths(layer_config) for layer_config in list_layer_configs(text_config)]
        query, key, value, feed_forward = np.mean(widths, axis=0).tolist()
        self.query_size = query
        norm_names = [
            name for name, _ in model.get_decoder().named_parameters() if name.endswith("norm.weight")
        ]
        has_head_norms = any("q_norm" in name for name in norm_names)
        stream_norm_count = max(2, len(norm_names) // self.layer_count - 2 * has_head_norms)
        normalized_size = 0 if config.lora_rank else 4  # Saved only for the gradient of the norm's weight.
        # Under autocast each of the five projections of the stream saves its own cast of its input.
        projection_inputs = hidden_size * (5 if compute_size < 4 else 2) + query + feed_forward
        self._layer_bytes = (
            stream_norm_count * hidden_size * (4 + normalized_size)
            + has_head_norms * (query + key) * (4 + min(normalized_size, compute_size))
            + compute_size * (projection_inputs + 2 * query + key + value + 3 * feed_forward)
        )
        self.active_parameter_count = head_weight.numel() + self.layer_count * hidden_size * (
            2 * query + key + value + 3 * feed_forward
        )

    def predict_peak(self, token_count: int, *, checkpointing: bool, accumulates: bool = True) -> int:
        """Return the peak bytes of a step whose largest forward pass has `token_count` tokens.

        Args:
            accumulates: Whether the gradients of an earlier pass of the step exist during that pass.
        """
        per_layer = self._stream_bytes if checkpointing else self._layer_bytes
        saved = token_count * (self.layer_count * per_layer + 4 * self._stream_bytes)
        logits = min(token_count, TOKEN_CHUNK_SIZE) * self._logit_bytes
        layer_backward = token_count * self._layer_bytes * (1.3 if checkpointing else 0.3)
        forward_peak = saved + self._cast_weight_bytes + self._head_bytes + max(logits, layer_backward)
        if accumulates:
            return int(self._state_bytes + self._gradient_bytes + forward_peak)
        # The backward pass frees activations as it creates gradients.
        return int(
            self._state_bytes + max(forward_peak, self._gradient_bytes + self._head_bytes + layer_backward)
        )

    def plan(self, token_counts: np.ndarray) -> MemoryPlan:
        """Choose the largest pack that fits without activation checkpointing, for traces of `token_counts` tokens."""
        budget = _USABLE_FRACTION * self._hardware.memory_bytes
        sizes = [2**exponent for exponent in range(21)]
        capacity = max(
            (size for size in sizes if self.predict_peak(size, checkpointing=False) <= budget), default=0
        )
        pack_tokens = self._config.pack_tokens
        if pack_tokens is None:
            pack_tokens = max(_MIN_PACK_TOKENS, min(capacity, _MAX_PACK_TOKENS[self._hardware.device_type]))
        else:  # A configured pack size bounds the saved activations, in case the prediction is too low.
            capacity = min(capacity, pack_tokens)

        step_tokens = float(token_counts.mean()) * -(-self._config.batch_size // self._config.processes)
        # The largest pass is a full pack, the longest trace, or the longest trace that is not checkpointed.
        pass_sizes = [
            int(min(pack_tokens, step_tokens)) if token_counts.min() <= pack_tokens else 0,
            int(token_counts.max()),
            int(token_counts.max(where=token_counts <= capacity, initial=0)),
        ]
        peaks = (
            self.predict_peak(
                size,
                checkpointing=size > capacity,
                accumulates=step_tokens > pack_tokens and self._config.batch_size > 1,
            )
            for size in pass_sizes
        )
        return MemoryPlan(pack_tokens, capacity, max(peaks))


def _get_layer_widths(config: Any) -> list[int]:
    """Return the widths of one token's query, key and value, and of its feed-forward states over all its experts."""
    shapes = get_attention_shapes(config) if hasattr(config, "num_attention_heads") else [(0, 0)] * 3
    dense_size = np.max(getattr(config, "intermediate_size", None) or 4 * config.hidden_size)
    expert_count = (getattr(config, "num_experts_per_tok", None) or 0) + (
        getattr(config, "n_shared_experts", None) or 0
    )
    expert_size = getattr(config, "moe_intermediate_size", None) or dense_size
    return [
        *(head_count * head_size for head_count, head_size in shapes),
        expert_count * expert_size or dense_size,
    ]


@dataclass(frozen=True)
class TrainingEstimate:
    memory_bytes: int
    """The peak of tensor memory in one process."""
    available_bytes: int
    flops: float
    """Of the whole training, over all processes."""
    steps: int
    pack_tokens: int


def estimate_training(
    settings: Settings,
    section: TrainingSection,
    token_counts: np.ndarray,
    trace_count: int | None = None,
    hardware: Hardware | None = None,
) -> TrainingEstimate:
    """Predict one training's memory and work from the model's configuration. No weights are downloaded.

    Args:
        token_counts: The lengths of the traces, prompts included, or of a sample of them.
        trace_count: The number of traces that are trained on, if `token_counts` is a sample.
        hardware: Defaults to this machine's.
    """
    config: TrainingConfig = getattr(settings, section)
    hardware = hardware or Hardware.detect(config)
    name, revision = (
        settings.trained_model if section == "sft" else (settings.model.name, settings.model.revision)
    )
    memory_model = MemoryModel(_build_meta_model(name, revision), config, hardware)
    plan = memory_model.plan(token_counts)
    bounds = plan_step_bounds(trace_count or len(token_counts), config)
    lengths = token_counts.astype(float)
    # The backward pass costs two forward passes, or one where weights are frozen. Checkpointing adds one.
    recomputations = np.maximum(lengths, plan.pack_tokens) > plan.max_uncheckpointed_tokens
    matmul_flops = (
        2 * memory_model.active_parameter_count * lengths * ((2 if config.lora_rank else 3) + recomputations)
    )
    attention_flops = (
        2 * memory_model.layer_count * memory_model.query_size * lengths**2 * (3.5 + recomputations)
    )
    flops = float((matmul_flops + attention_flops).mean() * bounds[-1])
    return TrainingEstimate(plan.peak_bytes, hardware.memory_bytes, flops, len(bounds) - 1, plan.pack_tokens)


def _build_meta_model(name: str, revision: str | None) -> Any:
    import transformers

    directory = get_config_path(resolve_model(name, revision, weights=False)).parent
    try:
        config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
        with torch.device("meta"):
            return get_model_class(config).from_config(config)
    except (OSError, ValueError) as error:
        raise StepsiftError(
            f"Cannot load the configuration of {name}: {str(error).splitlines()[0]}"
        ) from error


def check_training_fits(
    settings: Settings, artifacts: Artifacts, sections: Sequence[TrainingSection]
) -> None:
    """Raise `StepsiftError` if a training of `sections` cannot run on this machine, given the validated pool.

    A subset may lack the pool's longest traces, so the check uses the 95th percentile of their lengths.
    """
    lengths = []
    for part in list_parts(artifacts.spans):
        spans = read_table(part, ["n_prompt", "token_end"])
        last_segments = pc.list_value_length(spans["token_end"]).to_numpy().cumsum() - 1
        lengths.append(
            spans["n_prompt"].to_numpy() + pc.list_flatten(spans["token_end"]).to_numpy()[last_segments]
        )
    token_counts = np.concatenate(lengths)
    token_counts = np.minimum(token_counts, int(np.quantile(token_counts, 0.95)))
    for section in sections:
        check_process_count(getattr(settings, section), section)
        estimate = estimate_training(settings, section, token_counts)
        check_memory(estimate.memory_bytes, estimate.available_bytes, section)


def check_memory(peak_bytes: int, available_bytes: int, section: str) -> None:
    """Raise `StepsiftError` if the predicted peak is clearly above the available memory, and warn if it is near."""
    message = (
        f"Training with the {section} settings needs about {peak_bytes / 1e9:.1f} GB per process, and "
        f"{available_bytes / 1e9:.1f} GB are available. {describe_memory_options(section)}"
    )
    if peak_bytes > _REFUSAL_FRACTION * available_bytes:
        raise StepsiftError(message)
    if peak_bytes > _USABLE_FRACTION * available_bytes:
        logger.warning(message)


def describe_memory_options(section: str) -> str:
    """Return a sentence that names the settings that lower a training's memory."""
    return (
        f"To use less, set {section}.lora_rank, shard the model with {section}.processes and "
        f"{section}.parallel=fsdp, or lower {section}.pack_tokens or model.max_tokens."
    )


def check_process_count(config: TrainingConfig, section: str) -> None:
    """Raise `StepsiftError` if there are more processes than traces in a batch, or than visible GPUs."""
    if config.processes > config.batch_size:
        raise StepsiftError(
            f"{section}.batch_size is {config.batch_size}, which leaves some of the {config.processes} "
            f"processes without a trace. Raise it, or lower {section}.processes."
        )
    if 0 < (gpu_count := torch.cuda.device_count()) < config.processes:
        raise StepsiftError(
            f"{section}.processes is {config.processes}, but only {gpu_count} GPUs are visible."
        )
