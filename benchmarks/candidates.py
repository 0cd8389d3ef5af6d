"""How often the candidate that a method chooses for a question is right, without golds or teachers.

    python -m benchmarks.candidates DATA/pools WORK

The baseline is a majority vote on the pools' own `eval_answer`, with ties broken at random.
"""

import argparse
from pathlib import Path

import pandas as pd

from benchmarks.support import (
    create_process_pool,
    join_labels,
    print_table,
    read_rows,
    score_pool,
    write_pool,
)
from stepsift.methods.selection import rank_traces
from stepsift.settings.file import parse_assignments
from stepsift.settings.selection import SelectSettings

POOLS = ["science", "code_output", "noisy", "mixed", "code_long"]
METHODS = {
    "sift": {},
    "sift, text only": {"candidate_score": "sift - sift_fluency"},
    **{method: {"method": method} for method in ("logp", "casl", "grace", "rsr", "lark", "high_entropy")},
}


def measure_accuracy(path: Path, directory: Path, values: dict) -> dict[str, float]:
    rows = read_rows(path)
    settings, artifacts = write_pool(rows, directory, values)
    score_pool(settings, artifacts)
    # The baselines see every row, exact duplicates included.
    pool = pd.DataFrame(rows).astype({"eval_correct": float})
    accuracy = {"random": pool.groupby("question")["eval_correct"].mean().mean()}
    if "eval_answer" in pool:
        votes = pool.groupby(["question", "eval_answer"])["response"].transform("size").fillna(0)
        winners = pool[votes == votes.groupby(pool["question"]).transform("max")]
        accuracy["majority vote"] = winners.groupby("question")["eval_correct"].mean().mean()
    table = join_labels(pd.read_parquet(artifacts.scores), artifacts, rows)
    for name, select in METHODS.items():
        if settings.score.runs_model or "method" not in select:
            # A question whose candidates are all ineligible counts too, with its best one.
            ranking = rank_traces(table, SelectSettings(per_question=1, **select), 0)
            chosen_ids = ranking["id"][ranking["candidate_rank"] == 1]
            accuracy[name] = table["eval_correct"][table["id"].isin(chosen_ids)].astype(float).mean()
    return {"questions": pool["question"].nunique(), **accuracy}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--pools", nargs="+", default=POOLS)
    parser.add_argument("--workers", type=int, default=1, help="pools that are scored at the same time")
    parser.add_argument(
        "--set", action="append", metavar="KEY=VALUE", help="any setting, such as score.engine=none"
    )
    arguments = parser.parse_args()
    values = {"warmup.ratio": 0, **parse_assignments(arguments.set)}
    with create_process_pool(arguments.workers) as workers:
        futures = {
            name: workers.submit(
                measure_accuracy, arguments.data / f"{name}.jsonl.gz", arguments.work / name, values
            )
            for name in arguments.pools
        }
    print_table("Chosen candidate is right", {name: future.result() for name, future in futures.items()})


if __name__ == "__main__":
    main()
