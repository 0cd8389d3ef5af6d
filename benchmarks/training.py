"""Fine-tuning against a plain padded Trainer, and its peak memory against the prediction.

    python benchmarks/training.py POOL [--model M] [--traces 48] [--max-tokens 768] [--micro-batches 8 4]

POOL is a JSONL file with `question` and `response` (or `answer`). Longer traces are skipped, not truncated. Both
sides run the same steps with fused AdamW at the machine's best precision. The plain side trains all parameters,
and is timed at each micro-batch size with gradient accumulation. Each runs in a new process, and its first two
steps are not timed. Peak memory is that of tensors on a GPU, and the process's resident set on a CPU.
"""

import argparse
import json
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import pyarrow as pa
import torch
from transformers import DataCollatorForSeq2Seq, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from stepsift.errors import Rejection
from stepsift.modeling.loading import get_default_device, load_model, resolve_dtype, resolve_model
from stepsift.prompt import Prompt
from stepsift.settings import Settings
from stepsift.settings.training import TrainingConfig
from stepsift.tokenization.encoder import Encoder
from stepsift.training.data import StepBatches, TrainingSet, encode_traces
from stepsift.training.job import TrainingJob
from stepsift.training.trainer import PackedTrainer, build_trainer

UNTIMED_STEPS = 2


class Measurement(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_bytes: int
    predicted_bytes: int | None
    last_loss: float


class StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[tuple[float, float]] = []

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self.times.append((time.perf_counter(), time.process_time()))
            self.last_loss = logs["loss"]


def build_plain_trainer(job: TrainingJob, micro_batch_size: int) -> Trainer:
    batches = StepBatches(TrainingSet(job.data_path), job.config, job.seed)
    rows = [
        {"input_ids": trace.tokens.tolist(), "labels": [-100] * trace.n_prompt + trace.targets.tolist()}
        for step in range(len(batches))
        for trace in batches[step]
    ]
    device = get_default_device()
    arguments = TrainingArguments(
        output_dir=str(job.checkpoint_directory),
        num_train_epochs=1,
        per_device_train_batch_size=micro_batch_size,
        gradient_accumulation_steps=job.config.batch_size // micro_batch_size,
        train_sampling_strategy="sequential",
        learning_rate=job.config.learning_rate,
        optim="adamw_torch_fused",
        bf16=resolve_dtype("auto", device) == torch.bfloat16,
        use_cpu=device.type == "cpu",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    encoder = Encoder(job.base_directory)
    encoder.tokenizer.pad_token_id = encoder.end_of_turn
    model = load_model(job.base_directory, torch.float32, device)
    return Trainer(model, arguments, DataCollatorForSeq2Seq(encoder.tokenizer), rows)


def measure_training(job: TrainingJob, micro_batch_size: int | None) -> Measurement:
    """Train with the plain Trainer at `micro_batch_size`, or with stepsift's if that is None."""
    timer = StepTimer()
    trainer = build_trainer(job) if micro_batch_size is None else build_plain_trainer(job, micro_batch_size)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(timer)
    trainer.train()
    (start_wall, start_cpu), (end_wall, end_cpu) = timer.times[UNTIMED_STEPS - 1], timer.times[-1]
    peak_bytes = (
        torch.cuda.max_memory_allocated() or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    )
    predicted_bytes = trainer.plan.peak_bytes if isinstance(trainer, PackedTrainer) else None
    return Measurement(
        end_wall - start_wall, end_cpu - start_cpu, peak_bytes, predicted_bytes, timer.last_loss
    )


def sample_accepted_traces(pool_path: Path, encoder: Encoder, trace_count: int) -> pa.Table:
    with pool_path.open(encoding="utf-8") as file:
        records = [json.loads(line) for line in file]
    Random(0).shuffle(records)
    rows: list[dict[str, str]] = []
    for record in records:
        prompt, response = (
            Prompt.from_question(record["question"]),
            record.get("response") or record["answer"],
        )
        if not isinstance(encoder.encode([prompt], [response])[0], Rejection):
            rows.append({"id": str(len(rows)), "prompt": prompt.to_json(), "response": response})
        if len(rows) == trace_count:
            break
    return pa.Table.from_pylist(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pool", type=Path)
    parser.add_argument("--model", default=Settings().model.name)
    parser.add_argument("--traces", type=int, default=48)
    parser.add_argument("--max-tokens", type=int, default=768)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--pack-tokens", type=int)
    parser.add_argument("--lora-rank", type=int, default=0)
    parser.add_argument("--micro-batches", type=int, nargs="*", default=[8, 4])
    options = parser.parse_args()

    base_directory = resolve_model(options.model)
    encoder = Encoder(base_directory, options.max_tokens)
    config = TrainingConfig(
        batch_size=options.batch_size,
        learning_rate=1e-5,
        pack_tokens=options.pack_tokens,
        lora_rank=options.lora_rank,
    )
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        job = TrainingJob(
            section="sft",
            name="benchmark",
            config=config,
            seed=0,
            base_directory=base_directory,
            image_directory=directory,
            data_path=directory / "data",
            stop_ids=encoder.stop_ids,
            control_token_ids=[encoder.end_of_turn],
            checkpoint_directory=directory / "checkpoints",
            checkpoint_key="",
            output_directory=directory,
        )
        encode_traces([sample_accepted_traces(options.pool, encoder, options.traces)], encoder, job.data_path)
        data = TrainingSet(job.data_path)
        token_count = data.lengths[
            data.shuffle_rows(len(data), 0)[UNTIMED_STEPS * options.batch_size :]
        ].sum()
        print(f"{len(data)} traces of {data.lengths.min()} to {data.lengths.max()} tokens, ", end="")
        print(f"{get_default_device()}, {torch.get_num_threads()} threads\n")
        print(
            "| Trainer | Tokens/s | Tokens/CPU s | Peak GB | Predicted GB | Last loss | stepsift's speed-up |"
        )
        print("|---" * 7 + "|")
        results = []
        for micro_batch_size in (None, *options.micro_batches):
            with ProcessPoolExecutor(1, get_context("spawn")) as executor:
                results.append(result := executor.submit(measure_training, job, micro_batch_size).result())
            cells = [
                "stepsift" if micro_batch_size is None else f"plain, micro-batch {micro_batch_size}",
                f"{token_count / result.wall_seconds:,.0f}",
                f"{token_count / result.cpu_seconds:,.0f}",
                f"{result.peak_bytes / 1e9:.1f}",
                f"{result.predicted_bytes / 1e9:.1f}" if result.predicted_bytes else "",
                f"{result.last_loss:.3f}",
                f"{result.wall_seconds / results[0].wall_seconds:.2f}×",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
