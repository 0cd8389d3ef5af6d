"""The repository's own workspace. `python -m stepsift.workspace.demo DIRECTORY` writes its two files."""

import sys
from pathlib import Path

from stepsift.settings import Settings
from stepsift.settings.file import override_settings
from stepsift.workspace.creation import write_definition
from stepsift.workspace.paths import Workspace

# The student starts untrained, so it needs a higher learning rate and more epochs than a pretrained model.
_TRAINING = {"epochs": 4, "batch_size": 16, "learning_rate": 3e-3, "weight_decay": 0.1, "dtype": "float32"}
OVERRIDES = {
    "model.name": "data/demo/model",
    "pool.paths": ["data/demo/pool.jsonl"],
    "evaluate.benchmarks": ["data/demo/test.jsonl"],
    **{f"{stage}.{key}": value for stage in ("warmup", "sft") for key, value in _TRAINING.items()},
    "tracking.name": "stepsift-demo",
}


def write_demo_workspace(directory: Path) -> None:
    """Write params.yaml and dvc.yaml, with the current comments."""
    Workspace(directory).params.unlink(missing_ok=True)
    write_definition(Workspace(directory), override_settings(Settings(), OVERRIDES))


if __name__ == "__main__":
    write_demo_workspace(Path(sys.argv[1]))
