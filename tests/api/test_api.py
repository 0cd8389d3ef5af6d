"""`score` and `select`, from Python and from the command line."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import stepsift
from stepsift.modeling.loading import load_model, resolve_dtype_name
from stepsift.modeling.reference import compute_reference_scores
from stepsift.scoring.signals import build_tokenized_traces
from stepsift.utils.storage import read_json, read_table
from tests.api.support import write_file
from tests.scoring.support import build_pool_rows
from tests.support import SMOLLM, read_jsonl, write_jsonl
from tests.tiny_vision import save_tiny_smolvlm

FLOAT32 = {"score.dtype": "float32"}


@pytest.fixture(scope="module")
def scored(tmp_path_factory, small_model):
    directory = tmp_path_factory.mktemp("api")
    rows = [row for teacher in range(3) for row in build_pool_rows(teacher)]
    pool = write_jsonl(directory / "pool.jsonl", rows)
    return directory, rows, stepsift.score(pool, small_model, directory / "out", FLOAT32)


def compute_by_definition(model, trace):
    signals, starts = compute_reference_scores(model, trace), trace.segment_starts
    steps = [signals.a_ans[0], *(0.7 * signals.a_ans[1:-1] + 0.3 * signals.a_hist[1:-1])]
    return {
        "logp": signals.logp.mean(),
        "entropy": signals.entropy.mean(),
        "first": signals.logp[starts].mean(),
        "drop": np.delete(signals.logp, starts).mean(),
        "grace": np.mean(steps),
        "z": len(starts) / len(signals.logp),
    }


def compute_reference_table(model_directory, out):
    model, spans = (
        load_model(model_directory, torch.float32, torch.device("cpu")),
        read_table(out / "spans.parquet"),
    )
    table = pd.DataFrame(
        [compute_by_definition(model, trace) for trace in build_tokenized_traces(spans)],
        spans["id"].to_pylist(),
    )
    slope = np.linalg.lstsq(table[["z", "first", "drop"]].assign(intercept=1.0), table["logp"])[0][0]
    return table.assign(casl=table["logp"] - slope * table["z"]).drop(columns="z")


def test_float32_scores_are_those_of_the_definitions(scored, small_model):
    directory, _, scores = scored
    expected = compute_reference_table(small_model, directory / "out")
    np.testing.assert_allclose(
        scores.set_index("id").loc[expected.index, expected.columns], expected, atol=1e-3
    )
    assert scores["row"].tolist() == list(range(1, 13))


@pytest.mark.slow
@pytest.mark.skipif(resolve_dtype_name("auto") != "bfloat16", reason="emulated bfloat16 takes minutes")
def test_a_real_model_in_bfloat16_stays_near_the_float32_reference(smollm, shared_data, tmp_path):
    pool = write_jsonl(
        tmp_path / "pool.jsonl", read_jsonl(shared_data / "gsm8k" / "model_solutions.jsonl")[:6]
    )
    scores = stepsift.score(pool, SMOLLM, tmp_path / "out", {"score.dtype": "bfloat16"}).set_index("id")
    expected = compute_reference_table(smollm, tmp_path / "out")
    assert len(expected) >= 24
    for name in ("logp", "drop", "casl", "grace"):
        assert (scores[name] - expected[name]).abs().max() < 0.05
        assert scores[name].corr(expected[name], method="spearman") >= 0.99


def test_a_data_frame_in_any_order_scores_as_its_file_does(scored, small_model):
    _, rows, scores = scored
    again = stepsift.score(pd.DataFrame(rows[::-1]), small_model, settings=FLOAT32)
    columns = ["id", "logp", "casl", "grace", "sift"]
    pd.testing.assert_frame_equal(again[columns][::-1].reset_index(drop=True), scores[columns])


def test_every_interface_selects_the_same_records(scored, tmp_path, cli):
    directory, rows, scores = scored
    best = scores.nlargest(3, "logp")
    expected = [rows[row - 1] for row in best["row"]]
    cli("select", directory / "out", "--method", "logp", "--ratio", 0.25, "--out", tmp_path / "subset.jsonl")
    assert read_jsonl(tmp_path / "subset.jsonl") == expected
    assert stepsift.select(directory / "out", "logp", ratio=0.25).to_dict("records") == expected
    pd.testing.assert_frame_equal(stepsift.select(scores, "logp", ratio=0.25), best)
    # An earlier call's ratio does not persist.
    assert len(stepsift.select(directory / "out", per_question=2)) == 8


def test_scoring_again_costs_only_the_new_rows(small_model, tmp_path, cli):
    pool = write_jsonl(tmp_path / "pool.jsonl", build_pool_rows(0))
    first = stepsift.score(pool, small_model, tmp_path / "out")
    write_jsonl(pool, build_pool_rows(0, range(6)))
    assert (
        "Scored 2 traces and reused 4"
        in cli("score", pool, "--model", small_model, "--out", tmp_path / "out").stdout
    )
    second = stepsift.score(pool, small_model, tmp_path / "out")
    assert read_json(tmp_path / "out" / "scoring.json")["traces_scored"] == 0
    assert second["logp"][:4].tolist() == first["logp"].tolist()


def test_the_users_own_files_are_never_replaced(scored, small_model, tmp_path):
    directory, rows, _ = scored
    write_file(tmp_path / "images" / "figure.png")
    with pytest.raises(stepsift.StepsiftError, match=r"figure\.png was not written by stepsift"):
        stepsift.score(directory / "pool.jsonl", small_model, tmp_path)
    with pytest.raises(stepsift.StepsiftError, match="is the pool's"):
        stepsift.score(directory, small_model, directory)
    with pytest.raises(stepsift.StepsiftError, match="a file of the pool"):
        stepsift.select(directory / "out", out=directory / "pool.jsonl")
    with pytest.raises(stepsift.StepsiftError, match="own files"):
        stepsift.select(directory / "out", out=directory / "out" / "scores.parquet")
    assert read_jsonl(directory / "pool.jsonl") == rows


@pytest.mark.parametrize(
    ("invalid_arguments", "message"),
    [
        (["--set", "steps.spilt=line"], "Did you mean steps.split?"),
        (["--set", "score.dtype=flaot32"], "Did you mean float32?"),
        (["--set", "grace.alpha=2"], "grace.alpha cannot be '2'"),
        (["missing.jsonl"], "missing.jsonl does not exist"),
        (["--model", "./no/such/model"], "nor on the Hugging Face Hub"),
    ],
)
def test_an_invalid_argument_gets_one_message_before_any_work(
    invalid_arguments, message, scored, small_model, tmp_path, cli
):
    arguments = [
        scored[0] / "pool.jsonl",
        "--model",
        small_model,
        "--out",
        tmp_path / "out",
        *invalid_arguments,
    ]
    result = cli("score", *arguments, error=message)
    assert len(result.stderr.splitlines()) == 1
    assert not (tmp_path / "out").exists()


def test_estimate_counts_the_pool(scored, small_model, cli):
    directory, _, scores = scored
    output = cli("estimate", directory / "pool.jsonl", "--model", small_model).stdout
    assert f"About 12 valid traces with {scores['n_tokens'].sum():,} response tokens" in output


@pytest.mark.parametrize("position", [0, 1, 2])
def test_verbose_is_accepted_before_and_after_the_subcommand(position, release, cli, monkeypatch):
    calls = []
    monkeypatch.setattr("stepsift.utils.logs.configure_logging", calls.append)
    arguments = ["runs", "ws"]
    arguments.insert(position, "--verbose")
    cli(*arguments)
    assert calls == [True]


def test_the_command_line_starts_without_heavy_libraries():
    script = "import sys, stepsift.cli; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"torch", "numpy", "pandas", "pyarrow", "pydantic", "prefect", "mlflow", "dvc"} & set(modules)


@pytest.mark.slow
def test_replacing_an_image_rescores_only_the_traces_that_use_it(tmp_path):
    save_tiny_smolvlm(tmp_path / "model")
    for colour in ("red", "blue"):
        Image.new("RGB", (32, 32), colour).save(tmp_path / f"{colour}.png")
    record = {"question": "Colour?", "response": "Look at it.\nThe answer is red."}
    rows = [
        record | {"images": "red.png"},
        record | {"images": ["blue.png"]},
        record | {"images": ["blue.png"], "response": "Look again.\nThe answer is blue."},
        record,
    ]
    pool = write_jsonl(tmp_path / "pool.jsonl", rows)
    before = stepsift.score(pool, tmp_path / "model", tmp_path / "out")
    Image.new("RGB", (32, 32), "green").save(tmp_path / "blue.png")
    after = stepsift.score(pool, tmp_path / "model", tmp_path / "out")
    assert read_json(tmp_path / "out" / "scoring.json")["traces_scored"] == 2
    assert (before["logp"] == after["logp"]).tolist() == [True, False, False, True]
