"""A check that the flow runs before the warm-up and scoring. It is not a stage of dvc.yaml, and writes nothing."""

from typing import Any

from stepsift.artifacts import Artifacts
from stepsift.settings import Settings
from stepsift.training.memory import check_training_fits


def run_check_memory(settings: Settings, artifacts: Artifacts, sections: str) -> None:
    """Raise StepsiftError if a training in `sections`, such as `warmup+sft`, cannot fit on its device."""
    names: list[Any] = sections.split("+")
    check_training_fits(settings, artifacts, names)
