"""The contenders of scoring.py, and the peak matmul throughput. Data-Juicer's runs where stepsift is not installed."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.parquet as pq
import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def count_response_tokens(rows):
    return sum(len(row["tokens"]) - row["n_prompt"] - 1 for row in rows)


def measure_seconds(run_workload):
    started = time.perf_counter()
    run_workload()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started


def time_stepsift(model, table, image_directory):
    from stepsift.scoring.job import ScoringJob, find_image_probe
    from stepsift.scoring.shards import Shards, get_tokens_per_shard
    from stepsift.scoring.worker import ScoringWorker

    worker = ScoringWorker(ScoringJob(model, "auto", image_directory, find_image_probe([table])))

    if not table["images"][0].as_py():
        # The plain contender's trial warms it up in the same way.
        list(worker.score_shards([table.slice(0, len(table) // 6)]))

    def run_workload():
        shards = Shards.from_spans(
            [table], image_directory.with_name("spill"), get_tokens_per_shard(model, DEVICE.type == "cuda")
        )
        assert sum(map(len, worker.score_shards(shards))) == len(table)

    return count_response_tokens(table.to_pylist()) / measure_seconds(run_workload), "every score"


def time_plain_loop(model_directory, table, image_directory):
    """Time the model's own loss on length-sorted batches, at the dtype and batch size that a trial finds fastest."""
    from torch.nn.utils.rnn import pad_sequence

    from stepsift.modeling.backbone import build_model_inputs
    from stepsift.modeling.loading import load_model, resolve_dtype
    from stepsift.tokenization.encoder import Encoder

    rows = sorted(table.to_pylist(), key=lambda row: len(row["tokens"]))
    image_inputs = (
        Encoder(model_directory, images=image_directory).image_inputs if rows[0]["images"] else None
    )

    @torch.inference_mode()
    def score_rows(model, rows, size):
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            tokens = pad_sequence([torch.tensor(row["tokens"]) for row in batch], batch_first=True)
            labels = torch.full_like(tokens, -100)
            for index, row in enumerate(batch):
                scored = slice(row["n_prompt"], len(row["tokens"]) - 1)
                labels[index, scored] = tokens[index, scored]
            inputs = build_model_inputs(model, tokens.numpy(), tuple(batch[0]["images"]), image_inputs)
            model(**inputs, labels=labels.to(DEVICE), use_cache=False).loss.item()

    middle = rows[len(rows) // 2 :]
    max_tokens = 32768 if DEVICE.type == "cuda" else 2048
    sizes = [1] + [
        2**n for n in range(1, 9) if 2**n * len(middle[0]["tokens"]) <= max_tokens and not image_inputs
    ]
    trial, timings = middle[: sizes[-1]], {}
    # Where a GPU has bfloat16, float32 is so much slower that its trial would take most of the benchmark's time.
    for dtype in (
        [resolve_dtype("auto", DEVICE)] if DEVICE.type == "cuda" else [torch.bfloat16, torch.float32]
    ):
        model = load_model(model_directory, dtype, DEVICE)
        for size in sizes:
            try:
                if len(trial) > 1:
                    score_rows(model, trial, size)
                timings[dtype, size] = measure_seconds(lambda: score_rows(model, trial, size))  # noqa: B023
            except torch.OutOfMemoryError:
                break
        del model
    dtype, size = min(timings, key=timings.get)
    model = load_model(model_directory, dtype, DEVICE)
    reset_peak_memory()
    speed = count_response_tokens(rows) / measure_seconds(lambda: score_rows(model, rows, size))
    return speed, f"{str(dtype).removeprefix('torch.')}, batch {size}"


def time_data_juicer(model, table, _):
    from data_juicer.ops.filter.llm_perplexity_filter import LLMPerplexityFilter
    from data_juicer.utils.constant import Fields

    operator = LLMPerplexityFilter(str(model), query_template="{question}", response_template="{response}")

    def score_rows(rows):
        for row in rows:
            operator.compute_stats_single(
                {"question": row["question"], "response": row["response"], Fields.stats: {}}
            )

    rows = table.to_pylist()
    score_rows([{"question": "Ready?", "response": "Yes, ready."}])
    return count_response_tokens(rows) / measure_seconds(lambda: score_rows(rows)), "perplexity only"


def measure_peak_flops():
    """Return the FLOP/s of the fastest matrix products: large ones, or on a CPU one per core on packed weights."""
    from stepsift.modeling.kernels.linear import PackedLinear, is_packable

    rates = []
    for dtype in (torch.bfloat16, torch.float32):
        for size in (4096, 8192) if DEVICE.type == "cuda" else (1024, 2048):
            left, right = torch.randn(2, size, size, device=DEVICE, dtype=dtype)
            rates += [2 * size**3 / measure_seconds(lambda: left @ right.T) for _ in range(10)]  # noqa: B023
        if is_packable(left):
            cores, rows = torch.get_num_threads(), left[:512]
            layer = PackedLinear(right[:512], None)
            with ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,)) as pool:
                for _ in range(5):
                    elapsed_seconds = measure_seconds(lambda: list(pool.map(layer, [rows] * 100 * cores)))  # noqa: B023
                    rates.append(100 * cores * 2 * 512 * 512 * size / elapsed_seconds)
            torch.set_num_threads(cores)
    return max(rates)


def count_useful_flops(model_directory, table):
    """Return the FLOPs per response token that no scorer can avoid, counting every shared prefix once."""
    from transformers import AutoConfig, AutoModelForCausalLM

    from stepsift.modeling.packing import get_shared_prefix_length
    from stepsift.scoring.signals import build_tokenized_traces

    config = AutoConfig.from_pretrained(model_directory)
    with torch.device("meta"):
        backbone_parameters = AutoModelForCausalLM.from_config(config).base_model.num_parameters(
            exclude_embeddings=True
        )
    width = config.num_attention_heads * (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    traces = sorted(build_tokenized_traces(table), key=lambda trace: trace.tokens.tobytes())
    flops = 0
    for previous, trace in zip([None, *traces], traces, strict=False):
        shared, length = get_shared_prefix_length(previous, trace) if previous else 0, len(trace.inputs)
        flops += 2 * backbone_parameters * (length - shared) + 2 * config.num_hidden_layers * width * (
            length**2 - shared**2
        )
    return flops / count_response_tokens(table.to_pylist()) + 2 * config.hidden_size * config.vocab_size


def reset_peak_memory():
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")


def get_peak_gigabytes():
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated() / 1e9
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9


if __name__ == "__main__":
    name, model, path, image_directory = sys.argv[1], *map(Path, sys.argv[2:])
    contender = {"stepsift": time_stepsift, "plain": time_plain_loop, "data-juicer": time_data_juicer}[name]
    speed, remark = contender(model, pq.read_table(path), image_directory)
    print(json.dumps({"tokens_per_second": speed, "gigabytes": get_peak_gigabytes(), "remark": remark}))
