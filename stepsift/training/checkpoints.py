"""Time-based checkpoints. One is valid only once a manifest lists the digests of all its files."""

import logging
import time
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from stepsift.training.job import TrainingJob
from stepsift.utils.storage import compute_file_digest, read_json, remove_path, write_json

logger = logging.getLogger(__name__)

_MANIFEST_FILE = "latest.json"


class CheckpointCallback(TrainerCallback):
    """Saves a checkpoint every `checkpoint_minutes`, and keeps only the latest complete one."""

    def __init__(self, job: TrainingJob) -> None:
        self._job = job
        self._directory = job.checkpoint_directory
        self._last_save_time = time.monotonic()

    def prepare_resume(self) -> str | None:
        """Return the checkpoint to resume from, if there is one, and delete all others."""
        checkpoint = None
        if PartialState().is_main_process:
            checkpoint = self._find_valid_checkpoint()
            self._delete_other_checkpoints(checkpoint)
            if checkpoint is not None:
                logger.info(
                    f"Resuming {self._job.name} from step {checkpoint.name.removeprefix('checkpoint-')}."
                )
        path: str | None = _broadcast_from_main(checkpoint and str(checkpoint))
        return path

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        is_due = time.monotonic() - self._last_save_time >= 60 * self._job.config.checkpoint_minutes
        if _broadcast_from_main(is_due) and state.global_step < state.max_steps:
            control.should_save = True

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        PartialState().wait_for_everyone()
        if state.is_world_process_zero:
            checkpoint = self._directory / f"checkpoint-{state.global_step}"
            manifest = {
                "key": self._job.checkpoint_key,
                "directory": checkpoint.name,
                "files": _compute_file_digests(checkpoint),
            }
            write_json(manifest, self._directory / _MANIFEST_FILE)
            self._delete_other_checkpoints(checkpoint)
        # A rank that went ahead could start the next checkpoint while the others are being deleted.
        PartialState().wait_for_everyone()
        self._last_save_time = time.monotonic()

    def _find_valid_checkpoint(self) -> Path | None:
        try:
            manifest = read_json(self._directory / _MANIFEST_FILE)
        except FileNotFoundError, ValueError:
            return None
        if manifest["key"] != self._job.checkpoint_key:
            return None
        checkpoint: Path = self._directory / manifest["directory"]
        if _compute_file_digests(checkpoint) == manifest["files"]:
            return checkpoint
        logger.warning(f"The checkpoint of {self._job.name} is damaged, so its training restarts.")
        return None

    def _delete_other_checkpoints(self, checkpoint: Path | None) -> None:
        for path in self._directory.glob("*"):
            if checkpoint is None or path.name not in (checkpoint.name, _MANIFEST_FILE):
                remove_path(path)


def _compute_file_digests(directory: Path) -> dict[str, str]:
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): compute_file_digest(path) for path in paths}


def _broadcast_from_main(value: Any) -> Any:
    return broadcast_object_list([value])[0]
