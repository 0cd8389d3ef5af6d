"""Helpers that tests of several packages use."""

import json
import os
import subprocess
import sys
import threading
from http.server import HTTPServer
from pathlib import Path

from stepsift.settings import Settings
from stepsift.settings.file import override_settings

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
STEPSIFT = str(Path(sys.executable).with_name("stepsift"))


def settings_with(values):
    return override_settings(Settings(), values)


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def read_jsonl(path):
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def run_stepsift(*arguments, check=True, **options):
    result = subprocess.run([STEPSIFT, *map(str, arguments)], capture_output=True, text=True, **options)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def run_against_hub(handler, script, home):
    """Run Python code with a loopback server in the place of the Hugging Face Hub."""
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(home),
            "NO_PROXY": "127.0.0.1",
        }
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | hub
        result = subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, text=True
        )
        server.shutdown()
    return result


def save_tiny_llama(folder, seed=0):
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    from stepsift.modeling.loading import resolve_model

    tokenizer = AutoTokenizer.from_pretrained(resolve_model(SMOLLM))
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=8192,
        initializer_range=0.1,
        tie_word_embeddings=True,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(seed)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
