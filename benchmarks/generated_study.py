"""Train the demo's student on each method's subset of generated pools, and compare it with the controls.

    python -m benchmarks.generated_study WORK

The default selection was designed on generator seed 100. A second run on the same WORK resumes.
A GPU takes minutes, and a CPU core over a minute a model.
"""

import argparse
import os
from collections import defaultdict
from collections.abc import Sequence
from itertools import batched, chain, product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from tokenizers import Tokenizer

from benchmarks.student_ensemble import BATCH_SIZE, StudentRun, grade_ensemble, train_ensemble
from benchmarks.support import (
    Row,
    create_process_pool,
    format_difference,
    join_labels,
    print_table,
    read_rows,
    score_pool,
    write_pool,
)
from stepsift.demo.generate import write_demo
from stepsift.demo.student import write_student
from stepsift.methods.arms import select_arms
from stepsift.modeling.allocator import configure_allocator
from stepsift.modeling.loading import get_default_device
from stepsift.settings.file import override_settings
from stepsift.utils.storage import compute_digest

QUESTION_COUNT, TEST_QUESTION_COUNT, EPOCHS = 2500, 500, 8
_MAX_ENSEMBLE_SIZE = 120
WARMUP = {"warmup.epochs": EPOCHS, "warmup.batch_size": BATCH_SIZE, "warmup.learning_rate": 3e-3}
CONTROLS = ["random", "random_tokens"]
FULL_POOL = "full_equal_updates"
MORE_ARMS = [
    FULL_POOL,
    "random_candidate",
    "vote",
    "true_labels",
    "text_only",
    "grace",
    "casl",
    "sift_with_grace",
    "sift_with_casl",
]
VARIANTS = {
    "true_labels": {"method": "random_candidate", "where": "flaw = 'none'"},
    "text_only": {"candidate_score": "sift - sift_fluency"},
}


def generate_pool(kind: str, seed: int, directory: Path) -> list[Row]:
    """Return the demo's pool, or one of as many questions with one candidate each, or its sound traces."""
    write_demo(directory, seed, QUESTION_COUNT * (4 if kind == "single" else 1), TEST_QUESTION_COUNT)
    rows = read_rows(directory / "pool.jsonl")
    if kind == "single":
        return [rows[start + start // 4 % 4] for start in range(0, len(rows), 4)]
    return [row for row in rows if row["flaw"] == "none" or kind != "flawless"]


def plan_runs(
    kind: str, generator_seed: int, arguments: argparse.Namespace
) -> tuple[Path, list[Row], dict[float, dict[str, list[StudentRun]]]]:
    """Score one pool with a warmed-up student. Return its directory, its rows, and the runs of each ratio and arm."""
    directory = arguments.work / f"{kind}-{generator_seed}"
    rows = generate_pool(kind, generator_seed, directory)
    write_student([f"{row['question']}\n{row['response']}" for row in rows], directory / "model")
    seeds = [generator_seed * arguments.seeds + index for index in range(arguments.seeds)]
    values = {"model.name": str(directory / "model"), "study.seeds": seeds, "study.variants": VARIANTS}
    settings, artifacts = write_pool(rows, directory / "scores", WARMUP | values)
    score_pool(settings, artifacts)
    table = join_labels(pd.read_parquet(artifacts.scores), artifacts, rows)
    row_index = table.set_index("id")["row"] - 1
    runs = {ratio: defaultdict(list) for ratio in arguments.ratios}
    for ratio in arguments.ratios:
        more_arms = arguments.more_arms if kind == "standard" and ratio == arguments.ratios[0] else []
        arms = ["selected", *arguments.controls, *(arm for arm in more_arms if arm != FULL_POOL)]
        # The variants' own filters must not shrink their budget.
        budget = {"select.count": int(np.ceil(ratio * len(table))), "study.arms": arms}
        for (arm, seed), ids in select_arms(override_settings(settings, budget), table).items():
            step_count = -(-EPOCHS * len(ids) // BATCH_SIZE)
            runs[ratio][arm].append(StudentRun(row_index[ids].to_numpy(), seed, step_count))
        if FULL_POOL in more_arms:
            selected = runs[ratio]["selected"]
            runs[ratio][FULL_POOL] = [
                StudentRun(row_index.to_numpy(), run.seed, run.step_count) for run in selected
            ]
    return directory, rows, runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--kinds", nargs="+", default=["standard", "single", "flawless"])
    parser.add_argument("--generator-seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--seeds", type=int, default=5, help="training seeds for each generator seed")
    parser.add_argument("--ratios", nargs="+", type=float, default=[0.2, 0.05])
    parser.add_argument(
        "--more-arms", nargs="*", default=MORE_ARMS, help="for the standard pool's first ratio"
    )
    parser.add_argument("--workers", type=int, default=min(6, os.cpu_count()), help="processes")
    parser.add_argument("--controls", nargs="+", default=CONTROLS)
    arguments = parser.parse_args()

    with create_process_pool(arguments.workers) as workers:
        futures = {
            (kind, seed): workers.submit(plan_runs, kind, seed, arguments)
            for kind in arguments.kinds
            for seed in arguments.generator_seeds
        }
    plans = {key: future.result() for key, future in futures.items()}
    on_gpu = torch.cuda.is_available()
    with create_process_pool(1 if on_gpu else arguments.workers) as workers:
        for kind, ratio in product(arguments.kinds, arguments.ratios):
            pools = [plans[kind, seed] for seed in arguments.generator_seeds]
            jobs = []
            for directory, rows, runs in pools:
                pending = [
                    run
                    for run in chain.from_iterable(zip(*runs[ratio].values(), strict=True))
                    if not get_grades_path(directory, run).exists()
                ]
                groups = batched(pending, _MAX_ENSEMBLE_SIZE if on_gpu else 1, strict=False)
                jobs += [workers.submit(train_and_grade, directory, rows, group) for group in groups]
            for job in jobs:
                job.result()
            correct, soundness = defaultdict(list), defaultdict(list)
            for directory, rows, runs in pools:
                for arm, arm_runs in runs[ratio].items():
                    correct[arm].append(
                        np.array([np.load(get_grades_path(directory, run)) for run in arm_runs])
                    )
                    soundness[arm] += [
                        np.mean([rows[index]["flaw"] == "none" for index in run.rows]) for run in arm_runs
                    ]
            print_table(f"{kind}, {ratio:.0%}", summarize_arms(correct, soundness))


def get_grades_path(directory: Path, run: StudentRun) -> Path:
    return directory / f"{compute_digest(run.rows.tolist(), run.seed, run.step_count)}.npy"


def train_and_grade(directory: Path, rows: list[Row], runs: Sequence[StudentRun]) -> None:
    configure_allocator()
    tokenizer = Tokenizer.from_file(str(directory / "model" / "tokenizer.json"))
    ensemble = train_ensemble(tokenizer, rows, runs, get_default_device())
    for run, grades in zip(
        runs, grade_ensemble(ensemble, tokenizer, read_rows(directory / "test.jsonl")), strict=True
    ):
        np.save(get_grades_path(directory, run), grades)


def summarize_arms(correct: dict[str, list[np.ndarray]], soundness: dict[str, list[float]]) -> dict[str, Row]:
    """`correct` has one array [seeds, questions] per generator seed, since each has test questions of its own."""
    return {
        arm: {
            "Sound": f"{np.mean(soundness[arm]):.0%}",
            "Accuracy": f"{100 * np.mean(grades):.1f}",
            "By model": ", ".join(f"{100 * accuracy:.0f}" for accuracy in np.mean(grades, axis=2).ravel()),
            **{
                f"Against {control}": format_difference(grades, correct[control])
                for control in CONTROLS[: 2 if arm == "selected" else arm not in CONTROLS]
                if control in correct
            },
        }
        for arm, grades in correct.items()
    }


if __name__ == "__main__":
    main()
