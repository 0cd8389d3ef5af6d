"""The warmup stage: fine-tune the scorer on the warm-up sample.

Reads `warmup_sample/`. Writes `scorer/`, which holds only `training.json` if the sample is empty.
"""

from stepsift.artifacts import Artifacts
from stepsift.modeling.loading import resolve_model
from stepsift.settings import Settings
from stepsift.tasks.sample import IMAGES_DIRECTORY, TRACES_FILE
from stepsift.training.fine_tuning import TRACE_COLUMNS, fine_tune_model
from stepsift.training.job import SUMMARY_FILE
from stepsift.utils.storage import atomic_write, read_table, write_json


def run_warmup(settings: Settings, artifacts: Artifacts) -> None:
    """Fine-tune `model.name` on the pinned sample."""
    traces = read_table(artifacts.warmup_sample / TRACES_FILE, TRACE_COLUMNS)
    if len(traces) == 0:
        summary = {"traces": 0, "tokens": 0, "left_out": {}, "steps": 0, "curve": []}
        with atomic_write(artifacts.scorer) as temporary_path:
            write_json(summary, temporary_path / SUMMARY_FILE)
        return
    base_directory = resolve_model(settings.model.name, settings.model.revision)
    image_directory = artifacts.warmup_sample / IMAGES_DIRECTORY
    fine_tune_model(
        settings,
        "warmup",
        settings.seed,
        base_directory,
        [traces],
        image_directory,
        artifacts.cache,
        artifacts.scorer,
    )
