"""`clean` deletes only what stepsift stored and no retained run needs."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from stepsift.lineage.run_records import find_run
from stepsift.lineage.store import DvcStore, compute_md5
from stepsift.workspace.paths import Workspace
from stepsift.workspace.versioning import open_repo
from tests.api.support import read_tree, run_git, write_file


@pytest.fixture
def workspace(release):
    """The stored workspace without its remote, from which deleted objects could be fetched again."""
    workspace = Workspace(release / "ws")
    with open_repo(workspace).config.edit() as config:
        del config["core"]["remote"]
    return workspace


def test_an_older_run_is_deleted_and_a_dry_run_deletes_nothing(workspace, cli):
    before = read_tree(workspace.root / ".dvc" / "cache")
    dry_run = cli("clean", "ws", "--keep", 1, "--dry-run").stdout
    assert read_tree(workspace.root / ".dvc" / "cache") == before
    assert cli("clean", "ws", "--keep", 1).stdout == dry_run.replace("Would free", "Freed")
    cli("restore", "ws", "previous", "--out", "old", error="is not in the DVC cache")
    cli("restore", "ws", "latest", "--out", "new")


def test_the_champion_s_run_is_kept(workspace, cli):
    champion_run = find_run(workspace, "previous")
    with closing(sqlite3.connect(workspace.state / "mlflow" / "mlflow.db")) as connection, connection:
        connection.execute("UPDATE model_version_tags SET value = ? WHERE key = 'run'", [champion_run.id])
    assert "Runs kept: 2" in cli("clean", "ws", "--keep", 1).stdout
    cli("restore", "ws", "previous", "--out", "old")
    assert compute_md5(workspace.root.parent / "old" / "subset.jsonl") == champion_run.subset


def test_old_versions_of_the_user_s_dvc_data_are_kept(workspace, cli, monkeypatch):
    old_run, old_cache = (
        find_run(workspace, "previous"),
        read_tree(workspace.root / ".dvc" / "cache" / "files"),
    )
    cli("restore", "ws", "previous", "--out", "old")
    monkeypatch.chdir(workspace.root)
    run_git(".", "init")
    with open_repo(workspace).config.edit() as config:
        config["core"]["no_scm"] = False
    # The user's first versions have the same bytes, and so the same objects, as outputs of the older run.
    shutil.copy("../old/subset.jsonl", "train.jsonl")
    write_file("data/notes.txt", "Version 1.")
    shutil.copy("../old/scores.parquet", "data")
    open_repo(workspace).add(["train.jsonl", "data"])
    run_git(".", "add", "train.jsonl.dvc", ".dvc/config")
    run_git(".", "commit", "-m", "Version 1")
    shutil.rmtree("data")
    write_file("data/notes.txt", "Version 2.")
    write_file("train.jsonl", "Version 2.")
    open_repo(workspace).add(["train.jsonl", "data"])
    user_objects = read_tree(workspace.root / ".dvc" / "cache" / "files").keys() - old_cache.keys()

    cli("clean", ".", "--keep", 1)
    store = DvcStore(workspace)
    assert (
        len(user_objects) == 4
        and user_objects <= read_tree(workspace.root / ".dvc" / "cache" / "files").keys()
    )
    assert store.is_intact(old_run.subset) and store.is_intact(old_run.outputs["artifacts/scores.parquet"])
    assert not store.is_intact(old_run.outputs["artifacts/selection.parquet"])


def test_a_removed_arm_is_deleted_except_for_the_user_s_files(workspace, cli):
    workspace.params.write_text(
        workspace.params.read_text().replace('["selected", "random"]', '["selected"]')
    )
    artifacts = workspace.artifacts
    notes = [
        write_file(artifacts.get_model_directory("random", 0) / "notes.txt"),
        write_file(artifacts.models / "mine-0" / "a"),
    ]
    cli("clean", "ws")
    assert list(artifacts.get_model_directory("random", 0).iterdir()) == notes[:1] and notes[1].exists()
    assert (
        not artifacts.get_evaluation_directory("random", 0).exists()
        and artifacts.get_evaluation_directory("selected", 0).exists()
    )


def test_a_cache_that_links_to_a_shared_directory_is_not_cleaned(workspace, release, cli):
    shutil.rmtree(workspace.artifacts.cache)
    notes = write_file(release / "disk" / "notes.txt")
    workspace.artifacts.cache.symlink_to(notes.parent)
    assert "is not cleaned" in cli("clean", "ws").stderr and notes.exists()
