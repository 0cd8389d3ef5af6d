import json
import os
import shlex

import pytest

from stepsift import StepsiftError
from stepsift.evaluation.harness import read_harness_results
from stepsift.prompt import Prompt
from stepsift.tokenization.encoder import Encoder
from tests.evaluation.support import RESPONSES, ROWS, evaluate_model
from tests.support import write_jsonl

SAMPLES_FILE = "samples_{}_2027-01-08T10-00-00.123456.jsonl"


def build_sample(doc_id, filter_name="none", **metrics):
    return {
        "doc_id": doc_id,
        "doc_hash": "0a",
        "target": "1",
        "arguments": {"gen_args_0": {"arg_0": "Question"}},
        "resps": [["text"]],
        "filtered_resps": ["text"],
        "filter": filter_name,
        "metrics": list(metrics),
        **metrics,
    }


def test_results_of_any_harness_are_stored_beside_the_benchmarks(tmp_path, trained_model):
    rows = [
        {"id": "b", "correct": False, "finished": False},
        {"id": "a", "correct": True, "question": "Sort it.", "text": "Double"},
    ]
    source = shlex.quote(str(write_jsonl(tmp_path / "unit_tests.jsonl", rows)))
    command = f"""sh -c 'test -f "$0"/config.json && cp "$1" "$2"' {{model}} {source} {{output}}"""
    generations, results = evaluate_model(tmp_path, trained_model, harness_command=command)
    assert generations.query("benchmark == 'unit_tests'")["outcome"].tolist() == ["correct", "cut_off"]
    assert results["unit_tests"].keys() == results["sums"].keys()
    assert (results["unit_tests"]["accuracy"], results["sums"]["accuracy"]) == (0.5, 0.75)


@pytest.mark.parametrize(
    ("script", "message"),
    [("echo out of luck; exit 3", r"(?s)status 3.*out of luck"), ("true", "no per-question results")],
)
def test_a_failing_harness_is_reported(tmp_path, trained_model, script, message):
    with pytest.raises(StepsiftError, match=message):
        evaluate_model(
            tmp_path, trained_model, benchmarks=[], harness_command=f"sh -c '{script}' {{model}} {{output}}"
        )


def test_a_command_finds_the_users_python_first(tmp_path, trained_model, monkeypatch):
    (python := tmp_path / "python").write_text(
        """#!/bin/sh\necho '{"id": 1, "correct": 1}' > "$2/own.jsonl"\n"""
    )
    python.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    _, results = evaluate_model(
        tmp_path, trained_model, benchmarks=[], harness_command="python {model} {output}"
    )
    assert results["own"]["accuracy"] == 1


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"id": 1}], "no field 'correct'"),
        ([{"id": 1, "correct": 0.5}], "must be 0 or 1"),
        ([{"id": 1, "correct": "false"}], "must be 0 or 1"),
        ([{"id": 1, "correct": 1}] * 2, "more than one result"),
    ],
)
def test_unusable_results_are_refused(tmp_path, rows, message):
    write_jsonl(tmp_path / "task.jsonl", rows)
    with pytest.raises(StepsiftError, match=message):
        read_harness_results(tmp_path)


def test_the_metric_and_the_filter_can_be_chosen(tmp_path):
    samples = [
        build_sample(0, "strict", acc=0.0, acc_norm=1.0),
        build_sample(0, "flexible", acc=1.0, acc_norm=0.0),
    ]
    write_jsonl(tmp_path / SAMPLES_FILE.format("my_task"), samples)
    for metric, expected in ((None, False), ("acc_norm", True), ("acc,flexible", True)):
        assert [result.correct for result in read_harness_results(tmp_path, metric)["my_task"]] == [expected]
    for metric in ("f1", "acc,other"):
        with pytest.raises(StepsiftError, match=r"evaluate\.harness_metric"):
            read_harness_results(tmp_path, metric)


def test_the_tasks_of_a_group_are_one_benchmark(tmp_path):
    for task in ("law", "physics", "alone"):
        write_jsonl(tmp_path / SAMPLES_FILE.format(task), [build_sample(0, acc=1)])
    groups = {"exam": ["stem", "law"], "stem": ["physics"], "alone": []}
    (tmp_path / "results_2027.json").write_text(json.dumps({"group_subtasks": groups}))
    assert {name: len(rows) for name, rows in read_harness_results(tmp_path).items()} == {
        "exam": 2,
        "alone": 1,
    }


@pytest.mark.slow
@pytest.mark.extended
def test_lm_evaluation_harness_on_local_tasks(tmp_path, trained_model, monkeypatch):
    pytest.importorskip("lm_eval")
    for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))

    encoder = Encoder(trained_model)
    documents = [
        {
            "prompt": encoder.tokenizer.decode(encoder.encode_prompt(Prompt.from_question(row["question"]))),
            "answer": row["answer"],
            "choices": ["Halve it.", row["answer"][:9]],
        }
        for row in ROWS
    ]
    data_file = write_jsonl(tmp_path / "documents.jsonl", documents)
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data_file)}},
        "test_split": "test",
        "doc_to_text": "prompt",
        "target_delimiter": "",
    }
    tasks = {
        "written": {
            "output_type": "generate_until",
            "doc_to_target": "answer",
            "generation_kwargs": {"until": ["</s>"], "max_gen_toks": 24},
            "metric_list": [{"metric": "exact_match"}],
        },
        "chosen": {
            "output_type": "multiple_choice",
            "doc_to_choice": "choices",
            "doc_to_target": 1,
            "metric_list": [{"metric": "acc"}],
        },
    }
    (task_directory := tmp_path / "tasks").mkdir()
    for name, task in tasks.items():
        (task_directory / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))
    command = (
        "lm_eval --model hf --model_args pretrained={model} --device cpu --log_samples --output_path {output} "
        f"--include_path {shlex.quote(str(task_directory))} --tasks written,chosen"
    )
    generations, results = evaluate_model(tmp_path, trained_model, benchmarks=[], harness_command=command)
    assert generations.query("benchmark == 'written'")["text"].tolist() == RESPONSES
    assert {name: metrics["accuracy"] for name, metrics in results.items()} == {"written": 0.75, "chosen": 1}
