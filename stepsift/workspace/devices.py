"""Dividing a machine's GPUs, or its cores, into slots for the stages that run side by side."""

import math
import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import psutil

from stepsift.errors import StepsiftError
from stepsift.modeling.loading import get_weights_size, resolve_model
from stepsift.settings import Settings

# A second thread gains little on a model smaller than this, so each core trains a model of its own.
_WEIGHT_BYTES_PER_THREAD = 16 << 20
# A CPU stage holds float32 weights, gradients and two AdamW moments, besides activations and the libraries.
_MEMORY_PER_WEIGHT_BYTE = 12
_BASE_MEMORY_BYTES = 1 << 30
_CGROUP_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


def list_visible_gpus() -> list[str]:
    """List the GPUs by their names in CUDA_VISIBLE_DEVICES, without importing PyTorch."""
    if (names := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name.strip() for name in names.split(",") if name.strip() not in ("", "-1")]
    if shutil.which("nvidia-smi") is None:
        return []
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout
    return [str(index) for index in range(sum(line.startswith("GPU ") for line in listing.splitlines()))]


def get_thread_limit(settings: Settings) -> int:
    """Return the most CPU threads for an sft or evaluate stage.

    Rounding depends on the thread count, so the limit follows the model alone and not how many stages run.
    """
    return math.ceil(_get_model_size(settings) / _WEIGHT_BYTES_PER_THREAD) * settings.sft.processes


def count_cpu_slots(settings: Settings) -> int:
    """Count the sft and evaluate stages that this machine's cores and available memory can run at once."""
    evaluate = settings.evaluate
    if evaluate.server_command or evaluate.harness_command or (evaluate.processes or 1) > 1:
        return 1  # These start processes of their own, which may use the whole machine.
    try:
        thread_count, model_size = get_thread_limit(settings), _get_model_size(settings)
    except StepsiftError:  # The stage reports that the model is unavailable, and is retried.
        return 1
    memory = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # There is no container, or its limit is "max".
        memory = min(memory, int(_CGROUP_MEMORY_LIMIT.read_text()))
    stage_memory = (_BASE_MEMORY_BYTES + _MEMORY_PER_WEIGHT_BYTE * model_size) * settings.sft.processes
    return max(1, min((os.process_cpu_count() or 1) // thread_count, memory // stage_memory))


def _get_model_size(settings: Settings) -> int:
    return max(1, get_weights_size(resolve_model(*settings.trained_model)))


class DeviceSlots:
    """Equal groups of GPUs or, on a machine without GPUs, of cores. Use it from one thread.

    Args:
        gpus_per_slot: A machine with fewer GPUs than this is one slot.
        count_cpu_slots: Called once, and only when a slot of cores is needed, since it may download the model.
    """

    def __init__(self, gpus: Sequence[str], gpus_per_slot: int, count_cpu_slots: Callable[[], int]) -> None:
        starts = range(0, max(len(gpus) - gpus_per_slot, 0) + 1, gpus_per_slot) if gpus else ()
        self._gpu_groups = [",".join(gpus[start : start + gpus_per_slot]) for start in starts]
        self._count_cpu_slots = count_cpu_slots
        self._slot_by_stage: dict[str, int | None] = {}  # None stands for the whole machine.

    @cached_property
    def _slot_count(self) -> int:
        return len(self._gpu_groups) or self._count_cpu_slots()

    def try_acquire(self, stage: str, device: str | None, can_share_cpu: bool) -> dict[str, str] | None:
        """Reserve `device` for a stage, and return the variables that confine it. Return None if it is busy.

        Args:
            device: `all`, `slot`, or None to reserve nothing.
            can_share_cpu: Whether the stage keeps to `get_thread_limit`. If not, its slot of cores is the machine.
        """
        if device not in ("all", "slot"):
            return {}
        used = set(self._slot_by_stage.values())
        if device == "all" or not (self._gpu_groups or can_share_cpu) or self._slot_count == 1:
            if used:
                return None
            self._slot_by_stage[stage] = None
            return {}
        free = set(range(self._slot_count)) - used
        if None in used or not free:
            return None
        slot = self._slot_by_stage[stage] = min(free)
        # The progress bars of concurrent stages would overwrite each other, so these stages log lines.
        environment = {"TTY_COMPATIBLE": "0"}
        if self._gpu_groups:
            environment["CUDA_VISIBLE_DEVICES"] = self._gpu_groups[slot]
        return environment

    def release(self, stage: str) -> None:
        """Free whatever `stage` has reserved."""
        self._slot_by_stage.pop(stage, None)
