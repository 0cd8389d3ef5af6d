"""The description of one training that each of its processes receives."""

from dataclasses import dataclass
from pathlib import Path

from stepsift.settings.training import TrainingConfig

SUMMARY_FILE = "training.json"


@dataclass(frozen=True)
class TrainingJob:
    section: str
    """The settings section that `config` comes from, for messages."""
    name: str
    config: TrainingConfig
    seed: int
    base_directory: Path
    image_directory: Path
    data_path: Path
    """The file of a `TrainingSet`."""
    stop_ids: list[int]
    """The tokens at which the trained model stops generating."""
    control_token_ids: list[int]
    """The tokens whose embedding and head rows a LoRA training also trains."""
    checkpoint_directory: Path
    checkpoint_key: str
    """A digest of all that decides the weights. Only a checkpoint with this key is resumed."""
    output_directory: Path
    """Receives the model, and the step count and the learning curve in `SUMMARY_FILE`."""
