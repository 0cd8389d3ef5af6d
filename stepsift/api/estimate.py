"""Predicts the time and the memory of scoring a pool and of training on it, from a timed sample."""

import math
import resource
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from transformers import AutoConfig

from stepsift.artifacts import Artifacts
from stepsift.errors import StepsiftError
from stepsift.modeling.loading import get_weights_size, resolve_model
from stepsift.modeling.scorer import estimate_activation_bytes
from stepsift.scoring.executors.local import LocalExecutor
from stepsift.scoring.job import ScoringJob, find_image_probe
from stepsift.scoring.shards import IMAGE_TOKEN_COST, Shards, get_tokens_per_shard
from stepsift.scoring.worker import ScoringWorker
from stepsift.settings import Settings
from stepsift.settings.selection import SelectSettings
from stepsift.tokenization.encoder import Encoder
from stepsift.tokenization.model_files import get_config_path
from stepsift.tokenization.responses import resolve_thinking
from stepsift.tokenization.spans import tokenize_traces
from stepsift.training.memory import TrainingSection, estimate_training
from stepsift.utils.console import track_progress
from stepsift.utils.storage import list_parts, read_table

_TOKENIZED_TRACE_COUNT = 2000
_TIMED_SHARD_COUNT = 4
# The cost of attending to one earlier token, in units of layers × hidden size / parameters, measured on a CPU.
_ATTENTION_WEIGHT = 1.2


@dataclass(frozen=True)
class TrainingPrediction:
    section: TrainingSection
    traces: int
    steps: int
    min_seconds: float
    """The time of one training if it reaches the FLOP/s of scoring, which it rarely does."""
    memory_bytes: int
    """The peak tensor memory of one process."""
    available_bytes: int


@dataclass(frozen=True)
class Estimate:
    traces: int
    response_tokens: int
    traces_timed: int
    seconds: float
    """The time of scoring on all of this machine's devices, excluding start-up."""
    memory_bytes: int
    """The peak memory of scoring: of each GPU if there are any, and otherwise of the process."""
    gpu_count: int
    backend: str
    """The precision and the backend."""
    trainings: list[TrainingPrediction]
    """The warm-up, if there is one, and the fine-tuning of one arm with one seed."""


def estimate_run(settings: Settings, artifacts: Artifacts) -> Estimate:
    """Time the scorer on a sample of the ingested pool in `artifacts`, and extrapolate to the whole pool."""
    model_directory = resolve_model(settings.model.name, settings.model.revision)
    sample, sample_fraction = _sample_questions(artifacts)
    chat = resolve_thinking(settings.chat, [sample])
    encoder = Encoder(model_directory, settings.model.max_tokens, artifacts.images, chat)
    spans = tokenize_traces(sample, encoder, settings.steps.split).spans
    if not len(spans):
        raise StepsiftError("No trace of the pool can be scored. `stepsift inspect` shows why.")
    executor = LocalExecutor()
    dtype = executor.resolve_dtype(settings.score.dtype)
    image_probe, window = find_image_probe([spans]), settings.score.window
    worker = ScoringWorker(
        ScoringJob(model_directory, dtype, artifacts.images, image_probe, window, settings.score.attention)
    )
    tokens_per_shard = get_tokens_per_shard(model_directory, executor.on_gpu) // 2
    shards = Shards.from_spans([spans], artifacts.cache / "sample.arrow", tokens_per_shard)
    timed_shards = [shards[index] for index in range(min(len(shards), _TIMED_SHARD_COUNT))]
    timed_seconds = _time_shards(worker, timed_shards)

    config = worker.scorer.backend.model.config.get_text_config()
    parameter_count = _count_parameters(model_directory)
    flops_per_second = (
        sum(_estimate_flops(shard, config, parameter_count) for shard in timed_shards) / timed_seconds
    )
    lengths = _count_tokens(spans)
    untimed_length = max(0, lengths.max() - max(_count_tokens(shard).max() for shard in timed_shards))
    bytes_per_token = estimate_activation_bytes(config, worker.scorer.dtype) * worker.scorer.worker_count
    gpu_count = torch.cuda.device_count() if executor.on_gpu else 0
    pool_flops = _estimate_flops(spans, config, parameter_count) / sample_fraction
    trace_count = round(len(spans) / sample_fraction)
    response_tokens = round((lengths - spans["n_prompt"].to_numpy() - 1).sum() / sample_fraction)
    question_count = round(len(pc.unique(spans["question_id"])) / sample_fraction)

    def predict_training(section: TrainingSection, trained_count: int) -> TrainingPrediction:
        estimate = estimate_training(settings, section, lengths, trained_count)
        device_count = getattr(settings, section).processes if gpu_count else 1
        seconds = estimate.flops / flops_per_second / device_count
        return TrainingPrediction(
            section, trained_count, estimate.steps, seconds, estimate.memory_bytes, estimate.available_bytes
        )

    trained_counts: dict[TrainingSection, int] = {
        "warmup": math.ceil(settings.warmup.ratio * trace_count) if settings.score.runs_model else 0,
        "sft": _estimate_subset_size(settings.select, trace_count, question_count, response_tokens),
    }
    return Estimate(
        traces=trace_count,
        response_tokens=response_tokens,
        traces_timed=sum(map(len, timed_shards)),
        seconds=pool_flops / flops_per_second / max(gpu_count, 1),
        memory_bytes=int(_get_peak_memory(executor.on_gpu) + untimed_length * bytes_per_token),
        gpu_count=gpu_count,
        backend=f"{dtype}; {worker.backend_description}",
        trainings=[predict_training(section, count) for section, count in trained_counts.items() if count],
    )


def _sample_questions(artifacts: Artifacts) -> tuple[pa.Table, float]:
    """Return the traces of a sample of whole questions, which share their prompts, and their fraction of the pool."""
    question_ids = read_table(artifacts.ingested, ["question_id"])[0]
    if not len(question_ids):
        raise StepsiftError("The pool holds no usable trace. `stepsift inspect` shows why.")
    # Ids are hashes, so the lowest are a random sample.
    max_question_id = question_ids.take(pc.bottom_k_unstable(question_ids, _TOKENIZED_TRACE_COUNT))[-1]
    sample = pa.concat_tables(
        read_table(part).filter(pc.field("question_id") <= max_question_id)
        for part in list_parts(artifacts.ingested)
    )
    return sample, len(sample) / len(question_ids)


def _time_shards(worker: ScoringWorker, shards: list[pa.Table]) -> float:
    # The first batches also build kernels, which a long run does only once.
    list(worker.score_shards([shards[-1].take(np.argsort(_count_tokens(shards[-1]))[:4])]))
    start_seconds = worker.scorer.busy_seconds
    with track_progress("Timing a sample", sum(map(len, shards))) as advance:
        for signals in worker.score_shards(shards):
            advance(len(signals))
    return worker.scorer.busy_seconds - start_seconds


def _count_tokens(spans: pa.Table) -> np.ndarray:
    return pc.list_value_length(spans["tokens"]).to_numpy().astype(np.int64)


def _count_parameters(model_directory: Path) -> int:
    stored_dtype: Any = AutoConfig.from_pretrained(get_config_path(model_directory).parent).dtype
    return get_weights_size(model_directory) // int((stored_dtype or torch.bfloat16).itemsize)


def _estimate_flops(spans: pa.Table, config: Any, parameter_count: int) -> float:
    """Each prompt counts once, and each response token also by the number of tokens that it attends to."""
    lengths, prompt_lengths = _count_tokens(spans), spans["n_prompt"].to_numpy()
    _, first_rows = np.unique(spans["question_id"].to_numpy(), return_index=True)
    has_images = pc.list_value_length(spans["images"]).to_numpy()
    prompt_costs = prompt_lengths * np.where(has_images, IMAGE_TOKEN_COST, 1)
    attention_cost = _ATTENTION_WEIGHT * config.num_hidden_layers * config.hidden_size / parameter_count
    response_costs = (lengths - prompt_lengths) * (1 + attention_cost * (lengths + prompt_lengths))
    return 2 * parameter_count * float(response_costs.sum() + prompt_costs[first_rows].sum())


def _estimate_subset_size(
    select: SelectSettings, trace_count: int, question_count: int, response_tokens: int
) -> int:
    """Return the number of traces that the budgets of `select` allow. Quotas and eligibility are ignored."""
    limits = (
        trace_count,
        select.count,
        select.effective_ratio and select.effective_ratio * trace_count,
        select.per_question and select.per_question * question_count,
        select.token_budget and select.token_budget * trace_count / response_tokens,
    )
    return math.ceil(round(min(limit for limit in limits if limit), 6))


def _get_peak_memory(on_gpu: bool) -> int:
    if on_gpu:
        return torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
