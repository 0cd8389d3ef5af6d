"""Fine-tune SmolLM2 on each method's subset of real pools, and compare the models with the controls.

    python -m benchmarks.study DATA/pools WORK

The pools' labels are removed before selection. A second run on the same WORK resumes. It needs a GPU.
"""

import argparse
import gc
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.support import (
    create_process_pool,
    format_difference,
    join_labels,
    print_table,
    read_rows,
    score_pool,
    write_pool,
)
from stepsift.artifacts import Artifacts
from stepsift.evaluation.results import GENERATIONS_FILE, RESULTS_FILE, compute_subset_digest
from stepsift.settings import Settings
from stepsift.settings.file import parse_assignments
from stepsift.tasks.select import run_select
from stepsift.utils.storage import read_json, remove_path

POOLS = ["mixed", "noisy", "single", "verified"]
ARMS = ["selected", "random", "random_tokens", "random_candidate", "vote", "grace", "casl"]
SETTINGS = {"sft.batch_size": 32, "sft.pack_tokens": 8192, "evaluate.max_new_tokens": 256}


def prepare_arms(settings: Settings, artifacts: Artifacts) -> None:
    score_pool(settings, artifacts)
    run_select(settings, artifacts)


def is_evaluated(artifacts: Artifacts, arm: str, seed: int) -> bool:
    path = artifacts.get_evaluation_directory(arm, seed) / RESULTS_FILE
    return path.exists() and read_json(path)["subset"] == compute_subset_digest(artifacts, arm, seed)


def train_and_evaluate(
    settings: Settings, artifacts: Artifacts, arm: str, seed: int, deadline: float
) -> None:
    import torch

    from stepsift.tasks.evaluate import run_evaluate
    from stepsift.tasks.sft import run_sft

    if not is_evaluated(artifacts, arm, seed) and time.time() < deadline:
        for run_stage in (run_sft, run_evaluate):
            run_stage(settings, artifacts, arm, seed)
            gc.collect()
            torch.cuda.empty_cache()  # The other workers need the memory.
        remove_path(artifacts.get_model_directory(arm, seed))


def print_results(name: str, settings: Settings, artifacts: Artifacts, rows: list[dict]) -> None:
    scores = join_labels(pd.read_parquet(artifacts.scores), artifacts, rows).set_index("id")
    correct = {}
    for arm in settings.study.arms:
        seeds = [seed for seed in settings.study.seeds if is_evaluated(artifacts, arm, seed)]
        paths = [artifacts.get_evaluation_directory(arm, seed) / GENERATIONS_FILE for seed in seeds]
        if paths:
            correct[arm] = np.array([pd.read_parquet(path, columns=["correct"])["correct"] for path in paths])
    table = {}
    for arm, results in correct.items():
        subset = scores.loc[pd.read_parquet(artifacts.get_arm_path(arm, settings.study.seeds[0]))["id"]]
        table[arm] = {
            "Traces": len(subset),
            "Tokens": subset["n_tokens"].sum(),
            "Right": f"{subset['eval_correct'].mean():.0%}",
            "Accuracy": f"{100 * results.mean():.1f}",
            "By seed": ", ".join(f"{100 * accuracy:.1f}" for accuracy in results.mean(axis=1)),
        }
        for control in ("random", "random_tokens") if arm == "selected" else ("random",):
            if control in correct and control != arm:
                table[arm][f"Against {control}"] = format_difference([results], [correct[control]])
    print_table(name, table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="directory of NAME.jsonl.gz pools and word_problems.jsonl.gz")
    parser.add_argument("work", type=Path)
    parser.add_argument("--pools", nargs="+", default=POOLS)
    parser.add_argument("--arms", nargs="+", default=ARMS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=8, help="models that train at the same time")
    parser.add_argument("--minutes", type=float, default=14, help="start no model after this time")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="any setting, such as model.name")
    arguments = parser.parse_args()
    started = time.time()

    values = SETTINGS | {
        "evaluate.benchmarks": [str(arguments.data / "word_problems.jsonl.gz")],
        "study.arms": arguments.arms,
        "study.seeds": list(range(arguments.seeds)),
        **parse_assignments(arguments.set),
    }
    pools = {name: read_rows(arguments.data / f"{name}.jsonl.gz") for name in arguments.pools}
    studies = {name: write_pool(rows, arguments.work / name, values) for name, rows in pools.items()}
    with create_process_pool(arguments.workers) as workers:
        list(workers.map(prepare_arms, *zip(*studies.values(), strict=True)))
        futures = [
            workers.submit(train_and_evaluate, *study, arm, seed, started + 60 * arguments.minutes)
            for arm in arguments.arms
            for seed in range(arguments.seeds)
            for study in studies.values()
        ]
        for future in futures:
            future.result()
    for name, study in studies.items():
        print_results(name, *study, pools[name])
    print(f"\nThe study took {time.time() - started:.0f} s.")


if __name__ == "__main__":
    main()
