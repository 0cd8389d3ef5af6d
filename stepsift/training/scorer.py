"""Which model scores the pool."""

from pathlib import Path

from stepsift.artifacts import Artifacts
from stepsift.modeling.loading import resolve_model
from stepsift.settings import Settings

TRAINING_VERSION = 1
"""Increment this if stored scorers must not be used any more. Every pool is then rescored."""


def get_scorer_directory(settings: Settings, artifacts: Artifacts) -> Path:
    """Return the directory of the warmed-up scorer, or of the base model if there was no warm-up."""
    if (artifacts.scorer / "config.json").exists():
        return artifacts.scorer
    return resolve_model(settings.model.name, settings.model.revision)
