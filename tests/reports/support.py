import pandas as pd
import pyarrow as pa

from stepsift.analysis.metrics import collect_metrics
from stepsift.analysis.ranked_pool import rank_pool
from stepsift.artifacts import Artifacts
from stepsift.evaluation.results import (
    GENERATIONS_FILE,
    RESULTS_FILE,
    compute_benchmark_metrics,
    compute_subset_digest,
)
from stepsift.methods.subset import load_selection_table
from stepsift.settings.file import save_settings
from stepsift.tasks.debias import run_debias
from stepsift.tasks.ingest import run_ingest
from stepsift.tasks.score import run_score
from stepsift.tasks.validate import run_validate
from stepsift.utils.storage import write_json, write_table
from tests.support import settings_with, write_jsonl

MARKUP = "<script>document.title='run'</script>[bold]{{ 1 }} $x^{$ 中文"
BENCHMARKS = ("sums", MARKUP)
# Correct answers out of 100, for each seed.
CORRECT_COUNTS = {
    None: [10],
    "selected": [60, 62],
    "random": [40, 42],
    "sift_5pct": [20, 21],
    "random_5pct": [21, 20],
    "random_tokens": [45, 44],
    "full": [50, 50],
}


def generate_pool_rows():
    """Return 20 questions with two candidates each, a duplicate and a long trace. Every fifth has a wrong candidate."""
    rows = [
        {
            "question": f"What is ${n} + {n}$? {MARKUP}",
            "response": f"Take {n}. {MARKUP}\x1b[2J\n{verb} it.\nThe answer is {2 * n + error * (n % 5 == 4)}.",
            "gold": str(2 * n),
            "teacher": teacher,
            "reward": n / 10,
            "id": n,
            "meta": {"level": n % 2},
        }
        for n in range(20)
        for teacher, verb, error in ((f"{MARKUP}\x1b[2J", "Double", 0), ("plain | one", "Add a copy of", 1))
    ]
    return [*rows, rows[0], {"question": "Too long?", "response": "Yes, " * 400}]


def score_pool(directory, model, rows, values=None):
    pool_path = write_jsonl(directory / "pool.jsonl", rows)
    defaults = {
        "model.name": str(model),
        "model.max_tokens": 400,
        "score.dtype": "float32",
        "study.seeds": [0],
    }
    settings = settings_with(defaults | {"pool.paths": [str(pool_path)]} | (values or {}))
    artifacts = Artifacts.from_score_directory(directory / "scores")
    save_settings(settings, artifacts.root / "params.yaml")
    run_ingest(settings, artifacts)
    run_validate(settings, artifacts)
    run_score(settings, artifacts, model)
    run_debias(settings, artifacts)
    return settings, artifacts


def compute_metrics(settings, artifacts):
    table = load_selection_table(settings, artifacts)
    return collect_metrics(settings, artifacts, table, rank_pool(settings, table))


def write_evaluation(artifacts, arm, seed, correct_count, digest="same"):
    """Write an evaluation in which the first `correct_count` of each benchmark's 100 questions are correct."""
    outcomes = ["correct"] * correct_count + ["wrong"] * (99 - correct_count) + ["bad_reference"]
    rows = pd.DataFrame({"problem": range(100), "sample": 0, "outcome": outcomes, "finished": True})
    rows = rows.assign(correct=rows["outcome"] == "correct", n_tokens=9)
    metrics = {"digest": digest, **compute_benchmark_metrics(rows), "reference_loss": 1.5}
    results = {
        "subset": compute_subset_digest(artifacts, arm, seed),
        "benchmarks": dict.fromkeys(BENCHMARKS, metrics),
    }
    generations = pd.concat(rows.assign(benchmark=name) for name in BENCHMARKS)
    write_table(
        pa.Table.from_pandas(generations), artifacts.get_evaluation_directory(arm, seed) / GENERATIONS_FILE
    )
    write_json(results, artifacts.get_evaluation_directory(arm, seed) / RESULTS_FILE)
