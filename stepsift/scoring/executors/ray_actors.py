"""Scores shards on Ray Data actors, which receive the model, the shards and the images through Ray."""

import json
import logging
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from stepsift.errors import StepsiftError, TransientError
from stepsift.modeling.loading import get_adapter_base, resolve_dtype_name
from stepsift.scoring.executors.ray_file_server import CHUNK_BYTES, MAX_ATTEMPTS, DriverFileServer
from stepsift.scoring.job import ScoringJob
from stepsift.scoring.shards import Shards
from stepsift.scoring.signals import get_library_versions
from stepsift.scoring.worker import ScoringWorker
from stepsift.settings.scoring import RaySettings


class RayExecutor:
    """An `Executor` for the Ray cluster that this process is connected to. The driver may differ from the workers."""

    def __init__(self, settings: RaySettings) -> None:
        resources = ray.cluster_resources()
        self.on_gpu = resources.get("GPU", 0) >= 1
        self._worker_resources: dict[str, Any] = {
            "num_cpus": settings.cpus_per_worker,
            "num_gpus": int(self.on_gpu),
        }
        capacity = int(
            min(resources.get("CPU", 0) // settings.cpus_per_worker, resources.get("GPU") or float("inf"))
        )
        if capacity < 1:
            raise StepsiftError(
                f"The Ray cluster has fewer than ray.cpus_per_worker={settings.cpus_per_worker} cores. "
                "Check `ray status`."
            )
        self._worker_count = settings.workers or capacity

    def resolve_dtype(self, setting: str) -> str:
        return setting if setting != "auto" else self._call_on_worker(resolve_dtype_name, setting)

    def get_library_versions(self) -> str:
        return self._call_on_worker(get_library_versions)

    def _call_on_worker(self, function: Any, *arguments: str) -> str:
        return str(ray.get(ray.remote(function).options(**self._worker_resources).remote(*arguments)))

    def score_shards(self, job: ScoringJob, shards: Shards) -> Generator[tuple[str, pa.Table]]:
        driver_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        options = {
            "num_cpus": 0,
            "scheduling_strategy": driver_node,
            "max_restarts": MAX_ATTEMPTS,
            "max_task_retries": MAX_ATTEMPTS,
        }
        shards = replace(shards, spill_path=shards.spill_path.resolve())
        file_server = ray.remote(DriverFileServer).options(**options).remote(shards)
        job = replace(
            job, model_directory=job.model_directory.resolve(), image_directory=job.image_directory.resolve()
        )
        base_directory = get_adapter_base(job.model_directory)
        worker_count = min(self._worker_count, len(shards))
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        shard_indices = ray.data.from_items(list(range(len(shards))), override_num_blocks=len(shards))
        results = shard_indices.map_batches(
            ScoringActor,
            batch_size=None,
            fn_constructor_args=(
                job,
                file_server,
                self._worker_resources["num_cpus"],
                base_directory and base_directory.resolve(),
            ),
            # One shard at a time, so that none is queued on a busy worker while another is idle.
            compute=ray.data.ActorPoolStrategy(
                min_size=1, max_size=worker_count, initial_size=worker_count, max_tasks_in_flight_per_actor=1
            ),
            **self._worker_resources,
        )
        table: pa.Table
        try:
            for table in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                if "error" in table.column_names:
                    raise StepsiftError(table["error"][0].as_py())
                yield table["backend"][0].as_py(), table.drop_columns("backend")
        except ray.exceptions.RayActorError as error:
            raise TransientError(
                "Ray's workers died repeatedly, possibly out of memory. Finished shards are saved."
            ) from error


class ScoringActor:
    """`base_directory` is the driver's directory of the base model, if the job's model is a LoRA adapter."""

    def __init__(
        self, job: ScoringJob, file_server: Any, thread_count: int, base_directory: Path | None
    ) -> None:
        torch.set_num_threads(thread_count)
        self._job, self._file_server, self._base_directory = job, file_server, base_directory
        self._temporary_directory = TemporaryDirectory(prefix="stepsift-")
        self._image_directory = Path(self._temporary_directory.name) / "images"
        self._worker: ScoringWorker | None = None

    def __call__(self, batch: dict[str, Any]) -> Iterator[pa.Table]:
        try:
            # Loading here, and not in the constructor, lets an error reach the driver with its message.
            worker = self._worker = self._worker or self._load_worker()
            for index in batch["item"]:
                shard = ray.get(self._file_server.read_shard.remote(int(index)))
                if shard is None:
                    raise StepsiftError(
                        f"{MAX_ATTEMPTS} workers died on one shard, possibly out of memory. "
                        "Lower model.max_tokens or use larger workers. Finished shards are saved."
                    )
                image_names = set(shard["images"].combine_chunks().flatten().to_pylist())
                self._download_files(self._job.image_directory, image_names, self._image_directory)
                (signals,) = worker.score_shards([shard])
                for image_path in self._image_directory.iterdir():
                    image_path.unlink()
                yield signals.append_column("backend", pa.array([worker.backend_description] * len(signals)))
        except StepsiftError as error:
            yield pa.table({"error": [str(error)]})

    def _load_worker(self) -> ScoringWorker:
        job = self._job
        model_directory = self._download_directory(job.model_directory, "scorer")
        if self._base_directory is not None:
            config_path = model_directory / "adapter_config.json"
            update = {"base_model_name_or_path": str(self._download_directory(self._base_directory, "base"))}
            config_path.write_text(json.dumps(json.loads(config_path.read_bytes()) | update))
        if job.image_probe is not None:
            self._download_files(job.image_directory, set(job.image_probe.images), self._image_directory)
        return ScoringWorker(
            replace(job, model_directory=model_directory, image_directory=self._image_directory)
        )

    def _download_directory(self, source: Path, name: str) -> Path:
        target = Path(self._temporary_directory.name) / name
        self._download_files(source, set(ray.get(self._file_server.list_files.remote(source))), target)
        return target

    def _download_files(self, source: Path, names: set[str], target: Path) -> None:
        target.mkdir(exist_ok=True)
        read_chunk = self._file_server.read_chunk.remote
        for name in names:
            with (target / name).open("wb") as file:
                while file.write(ray.get(read_chunk(source / name, file.tell()))) == CHUNK_BYTES:
                    pass
