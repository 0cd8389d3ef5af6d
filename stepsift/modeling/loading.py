"""Resolves a model's Hub name or directory, and loads it. PyTorch is imported only for loading."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepsift.errors import StepsiftError
from stepsift.utils.hub import translate_hub_errors
from stepsift.utils.storage import compute_digest, compute_file_digest

if TYPE_CHECKING:
    import torch

_WEIGHT_PATTERNS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
_CONFIG_PATTERNS = ("*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt")


def resolve_model(name: str, revision: str | None = None, weights: bool = True) -> Path:
    """Return a model's local directory, downloading it if necessary. A Hub model's is named after its commit.

    With `weights=False`, only the configuration and the tokenizer are downloaded.
    """
    model_directory = Path(name).expanduser()
    if not model_directory.is_dir():
        model_directory = _download_model(
            name, revision, (*_CONFIG_PATTERNS, _WEIGHT_PATTERNS[0]) if weights else _CONFIG_PATTERNS
        )
        if weights and not any(model_directory.glob(_WEIGHT_PATTERNS[0])):
            model_directory = _download_model(name, revision, _WEIGHT_PATTERNS)
    if not (model_directory / "config.json").exists() and get_adapter_base(model_directory) is None:
        raise StepsiftError(f"{name} is not a model: it has no config.json or adapter_config.json.")
    return model_directory


def _download_model(name: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    def download_snapshot(commit: str | None) -> Path:
        ignored = ["*/*", "consolidated*"]
        return Path(
            snapshot_download(name, revision=commit, allow_patterns=list(patterns), ignore_patterns=ignored)
        )

    with translate_hub_errors(f"The model {name}", "is neither a directory nor on the Hugging Face Hub"):
        try:
            return download_snapshot(revision)
        except errors.LocalEntryNotFoundError as error:
            cause = error.__cause__
            if not isinstance(cause, errors.HfHubHTTPError) or cause.response.status_code != 404:
                raise
        # A mirror can name a branch's newest commit before it holds it. A single file resolves to one it holds.
        return download_snapshot(Path(hf_hub_download(name, "config.json", revision=revision)).parent.name)


def get_adapter_base(model_directory: Path) -> Path | None:
    """Return the directory of the base model, if `model_directory` holds a LoRA adapter and no full model."""
    config = model_directory / "adapter_config.json"
    if not config.exists() or (model_directory / "config.json").exists():
        return None
    adapter = json.loads(config.read_bytes())
    return resolve_model(adapter["base_model_name_or_path"], adapter.get("revision"))


def compute_weights_digest(model_directory: Path) -> str:
    """Return a digest of the weights and the configuration, including those of an adapter's base model."""
    patterns = (*_WEIGHT_PATTERNS, "config.json", "adapter_config.json", "*processor_config.json")
    paths = sorted(path for pattern in patterns for path in model_directory.glob(pattern))
    base_directory = get_adapter_base(model_directory)
    return compute_digest(
        [compute_file_digest(path) for path in paths],
        base_directory and compute_weights_digest(base_directory),
    )


def get_weights_size(model_directory: Path) -> int:
    """Return the size of the weight files in bytes, including those of an adapter's base model."""
    base_directory = get_adapter_base(model_directory)
    size = sum(path.stat().st_size for pattern in _WEIGHT_PATTERNS for path in model_directory.glob(pattern))
    return size + (get_weights_size(base_directory) if base_directory else 0)


def get_default_device() -> torch.device:
    """Return the current GPU, or the CPU if no GPU is visible to a CUDA build of PyTorch.

    Raises:
        StepsiftError: A GPU is visible, but CUDA fails to initialize.
    """
    import torch

    if not torch.cuda.is_available() and not _is_gpu_visible():
        return torch.device("cpu")
    try:
        return torch.device("cuda", torch.cuda.current_device())
    except RuntimeError as error:
        raise StepsiftError(
            f"This machine has a GPU, but CUDA failed to initialize: {str(error).splitlines()[0]} "
            'Check the driver with nvidia-smi, or set CUDA_VISIBLE_DEVICES="" to use the CPU.'
        ) from error


def _is_gpu_visible() -> bool:
    """Detect a GPU without initializing CUDA."""
    import torch

    if torch.version.cuda is None or os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return False
    # `device_count` asks NVML, which a driver mismatch breaks too. The device files exist in any case.
    return torch.cuda.device_count() > 0 or any(
        os.access(path, os.W_OK) for path in Path("/dev").glob("nvidia[0-9]*")
    )


def resolve_dtype(name: str, device: torch.device) -> torch.dtype:
    """Return the dtype called `name`. `auto` is bfloat16 only where it is native, since emulation is slower."""
    import torch

    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.bfloat16 if is_native else torch.float32


def resolve_dtype_name(setting: str) -> str:
    """Return the name of the dtype that `setting` means on this machine."""
    return str(resolve_dtype(setting, get_default_device())).removeprefix("torch.")


def silence_transformers() -> None:
    """Turn off the warnings and progress bars of transformers."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()


def get_model_class(config: Any) -> Any:
    """Return the transformers auto class that loads a model of `config`, with its vision encoder if it has one."""
    import transformers

    has_vision = getattr(config, "vision_config", None) is not None
    if has_vision and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def load_model(model_directory: Path, dtype: torch.dtype, device: torch.device) -> Any:
    """Load a text or vision-language model in evaluation mode, with any LoRA adapter merged in."""
    import torch
    import transformers

    silence_transformers()
    if (base_directory := get_adapter_base(model_directory)) is not None:
        from peft import PeftModel

        # Merging in bfloat16 would round small updates away.
        adapted = PeftModel.from_pretrained(
            load_model(base_directory, torch.float32, torch.device("cpu")), str(model_directory)
        )
        merged = adapted.merge_and_unload()
        for parameter in merged.parameters():
            parameter.data = parameter.data.to(dtype)
        return merged.to(device).eval()
    try:
        config = transformers.AutoConfig.from_pretrained(model_directory)
        # By default transformers downloads GPU kernels from the Hub: code that no run's record would name.
        model: Any = get_model_class(config).from_pretrained(model_directory, dtype=dtype, use_kernels=False)
    except (ImportError, OSError, ValueError) as error:
        raise StepsiftError(
            f"The model in {model_directory} cannot be loaded: {str(error).strip().splitlines()[0]}"
        ) from error
    return model.to(device).eval()
