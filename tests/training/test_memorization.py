"""A model that has memorized its traces must reproduce them from the prompt that evaluation gives it."""

import pytest

from stepsift.evaluation.results import GENERATIONS_FILE
from stepsift.tasks.evaluate import run_evaluate
from stepsift.utils.storage import read_json, read_table
from tests.chat_templates import read_template, save_byte_model
from tests.support import run_stepsift, settings_with, write_jsonl
from tests.training.support import store_traces, train_arm

pytestmark = pytest.mark.slow

FAMILIES = ["qwen3_v2", "qwen3_5_nothink", "deepseek_r1_distill", "glm4_7", "gptoss", "gemma4", "llama3"]
SETTINGS = {
    "sft.max_steps": 150,
    "sft.batch_size": 8,
    "sft.learning_rate": 0.01,
    "sft.dtype": "float32",
    "evaluate.dtype": "float32",
    "evaluate.max_new_tokens": 64,
}


def build_rows(has_reasoning):
    """The reasoning ends in a wrong answer, which only a grader that misses its end would take."""
    reasoning = "<think>\nA: 99\n</think>\n\n" * has_reasoning
    return [
        {"question": f"{n}+1?", "response": f"{reasoning}{n + 1}", "answer": str(n + 1)} for n in range(1, 9)
    ]


@pytest.mark.parametrize("has_reasoning", [pytest.param(False, marks=pytest.mark.extended), True])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_answers_all_the_traces_that_it_has_memorized(artifacts, tmp_path, family, has_reasoning):
    rows = build_rows(has_reasoning)
    model_directory = save_byte_model(tmp_path / "model", read_template(family))
    benchmark = write_jsonl(tmp_path / "test.jsonl", rows)
    settings = settings_with(
        SETTINGS | {"model.name": str(model_directory), "evaluate.benchmarks": [str(benchmark)]}
    )
    store_traces(artifacts, [(row["question"], row["response"]) for row in rows])
    assert read_json(train_arm(artifacts, settings) / "training.json")["thinking"] == has_reasoning
    run_evaluate(settings, artifacts, "full", 0)
    generations = read_table(artifacts.get_evaluation_directory("full", 0) / GENERATIONS_FILE)
    assert generations["correct"].to_pylist() == [True] * 8, generations["text"].to_pylist()


def run_memorization(directory, family, has_reasoning):
    """Return which questions the trained model answers correctly after `stepsift run`."""
    rows = build_rows(has_reasoning)
    values = SETTINGS | {
        "warmup.ratio": 0,
        "clean.benchmark_overlap": False,
        "study.arms": "[full]",
        "study.seeds": "[0]",
    }
    run_stepsift(
        *(
            "init",
            directory / "workspace",
            "--model",
            save_byte_model(directory / "model", read_template(family)),
        ),
        *(
            "--pool",
            write_jsonl(directory / "pool.jsonl", rows),
            "--benchmark",
            write_jsonl(directory / "test.jsonl", rows),
        ),
        *(f"--set={name}={value}" for name, value in values.items()),
    )
    run_stepsift("run", directory / "workspace")
    return read_table(directory / "workspace/artifacts/evaluations/full-0" / GENERATIONS_FILE)[
        "correct"
    ].to_pylist()


@pytest.mark.extended
def test_a_memorized_pool_is_answered_through_the_whole_pipeline(tmp_path):
    assert run_memorization(tmp_path, "gptoss", has_reasoning=True) == [True] * 8
