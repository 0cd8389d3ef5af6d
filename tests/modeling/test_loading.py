import json
from http.server import BaseHTTPRequestHandler

import pytest
import torch

from stepsift.errors import StepsiftError
from stepsift.modeling.loading import get_default_device, load_model
from tests.families import build_tiny_model
from tests.support import run_against_hub

STORED_COMMIT, NEWEST_COMMIT = "ab" * 20, "cd" * 20
FILES = ["config.json", "model.safetensors"]


class LaggingMirror(BaseHTTPRequestHandler):
    """Its API says that `main` is at a commit whose files it does not hold."""

    def do_GET(self):
        body = "{}"
        if f"/tree/{STORED_COMMIT}" in self.path:
            body = json.dumps([{"type": "file", "path": name, "size": 2, "oid": "c" * 40} for name in FILES])
        elif self.path.startswith("/api/"):
            body = json.dumps({"id": "team/model", "sha": NEWEST_COMMIT})
        self.send_response(404 if NEWEST_COMMIT in self.path else 200)
        self.send_header("X-Repo-Commit", STORED_COMMIT)
        self.send_header("ETag", "c" * 40)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.mark.slow
def test_a_lagging_mirror_gives_the_commit_it_holds_but_never_in_place_of_a_pinned_one(tmp_path):
    script = f"""
from stepsift.errors import StepsiftError
from stepsift.modeling.loading import resolve_model
directory = resolve_model("team/model")
print(directory.name, *sorted(path.name for path in directory.iterdir()))
try:
    print(resolve_model("team/model", "{NEWEST_COMMIT}"))
except StepsiftError as error:
    print(error)
"""
    result = run_against_hub(LaggingMirror, script, tmp_path)
    assert result.returncode == 0, result.stderr
    actual, error_message = result.stdout.splitlines()
    assert actual.split() == [STORED_COMMIT, *FILES]
    assert "team/model" in error_message


def test_a_model_runs_no_kernels_from_the_hub(tmp_path):
    build_tiny_model("llama").save_pretrained(tmp_path)
    assert not load_model(tmp_path, torch.bfloat16, get_default_device()).use_kernels


def test_a_failed_cuda_start_is_an_error_unless_the_gpu_is_hidden(monkeypatch):
    def fail_to_initialize():
        raise RuntimeError("The NVIDIA driver on your system is too old.")

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", fail_to_initialize)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(
        StepsiftError, match="CUDA failed to initialize: The NVIDIA driver on your system is too old"
    ):
        get_default_device()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert get_default_device() == torch.device("cpu")
