"""The evaluate stage: generate answers to each benchmark, grade them, and measure the reference loss.

Reads: a trained model or the base model, `evaluate.benchmarks`, and `generation_limit.json`.
Writes: `evaluations/ARM-SEED/` or `evaluations/base/`, with `generations.parquet` and `results.json`.
"""

import gc
import logging
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from stepsift.artifacts import Artifacts
from stepsift.errors import Rejection, StepsiftError
from stepsift.evaluation.benchmarks import Benchmark, load_benchmarks
from stepsift.evaluation.generation.parallel import generate_in_parallel
from stepsift.evaluation.generation.request import Completion, Request
from stepsift.evaluation.generation.server import generate_with_server
from stepsift.evaluation.generation_limit import resolve_chat_settings, resolve_max_new_tokens
from stepsift.evaluation.harness import HarnessResult, run_harness
from stepsift.evaluation.journal import Journal
from stepsift.evaluation.results import compute_subset_digest, write_evaluation
from stepsift.evaluation.user_grader import Generation, load_user_grader
from stepsift.grading.grader import Grade, Grader
from stepsift.modeling import loading
from stepsift.prompt import Prompt
from stepsift.settings import Settings
from stepsift.settings.evaluation import EvaluateSettings
from stepsift.tokenization.encoder import Encoder
from stepsift.training.loss import compute_response_losses
from stepsift.utils.code_version import compute_code_version
from stepsift.utils.console import track_progress
from stepsift.utils.storage import compute_digest

logger = logging.getLogger(__name__)

type Row = dict[str, Any]

_GENERATION_LIBRARIES = ("torch", "transformers", "tokenizers")


def run_evaluate(settings: Settings, artifacts: Artifacts, arm: str | None = None, seed: int = 0) -> None:
    """Evaluate the model that `arm` trained with `seed`, or the base model if `arm` is None."""
    options = settings.evaluate
    output_directory = artifacts.get_evaluation_directory(arm, seed)
    image_directory = artifacts.cache / "evaluation" / output_directory.name / "images"
    image_directory.mkdir(parents=True, exist_ok=True)
    benchmarks = load_benchmarks(settings, image_directory)
    user_grader = load_user_grader(options) if options.grader else None
    model_directory = (
        artifacts.get_model_directory(arm, seed) if arm else loading.resolve_model(*settings.trained_model)
    )
    if not model_directory.is_dir():
        raise StepsiftError(f"There is no trained model in {model_directory}. Run the sft stage first.")

    # A trained model's chat template already defaults to the mode that it was trained in.
    chat = None if arm else resolve_chat_settings(settings, artifacts)
    load_encoder = partial(Encoder, model_directory, images=image_directory, chat=chat)
    encoder = load_encoder()
    max_new_tokens = resolve_max_new_tokens(settings, artifacts)
    requests = {
        benchmark.name: [
            _build_requests(problem.prompt, encoder, options, max_new_tokens, seed)
            for problem in benchmark.problems
        ]
        for benchmark in benchmarks
    }
    journal = Journal(image_directory.with_name(f"{_compute_journal_key(options, model_directory)}.jsonl"))
    pending = _list_pending_requests(requests, journal)

    metadata = {}
    if benchmarks:
        load_model = partial(_load_model, options, model_directory)
        model = load_model()
        metadata = {
            benchmark.name: {"digest": benchmark.digest, **_measure_reference_loss(model, encoder, benchmark)}
            for benchmark in benchmarks
        }
        if options.server_command is None:
            generate_in_parallel(
                model, encoder, (load_model, load_encoder), pending, journal, options.processes
            )
        del model
    if options.server_command or options.harness_command:
        # These commands need the device's memory for their own copy of the model.
        gc.collect()
        torch.cuda.empty_cache()
    if options.server_command:
        with track_progress("Generating", len(pending)) as advance:
            for completion in generate_with_server(
                options, model_directory, encoder, pending, image_directory
            ):
                journal.append(completion)
                advance(1)

    completions = journal.read()
    with Grader() as grader:
        rows = [
            row
            for benchmark in benchmarks
            for row in _grade_benchmark(benchmark, requests[benchmark.name], completions, grader, user_grader)
        ]
    if options.harness_command:
        for task, results in run_harness(options, model_directory, seed).items():
            name = f"{task}-harness" if task in metadata else task
            digest = compute_digest(options.harness_metric, [(result.id, result.gold) for result in results])
            metadata[name] = {"digest": digest, "reference_loss": None, "reference_solutions": 0}
            rows += _convert_harness_results(name, results, encoder)

    subset = compute_subset_digest(artifacts, arm, seed)
    run = {"arm": arm, "seed": seed, "subset": subset, "max_new_tokens": max_new_tokens}
    write_evaluation(rows, metadata, run, output_directory)
    journal.delete()


def _load_model(options: EvaluateSettings, model_directory: Path) -> Any:
    device = loading.get_default_device()
    return loading.load_model(model_directory, loading.resolve_dtype(options.dtype, device), device)


def _compute_journal_key(options: EvaluateSettings, model_directory: Path) -> str:
    """Return a digest of everything that changes a completion and is not in its request's key."""
    code_version = compute_code_version(
        "stepsift.evaluation.generation.local",
        "stepsift.evaluation.generation.server",
        libraries=_GENERATION_LIBRARIES,
    )
    dtype_name = loading.resolve_dtype_name(options.dtype)
    weights_digest = loading.compute_weights_digest(model_directory)
    return compute_digest(weights_digest, dtype_name, options.server_command, code_version)


def _build_requests(
    prompt: Prompt, encoder: Encoder, options: EvaluateSettings, max_new_tokens: int, seed: int
) -> list[Request]:
    """Build the greedy request and the sampled ones. Each has its own seed, so batching does not change it."""
    try:
        tokens = tuple(encoder.encode_prompt(prompt))
    except Rejection as rejection:
        raise StepsiftError(
            f"The model cannot take the benchmark question {prompt.question[:60]!r}: {rejection.detail}"
        ) from rejection
    limit = min(max_new_tokens, encoder.max_tokens - len(tokens))
    key = compute_digest(tokens, prompt.images, limit, encoder.stop_ids)
    requests = [Request(key, prompt, tokens, limit)]
    for sample in range(options.samples):
        digest = compute_digest(prompt.to_json(), options.temperature, options.top_p, seed, sample)
        sampling = (options.temperature, options.top_p, int(digest[:7], 16))
        requests.append(Request(compute_digest(key, digest), prompt, tokens, limit, *sampling))
    return requests


def _list_pending_requests(requests: dict[str, list[list[Request]]], journal: Journal) -> list[Request]:
    """List the distinct requests that fit the model's context and have no saved completion."""
    distinct = {
        request.key: request
        for benchmark in requests.values()
        for samples in benchmark
        for request in samples
        if request.max_new_tokens > 0
    }
    saved_keys = journal.read().keys() & distinct.keys()
    if saved_keys:
        logger.info(f"Resuming from {len(saved_keys):,} saved generations.")
    return [request for key, request in distinct.items() if key not in saved_keys]


def _measure_reference_loss(model: Any, encoder: Encoder, benchmark: Benchmark) -> dict[str, Any]:
    solved = [(problem.prompt, problem.solution) for problem in benchmark.problems if problem.solution]
    encoded = encoder.encode([prompt for prompt, _ in solved], [text for _, text in solved]) if solved else []
    accepted = [conversation for conversation in encoded if not isinstance(conversation, Rejection)]
    return {
        "reference_loss": fmean(compute_response_losses(model, encoder, accepted)) if accepted else None,
        "reference_solutions": len(accepted),
    }


def _grade_benchmark(
    benchmark: Benchmark,
    requests: list[list[Request]],
    completions: dict[str, Completion],
    grader: Grader,
    user_grader: Callable[[Generation], Grade] | None,
) -> Iterator[Row]:
    for index, (problem, samples) in enumerate(zip(benchmark.problems, requests, strict=True)):
        question = problem.prompt.question
        for sample, request in enumerate(samples):
            completion = completions.get(request.key)
            if completion is None:
                completion, grade = Completion(request.key, "", 0, False), Grade("too_long")
            elif user_grader is None:
                grade = grader.grade(problem.gold, completion.text, completion.finished, question)
            elif completion.finished:
                generation = Generation(
                    benchmark.name, question, problem.gold, problem.record, completion.text
                )
                grade = user_grader(generation)
            else:
                grade = Grade("cut_off")
            yield _build_row(benchmark.name, index, sample, question, problem.gold, completion, grade)


def _convert_harness_results(name: str, results: list[HarnessResult], encoder: Encoder) -> Iterator[Row]:
    for index, result in enumerate(results):
        token_count = len(encoder.tokenizer.encode(result.text, add_special_tokens=False))
        completion = Completion(result.id, result.text, token_count, result.finished)
        grade = Grade(
            "correct" if result.correct else "wrong" if result.finished else "cut_off", result.answer
        )
        yield _build_row(name, index, 0, result.question, result.gold, completion, grade)


def _build_row(
    benchmark: str,
    index: int,
    sample: int,
    question: str,
    gold: str | None,
    completion: Completion,
    grade: Grade,
) -> Row:
    return {
        "benchmark": benchmark,
        "problem": index,
        "sample": sample,
        "question": question,
        "gold": gold,
        "text": completion.text,
        "n_tokens": completion.n_tokens,
        "finished": completion.finished,
        "answer": grade.answer,
        "outcome": grade.outcome,
        "correct": grade.outcome == "correct",
    }
