"""One workspace through several weeks, with the tiny model."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pandas as pd
import pytest

from benchmarks.crashes import Kill, Victim, run_and_kill
from stepsift.errors import StepsiftError
from stepsift.lineage.cleanup import clean_workspace
from stepsift.lineage.store import compute_md5
from stepsift.tracking.connection import connect_mlflow
from stepsift.workspace.paths import Workspace
from tests.flows.support import (
    extract_release,
    find_free_port,
    get_executed_stages,
    get_outcomes,
    invoke_stepsift,
    is_responding,
    query_prefect,
    read_files,
    read_records,
    run_dvc,
    wait_until,
)
from tests.support import STEPSIFT, read_jsonl, write_jsonl

pytestmark = pytest.mark.slow

STAGES = {
    *("quality_gate", "ingest", "validate", "sample", "warmup", "score", "debias", "select", "report"),
    *("sft@selected-0", "evaluate_base", "evaluate@selected-0"),
}


def read_subset_ids(artifacts):
    selection = pd.read_parquet(artifacts / "selection.parquet")
    return list(selection["id"][selection["selected"]])


def read_signals(workspace):
    table = pd.read_parquet(workspace / "artifacts" / "signals.parquet")
    return {row.key: (row.logp_sum.tobytes(), row.a_ans.tobytes()) for row in table.itertuples()}


def list_flow_run_items(prefect_url, resource, record):
    query = {"flow_runs": {"id": {"any_": [record["prefect_run_id"]]}}}
    return query_prefect(prefect_url, resource, query)


def get_summary(prefect_url, record):
    artifacts = list_flow_run_items(prefect_url, "artifacts", record)
    (summary,) = [artifact["data"] for artifact in artifacts if artifact["key"] == "stepsift-summary"]
    return summary


def test_run_executes_every_stage_and_names_the_report(first_run):
    record = json.loads(invoke_stepsift("runs", first_run.workspace, "--json"))[-1]
    assert get_executed_stages(record) == STAGES
    assert (record["traces_scored"], record["traces_reused"], record["traces_selected"]) == (44, 0, 22)
    assert record["subset"] == compute_md5(first_run.workspace / "artifacts" / "subset.jsonl")
    assert str(first_run.workspace / "artifacts" / "report.html") in first_run.result.stdout
    assert {"traces.parquet", "rejected.parquet", "steps.parquet", "scores.parquet", "data_card.md"} <= {
        name.split("/")[0] for name in first_run.files
    }


def test_second_run_skips_every_stage_and_dvc_agrees(first_run):
    idle = read_records(first_run.workspace)[0]
    assert {name for name, outcome in get_outcomes(idle).items() if outcome == "skipped"} == STAGES
    assert (idle["traces_scored"], idle["traces_reused"], idle["prefect_run_id"]) == (0, 44, None)
    assert run_dvc(first_run.workspace, "repro").count("didn't change, skipping") == len(STAGES)
    assert read_files(first_run.workspace / "artifacts") == first_run.files


def test_idle_run_imports_no_heavy_library_and_ignores_speed_settings(copy_workspace, environment):
    workspace = copy_workspace()
    overrides = ["--set=warmup.checkpoint_minutes=1", "--set=sft.pack_tokens=64", "--set=pool.max_held_out=9"]
    script = f"""
import sys
from stepsift.cli import app
app({["run", str(workspace), *overrides]}, standalone_mode=False)
assert not {{"prefect", "mlflow", "torch", "transformers", "matplotlib", "great_expectations"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert get_executed_stages(read_records(workspace)[0]) == set()


def test_training_that_cannot_fit_is_refused_before_scoring(copy_workspace, run_flow):
    workspace = copy_workspace()
    # Each of these processes would need its own copy of PyTorch.
    overrides = ("--set=sft.processes=100000", "--set=sft.batch_size=100000", "--set=score.local_lp=true")
    with pytest.raises(StepsiftError, match=r"score failed: .*GB"):
        run_flow(workspace, *overrides)
    assert (workspace / "artifacts" / "scoring.json").exists()


def test_dvc_repro_trains_the_same_model_as_the_flow(first_run, copy_workspace):
    workspace = copy_workspace()
    run_dvc(workspace, "repro", "--force", "--single-item", "sft@selected-0")
    assert read_files(workspace / "artifacts") == first_run.files


def test_prefect_has_the_run_with_its_tasks_logs_and_artifacts(first_run, prefect_url):
    record = first_run.unlogged_record
    assert [run["state_type"] for run in list_flow_run_items(prefect_url, "flow_runs", record)] == [
        "COMPLETED"
    ]
    task_ids = {task["name"]: task["id"] for task in list_flow_run_items(prefect_url, "task_runs", record)}
    assert task_ids.keys() > STAGES
    logs = query_prefect(
        prefect_url, "logs", {"logs": {"task_run_id": {"any_": [task_ids["sft@selected-0"]]}}}
    )
    assert any(log["message"].startswith("Trained selected-0") for log in logs)
    artifacts = {
        item["task_run_id"]: item["data"] for item in list_flow_run_items(prefect_url, "artifacts", record)
    }
    assert "artifacts/subset.jsonl" in artifacts[task_ids["select"]]
    assert "44 traces scored" in get_summary(prefect_url, record)


def test_run_that_mlflow_missed_is_logged_by_the_next(first_run, monkeypatch):
    unlogged = first_run.unlogged_record
    assert unlogged["status"] == "completed" and unlogged["mlflow_run_id"] is None
    assert "the next run will log it" in first_run.result.stderr
    idle, record = read_records(first_run.workspace)
    assert idle["mlflow_run_id"] == record["mlflow_run_id"]

    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    client = connect_mlflow(Workspace(first_run.workspace))
    parent = client.get_run(record["mlflow_run_id"])
    runs = {run.info.run_name: run for run in client.search_runs([parent.info.experiment_id])}
    assert runs.keys() == {parent.info.run_name, "base", "selected-0"}
    assert runs["selected-0"].data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert (parent.data.params["select.ratio"], parent.data.metrics["traces_scored"]) == ("0.5", 44)
    loss = json.loads(first_run.files["metrics.json"])["arms"]["selected"]["reference_loss"]
    assert parent.data.metrics["selected/reference_loss"] == loss
    datasets = {item.dataset.name: item.dataset.digest for item in parent.inputs.dataset_inputs}
    assert datasets.keys() == {"pool", "subset"} and datasets["subset"] == record["subset"]
    paths = {file.path for file in client.list_artifacts(parent.info.run_id)}
    assert {"report.html", "plots", "data_card.md"} <= paths
    curve = json.loads(first_run.files["models/selected-0/training.json"])["curve"]
    history = client.get_metric_history(runs["selected-0"].info.run_id, "train/loss")
    assert {point.step: point.value for point in history} == {point["step"]: point["loss"] for point in curve}
    version = client.get_model_version("stepsift", "1")
    assert (version.tags["run"], version.tags["subset_md5"]) == (record["id"], record["subset"])
    assert "model/config.json" in {file.path for file in client.list_artifacts(version.run_id, "model")}


def test_password_in_the_tracking_uri_is_written_nowhere(first_run, prefect_url):
    query = {"logs": {"flow_run_id": {"any_": [first_run.unlogged_record["prefect_run_id"]]}}}
    logs = json.dumps(query_prefect(prefect_url, "logs", query))
    assert "the next run will log it" in logs
    assert "hunter2" not in first_run.result.stdout + first_run.result.stderr + logs
    assert not [name for name, data in read_files(first_run.directory).items() if b"hunter2" in data]


@pytest.mark.extended
def test_ui_serves_the_dashboard_until_it_is_stopped(first_run, environment):
    port = find_free_port()
    url = f"http://127.0.0.1:{port}/api/2.0/mlflow/experiments/get-by-name?experiment_name=stepsift"
    with subprocess.Popen(
        [STEPSIFT, "ui", first_run.workspace, f"--port={port}"], env=environment
    ) as process:
        try:
            wait_until(lambda: is_responding(url))
        finally:
            process.terminate()
    assert not is_responding(url)


def test_release_workspace_refreshes_from_its_remote_without_training_or_scoring(tmp_path, run_flow):
    workspace = extract_release(tmp_path)
    release_record, signals = read_records(workspace)[0], read_signals(workspace)
    for name in ("artifacts", ".dvc/cache", ".stepsift/cache"):
        shutil.rmtree(workspace / name)
    record = run_flow(workspace, "--until=select", "--set=select.method=grace")
    assert "warmup" not in get_executed_stages(record) and record["scorer"] == release_record["scorer"]
    assert (record["traces_scored"], record["traces_reused"]) == (0, 60)
    assert read_signals(workspace) == signals


@pytest.fixture(scope="module")
def weeks(first_run, copy_workspace, run_flow):
    """Three refreshes: other settings, the first ones again, and a pool with rows added, edited and removed."""
    workspace = copy_workspace()
    artifacts, pool = workspace / "artifacts", workspace.parent / "pool"

    def refresh(*overrides):
        return run_flow(workspace, "--until=select", *(f"--set={item}" for item in overrides))

    first = read_records(workspace)[-1]
    tuned = refresh("select.ratio=0.25", "grace.alpha=0.5")
    tuned_settings, tuned_files = Workspace(workspace).load_settings(), read_files(artifacts)
    reverted = refresh("select.ratio=0.5", "grace.alpha=0.7")
    earlier_remote = shutil.copytree(workspace.parent / "remote", workspace.parent / "earlier remote")
    invoke_stepsift("clone", earlier_remote, workspace.parent / "clone")

    earlier_signals = read_signals(workspace)
    traces = pd.read_parquet(artifacts / "traces.parquet").set_index("id")
    edited_id, removed_id = read_subset_ids(artifacts)[:2]
    rows = [json.loads(row) for row in first_run.rows]
    edited_row = rows[traces["row"][edited_id] - 1]
    edited_row["response"] = "Let us see.\n" + edited_row["response"]
    held_out = next(row for number, row in enumerate(rows, 1) if number not in set(traces["row"]))
    late_row = held_out | {"response": "A late answer to a held-out question.\nThe answer is 1."}
    del rows[traces["row"][removed_id] - 1]
    write_jsonl(pool / "week-1.jsonl", rows[:47])
    write_jsonl(pool / "week-2.jsonl", [*rows[47:], late_row])
    grown = refresh(f"pool.paths={pool}")
    return SimpleNamespace(**locals())


def test_selection_settings_are_saved_and_never_run_the_scorer(weeks):
    assert get_executed_stages(weeks.tuned) == {"debias", "select"}
    assert (weeks.tuned_settings.select.ratio, weeks.tuned_settings.grace.alpha) == (0.25, 0.5)
    assert weeks.tuned["traces_selected"] == 11
    assert get_executed_stages(weeks.reverted) == set() and weeks.reverted["subset"] == weeks.first["subset"]


def test_run_until_select_reports_on_the_new_subset(weeks, first_run, prefect_url):
    for name in ("metrics.json", "report.html", "data_card.md"):
        assert weeks.tuned_files[name] != first_run.files[name]
        assert f"artifacts/{name}" in weeks.tuned["outputs"]
    assert "selected" not in json.loads(weeks.tuned_files["metrics.json"])["arms"]
    assert "report" in get_summary(prefect_url, weeks.tuned)


def test_dvc_repro_of_select_removes_the_previous_report(copy_workspace):
    workspace = copy_workspace()
    params = workspace / "params.yaml"
    params.write_text(params.read_text().replace("ratio: 0.5", "ratio: 0.25"))
    run_dvc(workspace, "repro", "--single-item", "select")
    assert len(read_subset_ids(workspace / "artifacts")) == 11
    assert not {"metrics.json", "report.html", "data_card.md"} & read_files(workspace / "artifacts").keys()


def test_new_rows_keep_the_scorer_and_only_they_are_scored(weeks):
    assert "warmup" not in get_executed_stages(weeks.grown) and weeks.grown["scorer"] == weeks.first["scorer"]
    assert (weeks.grown["traces_scored"], weeks.grown["traces_reused"]) == (8 + 1, 44 - 2)
    assert len(weeks.earlier_signals.items() & read_signals(weeks.workspace).items()) == 44 - 2
    rejected = pd.read_parquet(weeks.artifacts / "rejected.parquet")
    assert list(rejected["reason"]) == ["held_out"] * 5


def test_broken_batch_cannot_change_the_subset_and_can_be_quarantined(weeks, tmp_path, run_flow, prefect_url):
    workspace = shutil.copytree(weeks.workspace, tmp_path / "ws")
    run_dvc(workspace, "remote", "remove", "team")
    files = read_files(workspace / "artifacts")
    rows = [
        row | {"question": f"{row['question']} Explain."} for row in read_jsonl(weeks.pool / "week-1.jsonl")
    ]
    empty = [row | {"response": ""} for row in rows[:25]]
    truncated = [row | {"response": row["response"][:45]} for row in rows[25:41]]
    broken = write_jsonl(tmp_path / "week-3.jsonl", empty + truncated)
    with pytest.raises(StepsiftError, match=r"quality_gate failed: .*week-3\.jsonl"):
        run_flow(
            workspace, "--until=select", f"--set=pool.paths={json.dumps([str(weeks.pool), str(broken)])}"
        )
    assert read_files(workspace / "artifacts") == files
    assert "rejected" in get_summary(prefect_url, read_records(workspace)[0])

    record = run_flow(workspace, "--until=select", "--set=quality.quarantine=week-3.jsonl")
    assert (record["subset"], record["traces_scored"]) == (weeks.grown["subset"], 0)
    assert "quarantined" in get_summary(prefect_url, record)


@pytest.mark.extended
def test_killed_clone_ends_with_the_same_subset_and_scores_only_new_rows(
    weeks, environment, prefect_url, run_flow
):
    clone = weeks.workspace.parent / "clone"
    arguments = ("--until=select", f"--set=pool.paths={weeks.pool}")
    for kill in (Kill("validate", 0, Victim.COMMAND), Kill("score", 0, Victim.ALL)):
        result = run_and_kill(clone, kill, (), *arguments, environment=environment)
        assert (result.stage, result.survivor_count) == (kill.stage, 0)
    # A kill can also truncate the two files that DVC writes in place.
    (clone / "dvc.lock").write_text((clone / "dvc.lock").read_text()[:1001] + "\n: [")
    (clone / ".dvc" / "tmp" / "rwlock").write_text("")
    run_flow(clone, *arguments)
    last, *killed = read_records(clone)[:3]
    assert [record["status"] for record in killed] == ["crashed", "crashed"]
    states = {run["name"]: run["state_type"] for run in query_prefect(prefect_url, "flow_runs")}
    assert [states[record["id"]] for record in killed] == ["CRASHED", "CRASHED"]
    assert (last["subset"], last["traces_scored"]) == (weeks.grown["subset"], 9)
    assert read_signals(clone) == read_signals(weeks.workspace)


def test_diff_accounts_for_every_change(weeks, first_run):
    def compare(old, new):
        return json.loads(invoke_stepsift("diff", weeks.workspace, old["id"], new["id"], "--json"))

    old_ids, new_ids = (
        set(read_subset_ids(first_run.workspace / "artifacts")),
        set(read_subset_ids(weeks.artifacts)),
    )
    changes = compare(weeks.first, weeks.grown)
    moves = {trace["id"]: (trace["change"], trace["reason"]) for trace in changes["traces"]}
    assert moves.keys() == old_ids ^ new_ids and changes["kept"] == len(old_ids & new_ids)
    assert (moves[weeks.edited_id], moves[weeks.removed_id]) == (("left", "edited"), ("left", "removed"))
    changes = compare(weeks.first, weeks.tuned)
    assert changes["settings"] == {"grace.alpha": [0.7, 0.5], "select.ratio": [0.5, 0.25]}
    assert {trace["reason"] for trace in changes["traces"]} == {"settings changed"}
    assert "11 left, 11 stayed" in invoke_stepsift(
        "diff", weeks.workspace, weeks.first["id"], weeks.tuned["id"]
    )


def test_first_run_restores_from_the_remote_and_verifies_until_a_file_is_altered(weeks, first_run, tmp_path):
    clone, run_id = tmp_path / "clone", weeks.first["id"]
    remote = shutil.copytree(weeks.workspace.parent / "remote", tmp_path / "remote")
    invoke_stepsift("clone", remote, clone)
    invoke_stepsift("restore", clone, run_id, "--out", tmp_path / "out")
    assert read_files(tmp_path / "out").items() >= first_run.files.items()
    assert "verifies" in invoke_stepsift("verify", clone, run_id)

    def alter_subset(store):
        path = store / "files" / "md5" / weeks.first["subset"][:2] / weeks.first["subset"][2:]
        path.chmod(0o644)
        path.write_bytes(path.read_bytes().replace(b"1", b"2"))
        path.chmod(0o444)

    alter_subset(clone / ".dvc" / "cache")
    with pytest.raises(StepsiftError, match=r"artifacts/subset\.jsonl has been altered"):
        invoke_stepsift("verify", clone, run_id)
    alter_subset(remote)
    with pytest.raises(StepsiftError, match=r"subset\.jsonl has been altered in the remote"):
        invoke_stepsift("restore", clone, run_id, "--out", tmp_path / "altered")
    assert not (tmp_path / "altered").exists()


def test_clean_frees_older_runs_and_keeps_the_retained_ones(weeks, tmp_path):
    workspace = shutil.copytree(weeks.workspace, tmp_path / "ws")
    run_dvc(workspace, "remote", "remove", "team")
    objects = read_files(workspace / ".dvc" / "cache")
    assert clean_workspace(Workspace(workspace), keep=1, dry_run=True).freed > 0
    assert read_files(workspace / ".dvc" / "cache") == objects
    result = clean_workspace(Workspace(workspace), keep=1)
    assert [record.id for record in result.kept] == [weeks.grown["id"]]
    invoke_stepsift("verify", workspace, "latest", "--sample=0")
    with pytest.raises(StepsiftError, match="is not in the DVC cache"):
        invoke_stepsift("restore", workspace, weeks.tuned["id"], "--out", tmp_path / "out")


def test_copied_workspace_does_not_write_to_the_original(weeks, first_run):
    run_directory = f".stepsift/mlflow/artifacts/{weeks.grown['mlflow_run_id']}"
    assert not (first_run.workspace / run_directory).exists()
    assert list(weeks.workspace.glob(f"{run_directory}/*/data_card.md"))
