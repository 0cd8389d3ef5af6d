import json
import shutil
import tarfile
from pathlib import Path

import mlflow
import pytest

from stepsift.lineage.run_records import list_completed_runs
from stepsift.lineage.store import DvcStore
from stepsift.tracking.champion import list_champion_runs
from stepsift.tracking.connection import connect_mlflow, get_database_path, get_mlflow_directory
from stepsift.tracking.model_flavor import log_transformers_flavor
from stepsift.tracking.run_logging import format_metric_name, log_run
from stepsift.tracking.views import TABLE_VIEW
from stepsift.workspace.paths import Workspace
from tests.tiny_vision import save_tiny_smolvlm

RELEASE_ARCHIVE = Path(__file__).parents[1] / "fixtures" / "release-0.1.0.tar.xz"


@pytest.fixture
def stored_workspace(tmp_path):
    """A workspace that version 0.1.0 wrote, with one run until select and then a whole one."""
    with tarfile.open(RELEASE_ARCHIVE) as archive:
        archive.extractall(tmp_path)
    return Workspace(tmp_path / "ws")


@pytest.fixture
def use_client(monkeypatch):
    """Makes MLflow's module-level functions use a client's database."""
    return lambda client: monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)


def test_mlflow_accepts_every_metric_name(client):
    run_id = client.create_run("0").info.run_id
    paths = [("pass@1",), ("..", "AIME (2025) #1", "mean@8"), ("数学", ""), ("x" * 300, "a")]
    names = [format_metric_name(*path) for path in paths]
    for name in names:
        client.log_metric(run_id, name, 0.5)
    assert client.get_run(run_id).data.metrics == dict.fromkeys(names, 0.5)
    assert names[0] == "pass_at_1"


def test_a_new_database_is_copied_without_migrations(client, tmp_path, monkeypatch):
    monkeypatch.setattr("alembic.command.upgrade", lambda *_: pytest.fail("A migration ran."))
    client.create_experiment("first workspace")
    other_client = connect_mlflow(Workspace(tmp_path / "other"))
    assert [experiment.name for experiment in other_client.search_experiments()] == ["Default"]


def test_a_stored_registry_opens_with_its_champion(stored_workspace):
    whole_run = list_completed_runs(stored_workspace)[0]
    assert list_champion_runs(stored_workspace) == {whole_run.id}
    client = connect_mlflow(stored_workspace)
    champion = client.get_model_version_by_alias("stepsift", "champion")
    assert Path.from_uri(champion.source).is_relative_to(get_mlflow_directory(stored_workspace))
    # Logging the run again completes its entries, and neither duplicates them nor judges the model again.
    run_count = len(client.search_runs(["1"]))
    assert log_run(DvcStore(stored_workspace), whole_run) == (whole_run.mlflow_run_id, None)
    assert len(client.search_runs(["1"])) == run_count


def test_a_logged_run_has_its_verdict_and_a_model_that_loads(stored_workspace, use_client):
    from transformers import AutoModelForCausalLM

    shutil.rmtree(get_database_path(stored_workspace).parent)
    record = list_completed_runs(stored_workspace)[0]
    run_id, decision = log_run(DvcStore(stored_workspace), record)
    assert decision.endswith("is not the champion, since its accuracy is 0.0% against the base model's 0.0%.")
    client = connect_mlflow(stored_workspace)
    run = client.get_run(run_id)
    assert run.info.run_name == f"{record.started:%Y-%m-%d %H:%M} sift"
    assert (run.data.tags["verdict"], run.data.metrics["points_over_random"]) == ("inconclusive", 0)
    view = json.loads(
        client.get_experiment(run.info.experiment_id).tags[f"mlflow.sharedViewState.{TABLE_VIEW}"]
    )
    assert {"tags.`verdict`", "metrics.`selected/accuracy`"} < set(
        json.loads(view["state"])["selectedColumns"]
    )

    use_client(client)
    pipeline = mlflow.transformers.load_model("models:/stepsift/1")
    expected = AutoModelForCausalLM.from_pretrained(
        stored_workspace.artifacts.get_model_directory("selected", 0)
    )
    downloaded = AutoModelForCausalLM.from_pretrained(
        mlflow.artifacts.download_artifacts("models:/stepsift/1")
    )
    for model in (pipeline.model, downloaded):
        assert model.lm_head.weight.equal(expected.lm_head.weight)
    (text,) = mlflow.pyfunc.load_model("models:/stepsift/1").predict("What is 2 + 2?")
    assert text.startswith("What is 2 + 2?")


@pytest.mark.slow
def test_a_multimodal_model_loads_with_its_processor(client, tmp_path, use_client):
    model_directory = save_tiny_smolvlm(tmp_path / "model")
    run_id = client.create_run(client.create_experiment("test", (tmp_path / "store").as_uri())).info.run_id
    client.log_artifacts(run_id, str(model_directory), "model")
    log_transformers_flavor(client, run_id, model_directory)
    use_client(client)
    components = mlflow.transformers.load_model(f"runs:/{run_id}/model", return_type="components")
    assert components["processor"].image_processor and components["model"].config.vision_config
