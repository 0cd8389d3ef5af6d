import shutil
import sys
import tarfile
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest

from stepsift.cli import main

RELEASE_ARCHIVE = Path(__file__).parents[1] / "fixtures" / "release-0.1.0.tar.xz"


@pytest.fixture(scope="module", autouse=True)
def skip_span_suite():
    """Its process takes seconds to start for each `score`. It writes nothing, and has tests of its own."""
    worker = MagicMock(**{"receive.return_value": None})
    with patch("stepsift.tasks.validate.WorkerProcess", lambda *arguments: nullcontext(worker)):
        yield


@pytest.fixture(scope="session")
def release_template(tmp_path_factory):
    """What release 0.1.0 wrote: `ws`, its `remote`, `scores`, and `subsets` of `generated/pool.jsonl`."""
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(RELEASE_ARCHIVE) as archive:
        archive.extractall(directory, filter="tar")
    return directory


@pytest.fixture(scope="session")
def small_model(release_template):
    """A one-layer Llama with a vocabulary of 512 tokens."""
    return release_template / "ws" / "model"


@pytest.fixture
def release(release_template, tmp_path, monkeypatch):
    """A copy of `release_template`, which is also the working directory."""
    directory = shutil.copytree(release_template, tmp_path / "release")
    monkeypatch.chdir(directory)
    for name in ("MLFLOW_TRACKING_URI", "PREFECT_API_URL"):
        monkeypatch.delenv(name, raising=False)
    return directory


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command in this process. It must succeed, or with `error` fail with a message that contains it."""

    def run_command(*arguments, error=None, check=True):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["stepsift", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        stdout, stderr = capsys.readouterr()
        result = SimpleNamespace(code=exit_info.value.code, stdout=stdout, stderr=stderr)
        if error is not None:
            assert result.code == 1 and error in stderr and "Traceback" not in stderr, stdout + stderr
        elif check:
            assert not result.code, stdout + stderr
        return result

    return run_command
