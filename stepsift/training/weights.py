"""Which parameters are trained, and saving them as a model that `from_pretrained` loads."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import GenerationConfig
from transformers.pytorch_utils import Conv1D

from stepsift.errors import StepsiftError
from stepsift.modeling.loading import load_model, resolve_dtype
from stepsift.settings.training import TrainingConfig
from stepsift.training.job import TrainingJob

_MAX_ROUNDING_ERROR = 0.25
"""Rounding to bfloat16 may move the weights by at most this fraction of the LoRA update."""


def list_trained_modules(model: Any, config: TrainingConfig) -> list[torch.nn.Module]:
    """List the top-level modules that are trained, or that receive adapters."""
    return [model] if config.train_vision else [model.get_decoder(), model.get_output_embeddings()]


def find_adapted_layers(model: Any, config: TrainingConfig) -> dict[str, Any]:
    """Return the layers that receive a LoRA adapter, by name: all trained linear layers but the head and routers."""
    candidates = {layer for module in list_trained_modules(model, config) for layer in module.modules()}
    candidates.discard(model.get_output_embeddings())
    # Llama 4's router is a linear layer that returns a tuple, which an adapter cannot wrap.
    candidates = {layer for layer in candidates if "Router" not in type(layer).__name__}
    return {
        name: layer
        for name, layer in model.named_modules()
        if layer in candidates and isinstance(layer, torch.nn.Linear | Conv1D)
    }


def make_trainable(model: Any, config: TrainingConfig, control_token_ids: list[int]) -> Any:
    """Freeze what is not trained and add any adapters, in place. Return the model that can merge them.

    With LoRA, the embedding and head rows of `control_token_ids` are trained too. A base model's row for the
    end-of-turn token often equals those of other unused tokens, and no adapter could then make the model stop.
    """
    model.requires_grad_(False)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0  # Dropout would make a trace's gradient depend on its pack and its process.
    if not config.lora_rank:
        for module in list_trained_modules(model, config):
            module.requires_grad_(True)
        return model

    from peft import LoraConfig, get_peft_model

    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    token_layers = [embedding] if head.weight is embedding.weight else [embedding, head]
    layers = find_adapted_layers(model, config)
    lora_config = LoraConfig(
        r=config.lora_rank,
        lora_alpha=32,
        target_modules=list(layers),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
        trainable_token_indices={
            name: control_token_ids for name, layer in model.named_modules() if layer in token_layers
        },
    )
    return get_peft_model(model, lora_config)


def choose_learning_rate(model: Any, config: TrainingConfig) -> float:
    """Return the configured rate, or else 4e-4 up to 135M parameters, 2e-5 at 8B, and ten times that for LoRA."""
    if config.learning_rate is not None:
        return config.learning_rate
    rate = 4e-4 * min(1, 135e6 / model.num_parameters()) ** 0.75
    return float(f"{rate * 10 if config.lora_rank else rate:.1g}")


@torch.no_grad()
def save_trained_model(
    job: TrainingJob, trained_weights: dict[str, torch.Tensor], device: torch.device
) -> None:
    """Save the base model with `trained_weights`, which were trained on `device`, and with adapters merged."""
    model = load_model(job.base_directory, torch.float32, torch.device("cpu"))
    base_parameters = [parameter.clone() for parameter in model.parameters()] if job.config.lora_rank else []
    adapted_model = make_trainable(model, job.config, job.control_token_ids)
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if mismatched := sorted(parameters.keys() ^ trained_weights.keys()):
        raise RuntimeError(
            f"The trained weights of {job.name} do not match the model's parameters: {mismatched[:5]}"
        )
    for name, parameter in parameters.items():
        parameter.copy_(trained_weights[name])
    if job.config.lora_rank:
        model = adapted_model.merge_and_unload()
        use_bfloat16 = _is_rounding_harmless(base_parameters, list(model.parameters()))
    else:
        # Autocast multiplied by the rounded weights all along, so they are the ones that the loss was fitted to.
        use_bfloat16 = resolve_dtype(job.config.dtype, device) == torch.bfloat16
    if use_bfloat16:
        model.to(torch.bfloat16)
    try:
        model.generation_config.validate(strict=True)
    except (
        ValueError
    ):  # Some published generation configs are inconsistent, and transformers refuses to save them.
        model.generation_config = GenerationConfig.from_model_config(model.config)
    model.generation_config.eos_token_id = job.stop_ids
    with translate_write_errors(job.output_directory.parent):
        model.save_pretrained(job.output_directory)


@contextmanager
def translate_write_errors(directory: Path) -> Iterator[None]:
    """Raise `StepsiftError` for a full disk, which PyTorch and safetensors do not report as an `OSError`."""
    try:
        yield
    except (SafetensorError, RuntimeError) as error:
        if not re.search("I/O error|iostream error|write failed|unexpected pos", str(error)):
            raise
        raise StepsiftError(
            f"The weights could not be written to {directory}, whose disk has "
            f"{shutil.disk_usage(directory).free / 1e9:.1f} GB free. Free some space and run again."
        ) from error


def _is_rounding_harmless(base: list[torch.Tensor], trained: list[torch.Tensor]) -> bool:
    squared_update = sum(
        float(torch.dist(before, after)) ** 2 for before, after in zip(base, trained, strict=True)
    )
    squared_error = sum(
        float(torch.dist(parameter.bfloat16().float(), parameter)) ** 2 for parameter in trained
    )
    return squared_error <= _MAX_ROUNDING_ERROR**2 * squared_update
