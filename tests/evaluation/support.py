import pandas as pd

from stepsift.artifacts import Artifacts
from stepsift.tasks.evaluate import run_evaluate
from stepsift.utils.storage import read_json
from tests.support import settings_with, write_jsonl

ROWS = [{"question": f"What is {n} + {n}?", "answer": f"Double {n}.\n#### {2 * n}"} for n in range(1, 5)]
# What the `trained_model` fixture answers. The last response is wrong.
RESPONSES = [*(row["answer"] for row in ROWS[:3]), "Double 4.\n#### 9"]


def prepare_evaluation(directory, model_directory, rows=ROWS, **options):
    defaults = {
        "benchmarks": [str(write_jsonl(directory / "sums.jsonl", rows))],
        "max_new_tokens": 24,
        "dtype": "float32",
    }
    values = {f"evaluate.{key}": value for key, value in (defaults | options).items()}
    settings = settings_with({"model.name": str(model_directory), **values})
    return settings, Artifacts.from_score_directory(directory)


def read_evaluation(artifacts):
    directory = artifacts.get_evaluation_directory()
    return pd.read_parquet(directory / "generations.parquet"), read_json(directory / "results.json")[
        "benchmarks"
    ]


def evaluate_model(directory, model_directory, rows=ROWS, **options):
    """Return the generations, and the metrics by benchmark."""
    settings, artifacts = prepare_evaluation(directory, model_directory, rows, **options)
    run_evaluate(settings, artifacts)
    return read_evaluation(artifacts)
