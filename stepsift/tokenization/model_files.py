"""The files of a model directory that decide how text and images become tokens. Imports nothing heavy."""

from pathlib import Path

from stepsift.modeling.loading import get_adapter_base

_TOKENIZER_PATTERNS = ("tokenizer*", "tekken.json")
_PATTERNS = (
    *_TOKENIZER_PATTERNS,
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "*processor_config.json",
)


def get_tokenizer_directory(model_directory: Path) -> Path:
    """Return the tokenizer's directory. An adapter that was saved without one uses its base model's."""
    if any(path for pattern in _TOKENIZER_PATTERNS for path in model_directory.glob(pattern)):
        return model_directory
    return get_adapter_base(model_directory) or model_directory


def get_config_path(model_directory: Path) -> Path:
    """Return the path of the model's `config.json`, or of its base model's for an adapter."""
    return (get_adapter_base(model_directory) or model_directory) / "config.json"


def get_generation_config_path(model_directory: Path) -> Path:
    """Return the path of the model's `generation_config.json`, which may not exist."""
    return get_config_path(model_directory).with_name("generation_config.json")


def list_tokenizer_files(model_directory: Path) -> list[Path]:
    """List the tokenizer, chat template and processor files. An adapter inherits its base model's processor."""
    base_files, tokenizer_files = (
        {path.name: path for pattern in _PATTERNS for path in directory.glob(pattern)}
        for directory in (get_config_path(model_directory).parent, get_tokenizer_directory(model_directory))
    )
    processor_files = {name: path for name, path in base_files.items() if "processor" in name}
    return sorted((processor_files | tokenizer_files).values(), key=lambda path: path.name)
