import json
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from stepsift import StepsiftError
from stepsift.errors import TransientError
from stepsift.evaluation.generation import server
from stepsift.prompt import Prompt
from stepsift.tokenization.encoder import Encoder
from stepsift.utils.subprocesses import is_alive
from tests.evaluation.support import ROWS, evaluate_model
from tests.support import read_jsonl, settings_with

FINISHED_REPLY = {"text": "#### 2", "finish_reason": "stop"}


def build_stub_command(directory, replies, **model_card):
    script = {"model_card": {"id": "stub", "owned_by": "vllm"} | model_card, "replies": replies}
    (directory / "script.json").write_text(json.dumps(script))
    stub = Path(__file__).with_name("stub_server.py")
    return shlex.join(
        map(str, [sys.executable, stub, "{host}", "{port}", directory / "script.json", "{model}"])
    )


@pytest.fixture(autouse=True)
def retry_without_delay(monkeypatch):
    monkeypatch.setattr(server, "_RETRY_DELAYS_SECONDS", (0, 0, 0))


def assert_server_equals_local_generation(directory, model_directory, command):
    children = set(psutil.Process().children(recursive=True))
    options = {"samples": 1, "temperature": 5, "top_p": 1}
    local, _ = evaluate_model(directory / "local", model_directory, **options)
    assert set(local.query("sample == 0")["outcome"]) == {"correct", "wrong"}
    served, _ = evaluate_model(directory / "served", model_directory, server_command=command, **options)
    assert served.query("sample == 0").equals(local.query("sample == 0"))
    assert served.groupby("problem")["text"].nunique().tolist() == [2] * 4
    assert "cut_off" in set(served["outcome"])
    assert set(psutil.Process().children(recursive=True)) <= children


@pytest.mark.slow
@pytest.mark.extended
def test_transformers_serve_gives_the_local_greedy_answers(tmp_path, trained_model):
    command = "transformers serve {model} --host {host} --port {port} --dtype float32"
    assert_server_equals_local_generation(tmp_path, trained_model, command)


def write_gguf(model_directory, path):
    """Convert the `trained_model` fixture, since llama.cpp's binaries come without its converter."""
    import gguf
    from safetensors.numpy import load_file

    config = json.loads((model_directory / "config.json").read_text())
    bpe = json.loads((model_directory / "tokenizer.json").read_text())["model"]
    head_count = config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(head_count)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_types([gguf.TokenType.CONTROL] + [gguf.TokenType.NORMAL] * (len(bpe["vocab"]) - 1))
    writer.add_token_merges([" ".join(merge) for merge in bpe["merges"]])
    writer.add_eos_token_id(config["eos_token_id"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(model_directory / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp interleaves the rotary pairs.
            weight = weight.reshape(head_count, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp's llama-server")
@pytest.mark.extended
def test_llama_cpp_gives_the_local_greedy_answers(tmp_path, trained_model):
    model_directory = shutil.copytree(trained_model, tmp_path / "model")
    write_gguf(model_directory, model_directory / "model.gguf")
    command = "llama-server --model {model}/model.gguf --host {host} --port {port} --threads 1 --offline"
    assert_server_equals_local_generation(tmp_path, model_directory, command)


@pytest.mark.parametrize("implementation", ["vllm", "sglang"])
def test_requests_hold_the_training_tokens_and_respect_the_context(tmp_path, trained_model, implementation):
    encoder = Encoder(trained_model)
    tokens = encoder.encode_prompt(Prompt.from_question(ROWS[0]["question"]))
    reply = {"text": "#### 2</s>", "finish_reason": "stop"}
    command = build_stub_command(tmp_path, [reply], owned_by=implementation, max_model_len=len(tokens) + 7)
    rows = [ROWS[0], {"question": "A much longer question " * 9, "answer": "1"}]
    generations, _ = evaluate_model(tmp_path, trained_model, rows, server_command=command)
    assert generations["outcome"].tolist() == ["correct", "too_long"]
    assert generations["text"][0] == "#### 2"
    (body,) = read_jsonl(tmp_path / "requests.jsonl")
    assert (body["prompt"], body["max_tokens"]) == (tokens, 7)
    assert (body["stop_token_ids"], body["skip_special_tokens"]) == (encoder.stop_ids, False)
    assert "generation_config" not in body


def test_aborted_and_failed_requests_are_retried(tmp_path, trained_model):
    replies = [{"text": "#### 7", "finish_reason": "abort"}, {"status": 503}, FINISHED_REPLY]
    command = build_stub_command(tmp_path, replies)
    generations, _ = evaluate_model(tmp_path, trained_model, ROWS[:1], server_command=command)
    assert generations["text"].tolist() == ["#### 2"]


@pytest.mark.parametrize(
    ("replies", "error_type", "message"),
    [
        ([{"text": "#### 2", "finish_reason": "abort"}] * 3, TransientError, "finish_reason is abort"),
        ([{"status": 422}], StepsiftError, "refused a request .HTTP 422"),
        ([FINISHED_REPLY | {"extra_tokens": 1}], StepsiftError, "other prompt tokens than training"),
    ],
)
def test_a_bad_reply_is_never_saved(tmp_path, trained_model, replies, error_type, message):
    with pytest.raises(error_type, match=message):
        evaluate_model(
            tmp_path, trained_model, ROWS[:1], server_command=build_stub_command(tmp_path, replies)
        )
    assert not list((tmp_path / ".cache").rglob("*.jsonl"))


@pytest.mark.parametrize("program", ["no-such-server", "sh -c 'echo no-such-server'"])
def test_a_server_that_does_not_start_is_reported(tmp_path, trained_model, program):
    with pytest.raises(StepsiftError, match=r"(?s)did not start.*no-such-server"):
        evaluate_model(tmp_path, trained_model, server_command=program + " {model} {host} {port}")


@pytest.mark.slow
def test_the_server_exits_when_its_parent_is_killed():
    script = (
        "from stepsift.evaluation.commands import start_command\n"
        "with start_command('server', 'sleep 60') as server: print(server.process.pid, flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
        parent.wait()
    deadline = time.monotonic() + 30
    while is_alive(child) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_alive(child)


def test_a_command_must_name_its_address():
    with pytest.raises(StepsiftError, match=r"lacks \{host\}"):
        settings_with({"evaluate.server_command": "vllm serve {model} --port {port}"})
