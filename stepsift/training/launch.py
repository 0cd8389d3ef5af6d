"""Running a training in this process, or in one worker process per rank."""

import os
import tempfile
from contextlib import ExitStack
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed

from stepsift.errors import StepsiftError
from stepsift.training.job import TrainingJob
from stepsift.training.memory import check_process_count
from stepsift.training.trainer import run_training
from stepsift.utils.subprocesses import WorkerExitedError, WorkerProcess


def launch_training(job: TrainingJob) -> None:
    """Run `job` to its end. The first error of any rank is raised here."""
    check_process_count(job.config, job.section)
    process_count = job.config.processes
    if process_count == 1:
        run_training(job)
        return
    with tempfile.TemporaryDirectory() as rendezvous_directory, ExitStack() as stack:
        pending: list[Any] = [
            stack.enter_context(
                WorkerProcess(f"{__name__}:run_rank", _build_environment(rank, process_count))
            )
            for rank in range(process_count)
        ]
        for worker in pending:
            worker.submit(job, Path(rendezvous_directory) / "rendezvous")
        try:
            while pending:
                worker = cast(WorkerProcess, wait(pending)[0])
                worker.receive()
                pending.remove(worker)
        except WorkerExitedError as error:
            raise StepsiftError(
                f"A process that trains {job.name} exited with status {error.returncode}, perhaps for lack of "
                "memory. Run again to resume from the last checkpoint."
            ) from error


def _build_environment(rank: int, process_count: int) -> dict[str, str]:
    loopback = "lo0" if os.uname().sysname == "Darwin" else "lo"
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(process_count),
        "LOCAL_WORLD_SIZE": str(process_count),
        "MASTER_ADDR": "127.0.0.1",
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // process_count)),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        # DDP would warn that it checks for unused parameters, which only some models have.
        "TORCH_CPP_LOG_LEVEL": os.environ.get("TORCH_CPP_LOG_LEVEL", "ERROR"),
        "PYTHONWARNINGS": "ignore:resource_tracker",
    }


def run_rank(job: TrainingJob, rendezvous_path: Path) -> None:
    """Run one rank of `job`. The ranks meet through a file, since a TCP store listens on every interface."""
    rank = int(os.environ["RANK"])
    if torch.cuda.is_available():
        torch.cuda.set_device(rank)
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    torch.distributed.init_process_group(
        backend, rendezvous_path.as_uri(), world_size=job.config.processes, rank=rank
    )
    # After an error the group stays open, or the other ranks would report its closing before this rank's cause.
    run_training(job)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
