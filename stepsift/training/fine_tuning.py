"""Fine-tuning a model on a set of traces. PyTorch is imported only when there is something to train."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa

from stepsift.errors import StepsiftError
from stepsift.modeling.loading import compute_weights_digest
from stepsift.settings import Settings
from stepsift.settings.training import TrainingConfig
from stepsift.tokenization.responses import resolve_thinking
from stepsift.training.data import TrainingSet, encode_traces
from stepsift.training.job import SUMMARY_FILE, TrainingJob
from stepsift.utils.code_version import compute_code_version
from stepsift.utils.console import format_count
from stepsift.utils.storage import (
    atomic_write,
    compute_digest,
    compute_file_digest,
    read_json,
    remove_path,
    write_json,
)

logger = logging.getLogger(__name__)

TRACE_COLUMNS = ["id", "prompt", "response"]


def fine_tune_model(
    settings: Settings,
    section: Literal["warmup", "sft"],
    seed: int,
    base_directory: Path,
    traces: Iterable[pa.Table],
    image_directory: Path,
    cache_directory: Path,
    output_directory: Path,
) -> None:
    """Train the model in `base_directory`, and save it with its tokenizer and `training.json`.

    Args:
        section: The section of `settings` that configures the training.
        traces: Tables with `TRACE_COLUMNS`. They are read twice, so an iterator is first copied to a list.
        cache_directory: Holds the encoded traces and the checkpoints until the model is saved.
    """
    from stepsift.tokenization.encoder import Encoder
    from stepsift.training.launch import launch_training

    name = output_directory.name
    work_directory = cache_directory / "training" / name
    traces = list(traces) if iter(traces) is traces else traces
    chat = resolve_thinking(settings.chat, traces)
    encoder = Encoder(base_directory, settings.model.max_tokens, image_directory, chat)
    data_path = work_directory / "traces.arrow"
    rejection_counts = dict(sorted(encode_traces(traces, encoder, data_path).items()))
    del traces
    data = TrainingSet(data_path)
    _report_rejections(name, len(data), rejection_counts)

    config: TrainingConfig = getattr(settings, section)
    checkpoint_key = compute_digest(
        compute_code_version("stepsift.training.trainer", libraries=("torch", "transformers")),
        config.model_dump(mode="json", exclude={"checkpoint_minutes", "pack_tokens"}),
        seed,
        compute_weights_digest(base_directory),
        compute_file_digest(data_path),
    )
    control_token_ids = {encoder.end_of_turn}
    if config.lora_rank:
        control_token_ids |= encoder.tokenizer.added_tokens_decoder.keys() & data.list_token_ids()
    with atomic_write(output_directory) as temporary_path:
        launch_training(
            TrainingJob(
                section=section,
                name=name,
                config=config,
                seed=seed,
                base_directory=base_directory,
                image_directory=image_directory,
                data_path=data_path,
                stop_ids=encoder.stop_ids,
                control_token_ids=sorted(control_token_ids),
                checkpoint_directory=work_directory / "checkpoints",
                checkpoint_key=checkpoint_key,
                output_directory=temporary_path,
            )
        )
        encoder.save(temporary_path)
        summary: dict[str, Any] = {
            "traces": len(data),
            "tokens": data.count_response_tokens(),
            "left_out": rejection_counts,
            "thinking": chat.thinking,
            **read_json(temporary_path / SUMMARY_FILE),
        }
        write_json(summary, temporary_path / SUMMARY_FILE)
    remove_path(work_directory)
    curve = summary["curve"]
    losses = " to ".join(f"{point['loss']:.3f}" for point in curve[:1] + curve[1:][-1:])
    logger.info(
        f"Trained {name} on {format_count(len(data), 'trace')} in {format_count(summary['steps'], 'step')}, "
        f"loss {losses}."
    )


def _report_rejections(name: str, accepted_count: int, rejection_counts: dict[str, int]) -> None:
    reasons = ", ".join(f"{reason}: {count:,}" for reason, count in rejection_counts.items())
    if accepted_count == 0:
        cause = (
            f"The model rejects all of them ({reasons}). Check the model, model.max_tokens and chat.thinking."
            if rejection_counts
            else "Its selection is empty: raise its budget."
        )
        raise StepsiftError(f"{name} has no trace to train on. {cause}")
    if rejection_counts:
        logger.warning(f"{name}: skipping the traces that this model rejects ({reasons}).")
