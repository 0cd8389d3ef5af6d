"""A secret in a setting reaches only params.yaml and DVC's local copies of it."""

import json

import pytest
from ruamel.yaml import YAML

from stepsift.lineage.data_card import write_data_card
from stepsift.lineage.recording import begin_run, finish_run
from stepsift.lineage.run_records import find_run
from stepsift.settings.file import load_settings, override_settings
from stepsift.tracking.publishing import publish_runs
from stepsift.utils.storage import read_json, write_json
from stepsift.workspace.creation import update_settings
from stepsift.workspace.paths import Workspace
from tests.api.support import read_tree

SERVER_COMMAND = (
    """env HF_TOKEN="hunter2 'one'" vllm serve {model} --host {host} --port {port} """
    """--api-key "hunter2 and a long tail that YAML folds over two lines hunter2" --hf-token='hunter2-two' """
    """--header 'Authorization: Bearer hunter2' --otlp-traces-endpoint https://team:hunter2/x@collector/v1"""
)


def find_leaks(directory, exclude=()):
    return [name for name, data in read_tree(directory, exclude).items() if b"hunter2" in data]


@pytest.mark.slow
def test_secrets_reach_no_record_tracker_remote_or_copy(release, cli):
    workspace = Workspace(release / "ws")
    stored = find_run(workspace, "latest")
    pool_path = release / "max_token=4096" / "pool"
    pool_path.parent.mkdir()
    pool_path.symlink_to(workspace.root / "pool")
    update_settings(workspace, {"evaluate.server_command": SERVER_COMMAND, "pool.paths": [str(pool_path)]})
    update_settings(workspace, {"tracking.name": "renamed"})  # An unchanged run would not be logged again.
    # Record the stored outputs again, as a run with this command would.
    yaml = YAML()
    lock = yaml.load(workspace.dvc_lock)
    lock["stages"]["evaluate_base"]["params"]["params.yaml"]["evaluate"]["server_command"] = SERVER_COMMAND
    yaml.dump(lock, workspace.dvc_lock)
    record = begin_run(workspace, None, None)
    record.stages = stored.stages
    finish_run(workspace, record, [name for name in stored.outputs if name.startswith("artifacts/")])
    assert publish_runs(workspace) == []

    results = [cli("clone", "remote", "clone"), cli("restore", "ws", "latest", "--out", "restored")]
    for directory, result in zip(("clone", "restored"), results, strict=True):
        settings = load_settings(release / directory / "params.yaml")
        assert (settings.evaluate.server_command, settings.pool.paths) == (None, [str(pool_path)])
        assert "evaluate.server_command held a secret" in result.stderr and "vllm serve" in result.stderr
    results += [cli("runs", "ws", "--json"), cli("diff", "ws", "previous", "latest")]
    assert not any("hunter2" in result.stdout + result.stderr for result in results)
    assert sorted(find_leaks(release, exclude="max_token")) == ["ws/dvc.lock", "ws/params.yaml"]
    assert b"--api-key ***" in (workspace.state / "mlflow" / "mlflow.db").read_bytes()


@pytest.mark.parametrize(
    "command", ['vllm serve {model} --port {port} --api-key "hunter2"', "vllm --api-key ***"]
)
def test_a_record_of_the_release_is_masked_when_it_is_read(command, release, cli):
    workspace = Workspace(release / "ws")
    path = workspace.records / f"{find_run(workspace, 'latest').id}.json"
    values = read_json(path)
    values["settings"]["evaluate.server_command"] = command
    write_json(values, path)
    assert json.loads(cli("runs", "ws", "--json").stdout)[0]["masked_settings"] == ["evaluate.server_command"]
    assert "held a secret" in cli("restore", "ws", "latest", "--out", "restored").stderr
    assert find_leaks(release / "restored") == []


@pytest.mark.parametrize("error_type", [RuntimeError, OSError])
def test_an_error_and_its_traceback_are_masked(error_type, release, cli, monkeypatch):
    def fail(*arguments):
        raise error_type(f"Cannot start {SERVER_COMMAND}")

    monkeypatch.setattr("stepsift.lineage.run_records.list_runs", fail)
    result = cli("runs", "ws", check=False)
    assert (
        result.code == 1
        and "Cannot start env HF_TOKEN=***" in result.stderr
        and "hunter2" not in result.stderr
    )
    assert ("Traceback" in result.stderr) == (error_type is RuntimeError)


def test_the_data_card_has_no_secret_and_no_control_character(release):
    workspace = Workspace(release / "ws")
    name = "https://team:hunter2_x/y@host/\x1b[31mmodel"
    write_data_card(workspace, override_settings(workspace.load_settings(), {"model.name": name}))
    card = workspace.data_card.read_text(encoding="utf-8")
    assert "31mmodel" in card and "hunter2" not in card and "\x1b" not in card
