import logging
import time

import pytest

from stepsift.utils.logs import RedactingFilter
from stepsift.utils.redaction import redact, redact_message, register_secrets


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgresql://team:p@ss@db:5432/mlflow", "postgresql://***@db:5432/mlflow"),
        ("postgresql://team:a/b'c@db/mlflow", "postgresql://***@db/mlflow"),
        ("https://team:12/34@db/mlflow", "https://***@db/mlflow"),
        ("https://abc@host/repo.git", "https://***@host/repo.git"),
        ("at http://team:pass@host.", "at http://***@host."),
        ("https://host/a.jsonl?X-Amz-Signature=abc&a=1", "https://host/a.jsonl?X-Amz-Signature=***&a=1"),
        ("env HF_TOKEN=abc vllm --api-key def --port 1", "env HF_TOKEN=*** vllm --api-key *** --port 1"),
        ('vllm --api-key "a b" --port 1', "vllm --api-key *** --port 1"),
        ("vllm --api-key='a b' --port 1", "vllm --api-key=*** --port 1"),
        ("vllm --api-key one two {model}", "vllm --api-key *** {model}"),
        ("vllm --api-key \\\n  abc --port 1", "vllm --api-key \\\n  *** --port 1"),
        (r"vllm --api-key a\ b'c d'e --port 1", "vllm --api-key *** --port 1"),
        (r'vllm --api-key "a\"b" --port 1', "vllm --api-key *** --port 1"),
        ('vllm --api-key "never closed', "vllm --api-key ***"),
        (r'sh -c "vllm --api-key \"a b\""', 'sh -c "vllm --api-key ***"'),
        ("vllm '--api-key' 'a b' --port 1", "vllm '--api-key' *** --port 1"),
        ("['vllm', '--api-key', 'abc', '--port']", "['vllm', '--api-key', ***, '--port']"),
        ('HF_TOKEN="a b" vllm', "HF_TOKEN=*** vllm"),
        ("env 'HF_TOKEN=a b' vllm", "env 'HF_TOKEN=***' vllm"),
        ("docker run --env=VLLM_API_KEY=a&b image", "docker run --env=VLLM_API_KEY=*** image"),
        ("serve --hf-token $(echo a b) --port 1", "serve --hf-token *** --port 1"),
        ("Authorization: Bearer abc", "Authorization: Bearer ***"),
        ('curl -H "Authorization: Basic YTpi" host', 'curl -H "Authorization: Basic ***" host'),
        ("curl -H 'X-Api-Key: a b' -u team:abc host", "curl -H 'X-Api-Key: ***' -u *** host"),
        ('{"api_key": "a b", "port": 1}', '{"api_key": ***, "port": 1}'),
        ("Namespace(api_key=['a', 'b'], port=1)", "Namespace(api_key=***, port=1)"),
        ("--model_args base_url=x,auth_token=abc", "--model_args base_url=x,auth_token=***"),
        ("login hf_" + "a" * 34, "login ***"),
    ],
)
def test_credentials_are_masked(text, expected):
    assert redact({"values": [text, 1]}) == {"values": [expected, 1]}
    assert redact(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "hf://datasets/org/name@0123abc/train.parquet",
        "http://127.0.0.1:5000/api",
        "select.token_budget=5",
        "vllm --max-tokens 10 --tokenizer name --eos-token </s>",
        "/data/max_token=4096/pool.jsonl",
        "/data/token=bpe/sig=0.5/pool.jsonl",
        "max_token=4096/pool.jsonl",
        "The template has no end-of-turn token: set HF_TOKEN and retry.",
        'vllm --api-key "$VLLM_API_KEY" --port 1',
        "token == 'x' and secret == 1",
        "python -u serve.py",
    ],
)
def test_other_text_is_unchanged(text):
    assert redact(text) == text


def test_a_value_under_a_credential_key_is_masked():
    assert redact({"Authorization": "abc", "key": "abc"}) == {"Authorization": "***", "key": "abc"}


def test_environment_and_registered_secrets_are_masked_in_messages(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "long-enough")
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    register_secrets("vllm --api-key 'echoed-by-server'")
    assert redact_message("1 bad key: long-enough, echoed-by-server") == "1 bad key: ***, ***"


def test_the_log_filter_masks_arguments_and_tracebacks():
    error = ValueError("--api-key='abc'")
    record = logging.LogRecord("", 0, "", 0, "at %s", ("s3://a:b/c@host",), (ValueError, error, None))
    RedactingFilter().filter(record)
    assert logging.Formatter().format(record) == "at s3://***@host\nValueError: --api-key=***"


@pytest.mark.parametrize(
    "unit", ["a", "token=", "://a:", '"', "--api-key ", "password=[", "secret=$(", "-u "]
)
def test_long_text_is_redacted_in_linear_time(unit):
    start = time.process_time()
    redact(unit * (50_000 // len(unit)))
    assert time.process_time() - start < 1
