"""Scoring speed side by side: stepsift with every score, the plain transformers loop, and Data-Juicer.

    python -m benchmarks.scoring --candidates model_solutions.jsonl --single train.jsonl --long math500.jsonl
    python -m benchmarks.scoring --random-qwen3-4b --scale 40

The second form needs no download, no data and no orchestration library: it is for a GPU machine.
Each contender runs in a process of its own, on all cores, and start-up is not timed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.random_model import save_random_qwen3
from benchmarks.scoring_contenders import count_useful_flops, measure_peak_flops
from stepsift.artifacts import Artifacts
from stepsift.modeling.loading import resolve_model
from stepsift.prompt import Prompt
from stepsift.settings import Settings
from stepsift.settings.file import override_settings
from stepsift.utils.storage import read_table

QUESTION_COUNTS = {"candidates": 90, "single": 240, "long": 6, "images": 4}
# The peers are slow, so they get every third question, in order of length.
PEER_STRIDE = 3


def load_workload(name, path, model, count, artifacts):
    from stepsift.tasks.ingest import run_ingest
    from stepsift.tokenization.encoder import Encoder
    from stepsift.tokenization.spans import tokenize_traces

    run_ingest(override_settings(Settings(), {"pool.paths": [path]}), artifacts)
    traces = read_table(artifacts.ingested).sort_by([("question_id", "ascending"), ("id", "ascending")])
    if name != "long":
        traces = traces.filter(pc.field("question_id").isin(pc.unique(traces["question_id"])[:count]))
    tokenized = tokenize_traces(traces, Encoder(model, images=artifacts.images), "auto")
    questions = [Prompt.from_json(text).question for text in tokenized.traces["prompt"].to_pylist()]
    table = tokenized.spans.append_column("question", [questions]).append_column(
        "response", tokenized.traces["response"]
    )
    if name == "long":
        lengths = pc.list_value_length(table["tokens"]).to_numpy()
        table = table.filter((lengths >= 3000) & (lengths <= 8000))
        table = table.take(np.unique(table["question_id"].to_numpy(), return_index=True)[1][:count])
    return table


def generate_workload(name, count):
    """Generate random tokens, with about the lengths of the real workloads."""
    from stepsift.schemas import SPANS

    rng, rows = np.random.default_rng(0), []
    for question in range(count):
        prompt = rng.integers(0, 30_000, rng.integers(50, 130))
        for _ in range(4 if name == "candidates" else 1):
            length = int(rng.integers(3000, 8000) if name == "long" else rng.integers(40, 200))
            rows.append(
                {
                    **dict.fromkeys(("id", "key"), str(len(rows))),
                    "question_id": str(question),
                    "tokens": [*prompt, *rng.integers(0, 30_000, length + 1)],
                    "n_prompt": len(prompt),
                    "token_end": [*range(25, length, 25), length],
                    "images": [],
                }
            )
    return pa.Table.from_pylist(rows, SPANS)


def sample_for_peers(table):
    frame = pa.table(
        {"question": table["question_id"], "length": pc.list_value_length(table["tokens"])}
    ).to_pandas()
    questions = frame.groupby("question")["length"].mean().sort_values().index
    return table.filter(pc.field("question_id").isin(list(questions[PEER_STRIDE // 2 :: PEER_STRIDE])))


def run_contender(python, contender, model, table, artifacts, processes=1):
    """Run a contender, with the table split between some processes. Returns tokens/s, gigabytes and a remark."""
    children = []
    for index in range(processes):
        path = artifacts.root / f"input-{index}.parquet"
        pq.write_table(table.take(np.arange(index, len(table), processes)), path)
        command = [
            python,
            Path(__file__).with_name("scoring_contenders.py"),
            contender,
            model,
            path,
            artifacts.images,
        ]
        threads = {"OMP_NUM_THREADS": "1"} if processes > 1 else {}
        children.append(subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | threads))
    results = [json.loads(process.communicate()[0].splitlines()[-1]) for process in children]
    speed, gigabytes = (sum(result[key] for result in results) for key in ("tokens_per_second", "gigabytes"))
    return speed, gigabytes, results[0]["remark"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random-qwen3-4b", action="store_true")
    parser.add_argument(
        "--data-juicer", metavar="PYTHON", help="interpreter of an environment with py-data-juicer"
    )
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of questions")
    for name in QUESTION_COUNTS:
        parser.add_argument(f"--{name}", metavar="POOL")
    arguments = parser.parse_args()

    peak_flops = measure_peak_flops()
    print(f"Peak matmul throughput: {peak_flops / 1e9:,.0f} GFLOP/s\n")
    print("| Workload | Contender | Response tokens/s | stepsift's lead | Peak GB | Fraction of peak |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        artifacts = Artifacts.from_score_directory(Path(directory))
        model = (
            save_random_qwen3("4b", artifacts.scorer)
            if arguments.random_qwen3_4b
            else resolve_model(arguments.model)
        )
        for name, questions in QUESTION_COUNTS.items():
            count = round(questions * arguments.scale)
            if path := getattr(arguments, name):
                table = load_workload(name, path, model, count, artifacts)
            elif arguments.random_qwen3_4b and name != "images":
                table = generate_workload(name, count)
            else:
                continue
            # An image costs the same however long its responses are, so tokens/s compare only on the same traces.
            peer_sample = table if name == "images" else sample_for_peers(table)
            contenders = [(sys.executable, "stepsift", table, 1), (sys.executable, "plain", peer_sample, 1)]
            if arguments.data_juicer and path and name != "images":
                contenders += [
                    (arguments.data_juicer, "data-juicer", peer_sample, n) for n in (1, os.cpu_count())
                ]
            baseline = None
            for python, contender, workload, processes in contenders:
                speed, gigabytes, remark = run_contender(
                    python, contender, model, workload, artifacts, processes
                )
                baseline = baseline or speed
                utilization = (
                    "" if name == "images" else f"{speed * count_useful_flops(model, table) / peak_flops:.0%}"
                )
                label = f"{contender} ({remark}{', one process per core' * (processes > 1)}; {len(workload)} traces)"
                print(
                    f"| {name} | {label} | {speed:,.0f} | {baseline / speed:.2f}× | {gigabytes:.1f} | {utilization} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
