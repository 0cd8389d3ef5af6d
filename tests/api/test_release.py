"""What release 0.1.0 stored opens, restores, verifies and refreshes without rescoring."""

import json
import shutil

import pandas as pd
import pytest

import stepsift
from stepsift.lineage.run_records import find_run, list_runs, save_record
from stepsift.lineage.store import DvcStore
from stepsift.utils.storage import read_json, read_table
from stepsift.workspace.fingerprints import get_stage_code_version
from stepsift.workspace.paths import Workspace
from tests.api.support import read_tree
from tests.support import read_jsonl, run_stepsift

PAPER_COLUMNS = ["n_tokens", "n_steps", "logp", "ppl", "entropy", "first", "drop", "casl", "grace"]
PAPER_METHODS = ["grace", "casl", "drop", "logp", "entropy", "longest", "random"]


def assert_subsets_are_unchanged(directory, release, cli):
    for method in PAPER_METHODS:
        cli("select", directory, "--method", method, "--ratio", 0.25, "--out", "subset.jsonl")
        expected = (release / "subsets" / f"{method}.jsonl").read_bytes()
        assert (release / "subset.jsonl").read_bytes() == expected, method


def test_the_score_directory_gives_the_same_subsets_and_is_not_rescored(release, cli):
    assert_subsets_are_unchanged("scores", release, cli)
    cli("explain", "scores", "pool.jsonl:2")
    shutil.rmtree(release / "scores" / ".cache")
    arguments = ("generated/pool.jsonl", "--model", "ws/model", "--set", "score.dtype=float32")
    assert "Scored 0 traces and reused 60" in cli("score", *arguments, "--out", "scores").stdout
    assert_subsets_are_unchanged("scores", release, cli)


def test_scoring_the_fixed_input_again_gives_the_same_scores_and_subsets(release, cli):
    actual = stepsift.score("generated/pool.jsonl", "ws/model", "new", {"score.dtype": "float32"})
    expected = read_table(release / "scores" / "scores.parquet").to_pandas()
    pd.testing.assert_frame_equal(
        actual.set_index("id").sort_index()[PAPER_COLUMNS],
        expected.set_index("id").sort_index()[PAPER_COLUMNS],
        rtol=1e-5,
        atol=1e-6,
    )
    assert_subsets_are_unchanged("new", release, cli)


@pytest.mark.parametrize("from_remote", [False, True])
def test_the_workspace_opens_restores_and_verifies(from_remote, release, cli):
    workspace = "clone" if from_remote else "ws"
    if from_remote:
        cli("clone", "remote", "clone")
        assert read_tree(release / "clone" / "artifacts") == read_tree(release / "ws" / "artifacts")
    records = json.loads(cli("runs", workspace, "--json").stdout)
    assert [(record["status"], record["traces_selected"]) for record in records] == [
        ("completed", 15),
        ("completed", 12),
    ]
    changes = json.loads(cli("diff", workspace, "previous", "latest", "--json").stdout)
    questions = {row["question"] for row in read_jsonl(release / "generated" / "pool.jsonl")}
    assert changes["traces"] and {trace["question"] for trace in changes["traces"]} <= questions
    assert changes["traces"][0]["question"][:60] in cli("diff", workspace, "previous", "latest").stdout

    cli("restore", workspace, "latest", "--out", "restored")
    assert read_tree(release / "restored").items() >= read_tree(release / "ws" / "artifacts").items()
    cli("select", "restored", "--method", "grace", "--out", "subset.jsonl")
    cli("explain", workspace, "week-2.jsonl:1")
    for run in ("previous", "latest"):
        output = cli("verify", workspace, run, "--sample", 4).stdout
        assert "The stored scorer gives the stored signals for 4 sampled traces." in output
        assert output.endswith("verifies.\n")


def refresh_without_rescoring(workspace, *arguments):
    """Run up to `select`, assert that the scorer and signals were reused, and return the standard output."""
    stored = find_run(workspace, "latest")
    output = run_stepsift("run", workspace.root, "--until", "select", *arguments).stdout
    record = list_runs(workspace)[0]
    assert record.stages["warmup"]["outcome"] == "skipped"
    assert (record.scorer, record.traces_scored, record.traces_reused) == (stored.scorer, 0, 60)
    assert record.outputs["artifacts/scorer"] == stored.outputs["artifacts/scorer"]
    # The results of models that were trained on the previous subset must not stand beside the new one.
    assert record.subset != stored.subset
    assert "selected-0" in read_json(workspace.artifacts.metrics)["not_evaluated"]
    return output


@pytest.mark.slow
def test_the_workspace_refreshes_in_a_path_with_braces_and_replaces_its_report(release):
    workspace = Workspace((release / "ws").rename(release / "ws{a}"))
    artifacts = workspace.artifacts
    old_page = artifacts.report.read_bytes()
    workspace.params.write_text("# Reviewed.\n" + workspace.params.read_text())
    assert "60 traces read" in refresh_without_rescoring(workspace, "--set", "select.ratio=0.1")
    assert len(read_jsonl(artifacts.subset)) == read_json(artifacts.metrics)["pool"]["selected"] == 6
    assert artifacts.report.read_bytes() != old_page
    assert workspace.params.read_text().startswith("# Reviewed.\n")


@pytest.mark.slow
@pytest.mark.extended
def test_a_clone_from_the_remote_refreshes_and_verifies(release, cli):
    cli("clone", "remote", "clone")
    for name in ("model", "pool"):
        shutil.copytree(release / "ws" / name, release / "clone" / name)
    refresh_without_rescoring(Workspace(release / "clone"))
    assert "The stored signals give the same" in cli("verify", "clone", "latest", "--sample", 0).stdout
    assert "Not verified: the choice" in cli("verify", "clone", "previous", "--sample", 0).stdout


def replace_output(store, record, name, path, update_lock=True):
    """Store `path` as the run's output `name`, with every hash of the record adjusted."""
    old_id, new_id = record.outputs[name], store.add_file(path)
    record.outputs[name] = new_id
    record.subset = record.outputs["artifacts/subset.jsonl"]
    if update_lock:
        record.dvc_lock = record.dvc_lock.replace(old_id, new_id)
    save_record(store.workspace, record)


@pytest.fixture
def stored_run(release):
    store = DvcStore(Workspace(release / "ws"))
    return store, find_run(store.workspace, "latest")


def test_verify_says_what_it_cannot_recompute_and_fails_if_the_code_is_the_same(stored_run, cli):
    store, record = stored_run
    record.settings["select.method"] = "longest"  # The installed code now selects other traces.
    save_record(store.workspace, record)
    output = cli("verify", "ws", "latest", "--sample", 0).stdout
    assert "Not verified: the choice and order of the traces" in output and "stepsift 0.1.0" in output
    assert "The stored signals give the same" not in output

    record.code |= {stage: get_stage_code_version(stage) for stage in ("debias", "select")}
    save_record(store.workspace, record)
    cli(
        "verify", "ws", "latest", "--sample", 0, error="selection.parquet is not what the stored signals give"
    )


def test_verify_fails_on_an_altered_object_or_workspace_file(stored_run, release, cli):
    store, record = stored_run
    (release / "ws" / "artifacts" / "subset.jsonl").write_text("{}\n")
    cli("verify", "ws", "latest", error="artifacts/subset.jsonl has been altered in the workspace")
    path = store.get_object_path(record.outputs["artifacts/scores.parquet"])
    path.chmod(0o644)
    path.write_bytes(b"altered")
    cli("verify", "ws", "latest", error="artifacts/scores.parquet has been altered")


@pytest.mark.parametrize(
    ("update_lock", "message"),
    [(False, "is not the one in its dvc.lock"), (True, "does not hold the records of the selected traces")],
)
def test_verify_fails_on_a_replaced_subset(update_lock, message, stored_run, release, cli):
    replace_output(*stored_run, "artifacts/subset.jsonl", release / "subsets" / "random.jsonl", update_lock)
    cli("verify", "ws", "latest", "--sample", 0, error=message)


@pytest.mark.parametrize(
    ("name", "column", "message"),
    [
        ("scores.parquet", "grace", "scores.parquet is not what the stored signals give"),
        ("selection.parquet", "selected", "does not hold the records of the selected traces"),
    ],
)
def test_verify_fails_on_a_replaced_table(name, column, message, stored_run, release, cli):
    table = pd.read_parquet(release / "ws" / "artifacts" / name)
    table.assign(**{column: table[column].to_numpy()[::-1]}).to_parquet(release / name)
    replace_output(*stored_run, f"artifacts/{name}", release / name)
    cli("verify", "ws", "latest", "--sample", 0, error=message)
