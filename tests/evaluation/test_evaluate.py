import json
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from PIL import Image
from transformers import AutoModelForCausalLM, AutoTokenizer

from stepsift import StepsiftError
from stepsift.evaluation.generation import parallel
from stepsift.evaluation.generation.request import Completion
from stepsift.evaluation.generation_limit import compute_generation_limit, write_generation_limit
from stepsift.evaluation.journal import Journal
from stepsift.evaluation.results import compute_benchmark_metrics
from stepsift.prompt import Prompt
from stepsift.tasks import evaluate
from stepsift.tasks.evaluate import run_evaluate
from stepsift.tokenization.encoder import Encoder
from stepsift.utils.storage import read_json, write_table
from tests.evaluation.support import RESPONSES, ROWS, evaluate_model, prepare_evaluation, read_evaluation
from tests.tiny_vision import save_tiny_smolvlm


def test_generations_and_loss_equal_those_of_plain_transformers(tmp_path, tiny_model):
    generations, results = evaluate_model(tmp_path, tiny_model, samples=2, max_new_tokens=6)

    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(tiny_model),
        AutoTokenizer.from_pretrained(tiny_model),
    )
    texts, losses = [], []
    for row in ROWS:
        messages = [{"role": "user", "content": row["question"]}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        output = model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)
        texts.append(tokenizer.decode(output[0, len(prompt) :]))
        response = tokenizer(row["answer"] + "<|im_end|>")["input_ids"]
        labels = torch.tensor([[-100] * len(prompt) + response])
        losses.append(model(torch.tensor([prompt + response]), labels=labels).loss.item())
    assert generations.query("sample == 0")["text"].tolist() == texts
    assert generations.groupby("problem")["text"].nunique().tolist() == [3] * 4
    assert set(generations["outcome"]) == {"cut_off"}
    assert results["sums"]["reference_loss"] == pytest.approx(sum(losses) / 4, abs=1e-4)
    assert [results["sums"][key] for key in ("questions", "accuracy", "k", "cut_off_rate")] == [4, 0, 2, 1]


def test_finished_generations_are_graded(tmp_path, trained_model):
    generations, results = evaluate_model(tmp_path, trained_model)
    assert generations["text"].tolist() == RESPONSES
    assert generations["outcome"].tolist() == ["correct", "correct", "correct", "wrong"]
    assert results["sums"]["accuracy"] == 0.75


def test_metrics_count_every_question():
    outcomes = ["correct", "correct", "unknown", "wrong", "cut_off", "timeout", *["bad_reference"] * 3]
    generations = pd.DataFrame(
        {"problem": sorted([0, 1, 2] * 3), "sample": [0, 1, 2] * 3, "outcome": outcomes}
    )
    generations = generations.assign(
        correct=generations["outcome"] == "correct", finished=generations["outcome"] != "cut_off", n_tokens=5
    )
    metrics = compute_benchmark_metrics(generations)
    assert metrics["accuracy"] == metrics["pass_at_k"] == pytest.approx(1 / 3)
    assert metrics["mean_at_k"] == pytest.approx(1 / 6)
    assert metrics["cut_off_rate"] == metrics["unknown_rate"] == pytest.approx(1 / 9)
    assert (metrics["bad_references"], metrics["timeouts"]) == (1, 1)


def test_bad_references_and_overlong_questions_are_counted(tmp_path, trained_model):
    rows = [*ROWS[:1], {"question": "What?", "answer": ""}, {"question": "1 " * 5000, "answer": "1"}]
    generations, results = evaluate_model(tmp_path, trained_model, rows, max_new_tokens=2)
    assert generations["outcome"].tolist() == ["cut_off", "bad_reference", "too_long"]
    assert [results["sums"][key] for key in ("questions", "bad_references", "too_long")] == [3, 1, 1]


def test_generation_stays_within_the_models_positions(tmp_path, trained_model):
    model_directory = shutil.copytree(trained_model, tmp_path / "model")
    prompt_length = len(Encoder(trained_model).encode_prompt(Prompt.from_question(ROWS[0]["question"])))
    config = json.loads((model_directory / "config.json").read_text())
    (model_directory / "config.json").write_text(
        json.dumps(config | {"max_position_embeddings": prompt_length + 2})
    )
    generations, _ = evaluate_model(tmp_path, model_directory, ROWS[:1])
    assert generations[["n_tokens", "outcome"]].to_numpy().tolist() == [[2, "cut_off"]]


@pytest.fixture
def interrupt_evaluation(monkeypatch):
    """Return a function that runs an evaluation, and interrupts it after its first generation."""

    def run_until_interrupted(settings, artifacts):
        generate_locally = parallel.generate_locally

        def generate_one(*arguments):
            yield next(generate_locally(*arguments))
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(parallel, "generate_locally", generate_one)
            run_evaluate(settings, artifacts)
        assert not artifacts.get_evaluation_directory().exists()

    return run_until_interrupted


def test_an_interrupted_evaluation_resumes(tmp_path, trained_model, interrupt_evaluation, capsys):
    settings, resumed = prepare_evaluation(tmp_path / "resumed", trained_model, samples=1)
    interrupt_evaluation(settings, resumed)
    run_evaluate(settings, resumed)
    assert "Resuming from 1 saved" in capsys.readouterr().err

    settings, uninterrupted = prepare_evaluation(tmp_path / "uninterrupted", trained_model, samples=1)
    run_evaluate(settings, uninterrupted)
    for name in ("generations.parquet", "results.json"):
        assert (resumed.get_evaluation_directory() / name).read_bytes() == (
            uninterrupted.get_evaluation_directory() / name
        ).read_bytes()


@pytest.mark.parametrize("change", ["library", "limit"])
def test_saved_generations_are_not_reused_after_a_change(
    tmp_path, trained_model, interrupt_evaluation, capsys, monkeypatch, change
):
    interrupt_evaluation(*prepare_evaluation(tmp_path, trained_model))
    if change == "library":
        monkeypatch.setattr(evaluate, "_GENERATION_LIBRARIES", ("torch", "transformers", "numpy"))
    evaluate_model(tmp_path, trained_model, max_new_tokens=25 if change == "limit" else 24)
    assert "Resuming" not in capsys.readouterr().err


def test_the_journal_skips_partial_and_corrupt_lines(tmp_path):
    journal = Journal(tmp_path / "journal.jsonl")
    completions = {key: Completion(key, f"text\n{key}", 2, True) for key in "abcd"}
    for key in "abc":
        journal.append(completions[key])
    journal.path.write_bytes(journal.path.read_bytes().replace(b"text\\nb", b"text\\nx")[:-5])
    journal.append(completions["d"])
    assert journal.read() == {key: completions[key] for key in "ad"}


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ([], 1024),
        ([80, 300], 1024),
        ([900] * 9, 2048),
        ([5000] * 50 + [200] * 50, 8192),
        ([99] * 999 + [30_000], 1024),
    ],
)
def test_the_generation_limit_covers_the_pool_but_not_its_outliers(lengths, expected):
    assert compute_generation_limit(np.array(lengths)) == expected


def test_the_generation_limit_is_stable_while_a_pool_grows():
    lengths = np.random.default_rng(0).lognormal(7.5, 0.8, 3000)
    assert {compute_generation_limit(lengths[:count]) for count in range(2000, 3000, 50)} == {16384}


def test_the_default_limit_comes_from_the_pool(tmp_path, trained_model):
    settings, artifacts = prepare_evaluation(tmp_path, trained_model, max_new_tokens=None)
    with pytest.raises(StepsiftError, match="Run the validate stage"):
        run_evaluate(settings, artifacts)
    write_table(pa.table({"token_end": [[10, 3000], [7], [5, 9, 2900]]}), artifacts.spans / "0.parquet")
    write_generation_limit(artifacts)
    run_evaluate(settings, artifacts)
    assert read_json(artifacts.get_evaluation_directory() / "results.json")["max_new_tokens"] == 4096
    assert read_evaluation(artifacts)[1]["sums"]["accuracy"] == 0.75


@pytest.mark.parametrize("thinking", [False, True])
def test_the_base_model_is_prompted_in_the_pools_thinking_mode(
    tmp_path, trained_model, monkeypatch, thinking
):
    model_directory = shutil.copytree(trained_model, tmp_path / "model")
    (model_directory / "chat_template.jinja").write_text(
        "{% for message in messages %}{{ message.role }}: {{ message.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant: "
        "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
    )
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    prompts = []

    def record_prompts(model, encoder, requests):
        prompts.extend(tokenizer.decode(request.prompt_tokens) for request in requests)
        return []

    monkeypatch.setattr(parallel, "generate_locally", record_prompts)
    settings, artifacts = prepare_evaluation(tmp_path, model_directory, [{"question": "Two?", "answer": "2"}])
    write_table(pa.table({"token_end": [[9]]}), artifacts.spans / "0.parquet")
    write_generation_limit(artifacts, thinking)
    run_evaluate(settings, artifacts)
    assert ["</think>" in prompt for prompt in prompts] == [not thinking]


def test_image_questions_need_a_multimodal_model(tmp_path, trained_model):
    rows = []
    for colour, letter in (("red", "A"), ("blue", "B")):
        Image.new("RGB", (32, 32), colour).save(tmp_path / f"{colour}.png")
        question = "Colour?\n(A) red\n(B) blue"
        rows.append(
            {"question": question, "image": f"{colour}.png", "answer": letter, "solution": "It is red."}
        )
    model_directory = save_tiny_smolvlm(tmp_path / "model")
    generations, _ = evaluate_model(
        tmp_path, model_directory, rows, instruction="Give the letter.", max_new_tokens=6
    )
    assert generations["gold"].tolist() == ["A", "B"]
    assert generations["question"].str.endswith("(B) blue\n\nGive the letter.").all()
    assert generations["text"].nunique() == 2

    with pytest.raises(StepsiftError, match="reads only text"):
        evaluate_model(tmp_path, trained_model, rows)


@pytest.mark.slow
@pytest.mark.extended
def test_two_processes_give_the_generations_of_one(tmp_path, trained_model, monkeypatch):
    expected, _ = evaluate_model(tmp_path / "one", trained_model, samples=2, temperature=3)
    local_counts = []
    generate_locally = parallel.generate_locally

    def count_requests(model, encoder, requests):
        local_counts.append(len(requests))
        return generate_locally(model, encoder, requests)

    monkeypatch.setattr(parallel, "generate_locally", count_requests)
    actual, _ = evaluate_model(tmp_path / "two", trained_model, samples=2, temperature=3, processes=2)
    assert local_counts == [6]
    assert actual.equals(expected)


def test_each_worker_gets_one_of_the_visible_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4, 5,GPU-6f")
    devices = [parallel.get_device_environment(rank, 3)["CUDA_VISIBLE_DEVICES"] for rank in (1, 2, 3)]
    assert devices == ["5", "GPU-6f", "4"]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert parallel.get_device_environment(1, 2) == {"CUDA_VISIBLE_DEVICES": "1"}
    assert parallel.get_device_environment(1, 0) == {}
