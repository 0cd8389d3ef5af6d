"""Scores shards on this machine: in this process, or in one process per GPU."""

import gc
from collections.abc import Generator
from contextlib import ExitStack
from multiprocessing.connection import wait
from typing import Any, cast

import pyarrow as pa
import torch

from stepsift.errors import TransientError
from stepsift.modeling.loading import get_default_device, resolve_dtype_name
from stepsift.scoring.job import ScoringJob
from stepsift.scoring.shards import Shards
from stepsift.scoring.signals import get_library_versions
from stepsift.scoring.worker import ScoringWorker
from stepsift.utils.logs import configure_logging
from stepsift.utils.subprocesses import WorkerExitedError, WorkerProcess


class LocalExecutor:
    """An `Executor` for `devices`, which default to every visible GPU, or to the CPU if there is none."""

    def __init__(self, devices: list[str] | None = None) -> None:
        self.on_gpu = get_default_device().type == "cuda"
        self._devices = devices or [f"cuda:{index}" for index in range(torch.cuda.device_count())]

    def resolve_dtype(self, setting: str) -> str:
        return resolve_dtype_name(setting)

    def get_library_versions(self) -> str:
        return get_library_versions()

    def score_shards(self, job: ScoringJob, shards: Shards) -> Generator[tuple[str, pa.Table]]:
        devices = self._devices[: len(shards)]
        if len(devices) > 1:
            yield from _score_in_processes(job, shards, devices)
            return
        worker = ScoringWorker(job)
        for signals in worker.score_shards(shards):
            yield worker.backend_description, signals
        if self.on_gpu:
            # The next job may run in other processes, which cannot use the memory that this one caches.
            del worker
            gc.collect()
            torch.cuda.empty_cache()


def _score_in_processes(
    job: ScoringJob, shards: Shards, devices: list[str]
) -> Generator[tuple[str, pa.Table]]:
    pending = iter(shards)
    with ExitStack() as stack:
        busy: dict[Any, str] = {
            stack.enter_context(WorkerProcess(f"{__name__}:_score_shard")): device for device in devices
        }
        for process, device in busy.items():
            process.submit(job, device, next(pending))
        while busy:
            process = cast(WorkerProcess, wait(list(busy))[0])
            try:
                result = process.receive()
            except WorkerExitedError as error:
                raise TransientError(
                    f"The scoring process for {busy[process]} exited with status {error.returncode}. "
                    "Run again to resume from the last saved shard."
                ) from error
            if (shard := next(pending, None)) is None:
                del busy[process]
            else:
                process.submit(job, busy[process], shard)
            yield result


_process_worker: ScoringWorker | None = None


def _score_shard(job: ScoringJob, device: str, shard: pa.Table) -> tuple[str, pa.Table]:
    """Runs in a worker process, which loads the model for its first shard."""
    global _process_worker
    if _process_worker is None:
        configure_logging()
        if device != "cpu":
            torch.cuda.set_device(device)
        _process_worker = ScoringWorker(job, torch.device(device))
    (signals,) = _process_worker.score_shards([shard])
    return _process_worker.backend_description, signals
