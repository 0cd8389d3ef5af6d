"""Agreement of the grader with labelled pools, beside math-verify alone, and the accuracy of its votes.

    python benchmarks/grading.py POOL.jsonl.gz ... [--math-verify] [--show 20]

A pool has `question`, `response`, `eval_correct`, and optionally `eval_gold` and `eval_answer`.
"""

import argparse
import gzip
import json
import logging
import random
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow as pa

from stepsift.grading.grader import Grader
from stepsift.grading.traces import grade_traces
from stepsift.prompt import Prompt

type Row = dict[str, Any]


def build_traces(rows: Sequence[Row], with_gold: bool) -> pa.Table:
    return pa.table(
        {
            "prompt": [Prompt.from_question(row["question"]).to_json() for row in rows],
            "response": [row["response"] for row in rows],
            "gold": pa.array([row["eval_gold"] if with_gold else None for row in rows], pa.string()),
        }
    )


def compute_vote_accuracy(rows: Sequence[Row], keys: Sequence[str | None]) -> float:
    """Return the probability that a trace with a most frequent key is correct, averaged over questions."""
    candidates = defaultdict(list)
    for row, key in zip(rows, keys, strict=True):
        candidates[row["question"]].append((key, row["eval_correct"]))
    accuracies = []
    for votes in candidates.values():
        counts = Counter(key for key, _ in votes if key is not None)
        max_count = max(counts.values(), default=0)
        accuracies.append(fmean(correct for key, correct in votes if counts[key] == max_count))
    return fmean(accuracies)


def grade_with_math_verify(rows: Sequence[Row]) -> list[bool]:
    """Grade with math-verify's documented extraction targets: LaTeX, plain expressions and option letters."""
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, StringExtractionConfig, parse, verify

    logging.disable()
    labels = (*"ABCDEFGHIJ", *(f"({letter})" for letter in "ABCDEFGHIJ"))
    results = []
    for row in rows:
        gold = row["eval_gold"]
        if gold in labels:
            expected, targets = [gold, f"({gold})"], [StringExtractionConfig(labels, lowercase=False)]
        else:
            targets = [LatexExtractionConfig(), ExprExtractionConfig()]
            expected = parse(f"${gold}$", targets)
        results.append(verify(expected, parse(row["response"], targets)))
    return results


def measure_pool(rows: Sequence[Row], grader: Grader, math_verify: bool, sample_size: int) -> Row:
    def compute_agreement(results: Sequence[bool | None]) -> float:
        return fmean(bool(result) == row["eval_correct"] for row, result in zip(rows, results, strict=True))

    traces = build_traces(rows, with_gold=False)
    start_time = time.process_time()
    grades = grade_traces(traces, grader)
    metrics = {
        "microseconds_per_trace": 1e6 * (time.process_time() - start_time) / len(rows),
        "with_key": 1 - grades["answer_key"].null_count / len(rows),
        "vote": compute_vote_accuracy(rows, grades["answer_key"].to_pylist()),
    }
    if "eval_gold" not in rows[0]:
        return metrics | {"types": Counter(grades["answer_type"].to_pylist())}
    matches = grade_traces(build_traces(rows, with_gold=True), grader)["matches_gold"].to_pylist()
    generations = [grader.grade(row["eval_gold"], row["response"], question=row["question"]) for row in rows]
    metrics |= {
        "vote_on_labelled_answers": compute_vote_accuracy(rows, [row["eval_answer"] for row in rows]),
        "agreement": compute_agreement([grade.outcome == "correct" for grade in generations]),
        "filter_unknown": matches.count(None) / len(rows),
        "filter_rejects_correct": fmean(
            match is False and row["eval_correct"] for row, match in zip(rows, matches, strict=True)
        ),
    }
    if math_verify:
        metrics["math_verify_agreement"] = compute_agreement(grade_with_math_verify(rows))
    disagreements = [
        (row, grade)
        for row, grade in zip(rows, generations, strict=True)
        if (grade.outcome == "correct") != row["eval_correct"]
    ]
    for row, grade in random.Random(0).sample(disagreements, min(sample_size, len(disagreements))):
        print(
            f"  {grade.outcome} {str(grade.answer)[:40]!r}, gold {row['eval_gold']!r}: {row['response'][-170:]!r}"
        )
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pools", type=Path, nargs="+")
    parser.add_argument("--math-verify", action="store_true", help="also grade with math-verify alone")
    parser.add_argument("--show", type=int, default=0, help="print this many disagreements of each pool")
    arguments = parser.parse_args()
    with Grader() as grader:
        for path in arguments.pools:
            with gzip.open(path) as lines:
                rows = list(map(json.loads, lines))
            metrics = measure_pool(rows, grader, arguments.math_verify, arguments.show)
            rounded = {
                name: round(value, 4) if type(value) is float else value for name, value in metrics.items()
            }
            print(path.name, rounded)


if __name__ == "__main__":
    main()
