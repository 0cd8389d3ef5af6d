"""Running one stage in the working directory, for `stepsift stage` and for the flow's worker."""

import logging
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from stepsift.errors import StepsiftError, TransientError
from stepsift.lineage.stage_outputs import check_stage_outputs, remove_report
from stepsift.settings import Settings
from stepsift.workspace.devices import get_thread_limit, list_visible_gpus
from stepsift.workspace.failures import describe_error, is_expected_error
from stepsift.workspace.locks import lock_stage
from stepsift.workspace.paths import Workspace

logger = logging.getLogger(__name__)

_ARM_STAGES = ("sft", "evaluate")


def execute_stage(name: str, arguments: Sequence[str]) -> None:
    """Call the body of the stage `name`, with an arm and a seed if `arguments` has them.

    Raises:
        StepsiftError: The stage failed. The traceback of an unexpected error has been logged.
    """
    try:
        workspace = Workspace.open(Path.cwd())
        with lock_stage(workspace, "-".join([name, *arguments])):
            body = getattr(import_module(f"{__package__}.{name}"), f"run_{name}")
            settings = workspace.load_settings()
            if name == "fingerprint":  # Every other stage is downstream of it.
                check_stage_outputs(workspace, settings)
            if name == "select":
                remove_report(workspace)
            if name in _ARM_STAGES and not list_visible_gpus():
                _limit_threads(settings)
            body(settings, workspace.artifacts, *arguments[:1], *map(int, arguments[1:]))
    except Exception as error:
        if not is_expected_error(error):
            logger.error(traceback.format_exc())
        error_type = TransientError if isinstance(error, TransientError) else StepsiftError
        raise error_type(describe_error(error)) from None


def run_stage(name: str, arguments: Sequence[str]) -> None:
    """Execute a stage as dvc.yaml's command does: a failure prints one message and sets the exit status."""
    try:
        execute_stage(name, arguments)
    except StepsiftError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


def _limit_threads(settings: Settings) -> None:
    import torch

    thread_count = min(get_thread_limit(settings), torch.get_num_threads())
    torch.set_num_threads(thread_count)
    os.environ["RAYON_NUM_THREADS"] = str(thread_count)  # The tokenizers library reads this on first use.
