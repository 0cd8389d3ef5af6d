"""Local generation in several processes, each with its own device and its own copy of the model."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import groupby
from typing import Any

import torch

from stepsift.evaluation.generation.local import generate_locally
from stepsift.evaluation.generation.request import Request
from stepsift.evaluation.journal import Journal
from stepsift.tokenization.encoder import Encoder
from stepsift.utils.console import track_progress
from stepsift.utils.subprocesses import WorkerProcess

type Loaders = tuple[Callable[[], Any], Callable[[], Encoder]]


def generate_in_parallel(
    model: Any,
    encoder: Encoder,
    loaders: Loaders,
    requests: Sequence[Request],
    journal: Journal,
    process_count: int | None,
) -> None:
    """Append a completion for each request to `journal`. This process generates the first shard.

    Args:
        loaders: Picklable functions that load `model` and `encoder` again, in a worker process.
        process_count: None means one process for each visible GPU, or one on a CPU.
    """
    gpu_count = torch.cuda.device_count() if model.device.type == "cuda" else 0
    local_shard, *worker_shards = split_requests(requests, process_count or gpu_count or 1)
    original_thread_count = torch.get_num_threads()
    thread_count = max(1, original_thread_count // (1 + len(worker_shards)))
    with ExitStack() as stack:
        workers = []
        for rank, shard in enumerate(worker_shards, start=1):
            environment = {"OMP_NUM_THREADS": str(thread_count), **get_device_environment(rank, gpu_count)}
            worker = WorkerProcess("stepsift.evaluation.generation.parallel:generate_shard", environment)
            workers.append((stack.enter_context(worker), shard))
        for worker, shard in workers:
            worker.submit(loaders, shard, journal)
        stack.callback(torch.set_num_threads, original_thread_count)
        torch.set_num_threads(thread_count)
        with track_progress("Generating", len(local_shard)) as advance:
            for completion in generate_locally(model, encoder, local_shard):
                journal.append(completion)
                advance(1)
        for worker, _ in workers:
            worker.receive()


def split_requests(requests: Sequence[Request], max_shard_count: int) -> list[list[Request]]:
    """Split `requests` into at least one shard. Requests with one prompt stay together, to share its prefill."""
    questions = [list(group) for _, group in groupby(requests, lambda request: request.prompt_tokens)]
    shard_count = max(1, min(max_shard_count, len(questions)))
    return [
        [request for question in questions[rank::shard_count] for request in question]
        for rank in range(shard_count)
    ]


def get_device_environment(rank: int, gpu_count: int) -> dict[str, str]:
    """Return the variables that confine the process of `rank` to one of this process's GPUs."""
    if not gpu_count:
        return {}
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    index = rank % gpu_count
    return {
        "CUDA_VISIBLE_DEVICES": visible_devices.split(",")[index].strip() if visible_devices else str(index)
    }


def generate_shard(loaders: Loaders, requests: Sequence[Request], journal: Journal) -> None:
    """Generate `requests` in a worker process."""
    load_model, load_encoder = loaders
    for completion in generate_locally(load_model(), load_encoder(), requests):
        journal.append(completion)
