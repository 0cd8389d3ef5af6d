import pytest

from stepsift.tracking.connection import connect_mlflow
from stepsift.workspace.paths import Workspace


@pytest.fixture(autouse=True)
def _use_local_database(monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "params.yaml").write_text("{}")
    return Workspace(tmp_path)


@pytest.fixture
def client(workspace):
    return connect_mlflow(workspace)
