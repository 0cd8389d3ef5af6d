"""stepsift replaces or deletes only what it wrote. The starting point is what release 0.1.0 stored."""

import random
import shutil
from pathlib import Path

import pytest
from filelock import FileLock

import stepsift
from stepsift.flows import launch
from stepsift.lineage.run_records import find_run
from stepsift.lineage.stage_outputs import check_stage_outputs, remove_report
from stepsift.lineage.store import DvcStore
from stepsift.utils.storage import atomic_write, read_json, read_table, remove_path
from stepsift.workspace.ownership import list_stage_outputs
from stepsift.workspace.paths import Workspace
from stepsift.workspace.pipeline import load_pipeline
from tests.api.support import read_tree, run_dvc, run_git, write_file
from tests.support import read_jsonl, write_jsonl

NOT_OWNED = "was not written by stepsift"
NOT_AN_EXPORT = "is not an unmodified export"
INIT_OPTIONS = (
    "--pool",
    "generated/pool.jsonl",
    "--model",
    "ws/model",
    "--benchmark",
    "generated/test.jsonl",
)
SCORE_OPTIONS = ("--model", "ws/model", "--set", "score.dtype=float32")
# Locks, caches and DVC's indexes, which hold no result and no setting.
STATE = (".stepsift/locks", ".stepsift/cache", ".stepsift/dvc", ".stepsift/manifest", ".dvc/tmp")


@pytest.mark.parametrize(
    "name",
    [
        "images/figure.png",
        "scorer/notes.txt",
        "plots/loss.svg",
        "metrics.json",
        "models/selected-0/notes.txt",
        "evaluations/base/notes.txt",
    ],
)
def test_init_and_clone_refuse_a_project_whose_file_a_run_would_delete(name, release, cli):
    write_file(f"project/artifacts/{name}")
    before = read_tree(release / "project")
    cli("init", "project", *INIT_OPTIONS, error=f"artifacts/{name} {NOT_OWNED}")
    cli("clone", "remote", "project", error=f"artifacts/{name.partition('/')[0]}")
    assert read_tree(release / "project") == before


@pytest.mark.parametrize("name", ["images/figure.png", "scorer/deep/notes.txt", "plots/loss.svg"])
def test_run_refuses_a_file_added_to_an_output_before_it_saves_anything(name, release, cli):
    write_file(f"ws/artifacts/{name}")
    before = read_tree(release / "ws", STATE)
    cli("run", "ws", "--set", "select.ratio=0.5", error=f"artifacts/{name} {NOT_OWNED}")
    assert read_tree(release / "ws", STATE) == before


def test_run_refuses_an_arm_s_path_only_once_the_study_has_that_arm(release, cli):
    workspace = Workspace(release / "ws")
    write_file("ws/artifacts/models/grace-0/notes.txt")
    write_file("ws/artifacts/notes.txt")
    check_stage_outputs(workspace, workspace.load_settings())
    cli("run", "ws", "--set", "study.arms=selected,grace", error=f"grace-0/notes.txt {NOT_OWNED}")


def test_run_refuses_an_input_that_it_would_replace(release, cli):
    cli("run", "ws", "--set", "model.name=ws/artifacts/models/selected-0", error="is an input")


def test_the_path_of_a_deleted_output_is_the_user_s_again(release):
    workspace = Workspace(release / "ws")
    remove_report(workspace)
    assert not any(path.exists() for path in workspace.artifacts.list_outputs("report"))
    write_file(workspace.artifacts.metrics)
    remove_report(workspace)
    with pytest.raises(stepsift.StepsiftError, match=f"metrics.json {NOT_OWNED}"):
        check_stage_outputs(workspace, workspace.load_settings())


def test_an_output_that_dvc_never_committed_is_still_stepsift_s(release):
    workspace = Workspace(release / "ws")
    check_stage_outputs(workspace, workspace.load_settings())
    with atomic_write(workspace.artifacts.plots) as temporary_path:
        write_file(temporary_path / "new.svg")
    workspace.dvc_lock.write_text(": [")
    check_stage_outputs(workspace, workspace.load_settings())
    remove_report(workspace)
    assert not workspace.artifacts.plots.exists()


def test_every_output_in_dvc_yaml_is_checked(release, cli):
    cli("init", "project", *INIT_OPTIONS)
    workspace = Workspace(release / "project")
    declared = {Path(output.fs_path) for output in DvcStore(workspace).repo.index.outs}
    assert declared - {workspace.fingerprints} <= set(
        list_stage_outputs(workspace, workspace.load_settings())
    )
    assert next(iter(load_pipeline(workspace)["stages"])) == "fingerprint"


@pytest.mark.slow
def test_dvc_repro_stops_at_the_first_stage(release, cli):
    cli("init", "project", *INIT_OPTIONS)
    figure = write_file("project/artifacts/images/figure.png")
    result = run_dvc(release / "project", "repro")
    assert result.returncode and f"figure.png {NOT_OWNED}" in result.stderr
    assert figure.exists() and not (release / "project" / "artifacts" / "sources.json").exists()


@pytest.mark.parametrize(
    "name", ["images/a.png", "scores.parquet", "params.yaml", ".cache/spans/a", "scorer/a"]
)
def test_score_refuses_a_directory_whose_file_it_would_replace(name, release, cli):
    write_file(f"out/{name}")
    before = read_tree(release / "out")
    cli("score", "generated/pool.jsonl", *SCORE_OPTIONS, "--out", "out", error=f"out/{name} {NOT_OWNED}")
    assert read_tree(release / "out") == before


def test_a_score_directory_keeps_files_that_the_user_added(release, cli):
    plot, page = write_file("scores/plots/mine.svg"), write_file("scores/report.html")
    cli("report", "scores", error=NOT_OWNED)
    cli("score", "generated/pool.jsonl", *SCORE_OPTIONS, "--out", "scores")
    assert plot.read_text() == page.read_text() == "The user's own text.\n"
    write_file("scores/traces.parquet/notes.txt")
    cli("score", "generated/pool.jsonl", *SCORE_OPTIONS, "--out", "scores", error=f"notes.txt {NOT_OWNED}")


@pytest.mark.parametrize(
    "out", ["ws/artifacts", "ws/artifacts/plots/x", "ws/.stepsift/cache/x", "scores/images/x"]
)
def test_no_results_are_written_inside_other_results(out, release, cli):
    cli("score", "generated/pool.jsonl", *SCORE_OPTIONS, "--out", out, error="stepsift's own files")
    cli("restore", "ws", "latest", "--out", out, error="stepsift's own files")
    cli("init", out, *INIT_OPTIONS, error="stepsift's own files")


@pytest.mark.parametrize(
    ("working_directory", "arguments", "message"),
    [
        ("generated", ("select", "../scores", "--out", "pool.jsonl"), "is a file of the pool"),
        (".", ("select", "scores", "--out", "link.jsonl"), "is a file of the pool"),
        (".", ("select", "scores", "--out", "linked/../generated/test.jsonl"), NOT_AN_EXPORT),
        (".", ("select", "scores", "--out", "subsets/grace.jsonl"), NOT_AN_EXPORT),
        (".", ("select", "scores", "--out", "scores/scores.parquet"), "stepsift's own files"),
        (".", ("select", "scores", "--out", "ws/artifacts/subset.jsonl"), "stepsift's own files"),
        (".", ("select", "ws", "--out", "ws/test.jsonl"), "is an input"),
        (".", ("select", "ws", "--out", "ws/artifacts/traces.parquet/more.parquet"), "stepsift's own files"),
        (
            ".",
            ("explain", "scores", "pool.jsonl:1", "--html", "generated/pool.jsonl"),
            "is a file of the pool",
        ),
        (".", ("explain", "scores", "pool.jsonl:1", "--html", "generated"), "is a directory"),
        (".", ("report", "ws", "--out", "ws/dvc.yaml"), NOT_AN_EXPORT),
        (".", ("restore", "ws", "latest", "--out", "linked"), "is not an empty directory"),
    ],
)
def test_an_output_option_aimed_at_an_existing_file_is_refused(
    working_directory, arguments, message, release, cli, monkeypatch
):
    (release / "link.jsonl").symlink_to("generated/pool.jsonl")
    (release / "linked").symlink_to("generated")
    exclude = (*(f"ws/{name}" for name in STATE), "scores/.stepsift")
    before = read_tree(release, exclude)
    monkeypatch.chdir(working_directory)
    assert not cli(*arguments, error=message).stdout
    assert read_tree(release, exclude) == before


def test_an_export_is_replaced_only_while_it_is_unmodified(release, cli):
    export, link = release / "best.jsonl", release / "latest.jsonl"
    cli("select", "scores", "--method", "logp", "--ratio", 0.1, "--out", export)
    link.symlink_to(export)
    cli("select", "ws", "--method", "logp", "--ratio", 0.2, "--out", link)
    assert link.is_symlink() and len(read_jsonl(export)) == 12
    shutil.copy(export, "copy.jsonl")
    cli("select", "scores", "--out", "copy.jsonl", error=NOT_AN_EXPORT)
    edited = export.read_bytes().replace(b"1", b"2")
    export.write_bytes(edited)
    cli("select", "scores", "--out", export, error=NOT_AN_EXPORT)
    assert export.read_bytes() == edited


@pytest.mark.parametrize(
    "paths", [["ws/pool"], ["ws/pool/*.jsonl"], ["ws/pool/a.jsonl", "ws/pool/week-1.jsonl"]]
)
def test_an_export_in_the_pool_s_directory_is_not_read_back(paths, release, cli):
    (release / "ws" / "pool" / "week-2.jsonl").unlink()
    cli("select", "scores", "--method", "logp", "--format", "trl", "--out", "ws/pool/a.jsonl")
    result = cli("score", *paths, *SCORE_OPTIONS, "--out", "scores")
    assert [source["source"] for source in read_json(release / "scores" / "sources.json")["files"]] == [
        "ws/pool/week-1.jsonl"
    ]
    assert len(read_table(release / "scores" / "rejected.parquet")) == 0 and "a.jsonl" in result.stderr


def test_an_export_is_a_pool_if_it_is_named_and_is_then_not_replaced(release, cli):
    cli("select", "scores", "--method", "logp", "--ratio", 0.25, "--out", "best.jsonl")
    assert "reused 15" in cli("score", "best.jsonl", *SCORE_OPTIONS, "--out", "scores").stdout
    cli("select", "scores", "--out", "best.jsonl", error="is a file of the pool")


def test_select_after_a_failed_score_says_so_and_the_next_score_reuses_the_signals(release, cli):
    write_jsonl(release / "empty.jsonl", [{"question": "Why?", "response": ""}])
    cli("score", "empty.jsonl", *SCORE_OPTIONS, "--out", "scores", error="No valid trace")
    cli("select", "scores", "--out", "subset.jsonl", error="scoring has not completed")
    assert "reused 60" in cli("score", "generated/pool.jsonl", *SCORE_OPTIONS, "--out", "scores").stdout


def test_trying_a_selection_or_a_report_changes_nothing_in_a_locked_workspace(release, cli, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(release))
    before = read_tree(release / "ws", STATE)
    with FileLock(release / "ws" / ".stepsift" / "locks" / "run"):
        cli("select", "ws", "--set", "select.method=logp", "--set", "select.ratio=0.1", "--out", "a.jsonl")
        assert len(stepsift.select("ws", "grace", settings={"select.ratio": 0.2, "grace.alpha": 0.5})) == 12
        output = cli("report", "ws", "--set", "select.ratio=0.1").stdout
        cli("explain", "ws", "week-1.jsonl:1", "--set", "select.ratio=0.1", "--html", "trace.html")
        cli("run", "ws", "--set", "select.ratio=0.1", error="is busy")
    assert len(read_jsonl(release / "a.jsonl")) == 6
    assert "<title>stepsift report" in Path(output.rpartition("Report: ")[2].strip()).read_text()
    assert read_tree(release / "ws", STATE) == before


def test_a_user_s_gitignore_is_kept_and_the_pool_s_copies_are_ignored(release, cli):
    write_file("project/.gitignore", "*.log\n")
    run_git("project", "init")
    cli("init", "project", *INIT_OPTIONS[:4])
    for name in ("artifacts/subset.jsonl", ".dvc/cache/files/md5/00/00", ".dvc/config.local"):
        write_file(f"project/{name}")
    assert Path("project/.gitignore").read_text() == "*.log\n"
    assert list(Path("project/.stepsift/cache").rglob("*.parquet"))
    assert set(run_git("project", "ls-files", "--others", "--exclude-standard").split()) == {
        *(".gitignore", ".dvc/.gitignore", "artifacts/.gitignore", ".dvc/config", ".dvcignore"),
        *("dvc.yaml", "params.yaml", "heldout.jsonl"),
    }


USER_FILES = (
    *("notes.jsonl", "page.html", "data/table.parquet", "data/rows.json", "empty.jsonl"),
    *("project/artifacts/images/figure.png", "project/artifacts/metrics.json", "out/images/a.png"),
    *("scores/plots/mine.svg", "scores/selection.parquet", "other/params.yaml", "other/.cache/pool/a.json"),
    *("ws/artifacts/notes.jsonl", "ws/artifacts/models/mine-0/weights.json", "ws/artifacts/plots/mine.svg"),
)
NEW_FILES = ("a.jsonl", "data/b.parquet", "ws/pool/c.jsonl", "scores/subset.jsonl", "d.html")
DIRECTORIES = ("new", "data", "project", "out", "other", "scores", "ws", "ws/artifacts", "generated", ".")


def replace_all_outputs(plan):
    """Stand in for the flow with its worst case, in which DVC deletes and rewrites every stage's outputs."""
    record = find_run(plan.workspace, "latest")
    for path in list_stage_outputs(plan.workspace, plan.settings):
        remove_path(path)
    outputs = {name: md5 for name, md5 in record.outputs.items() if name.startswith("artifacts/")}
    DvcStore(plan.workspace).checkout(outputs, plan.workspace.root)
    return record.id


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_no_sequence_of_commands_changes_a_user_s_file(seed, release, cli, monkeypatch):
    generator = random.Random(seed)
    monkeypatch.setattr(launch, "_run_flow", replace_all_outputs)
    monkeypatch.setattr("tempfile.tempdir", str(release))
    inputs = [*release.glob("generated/*"), *release.glob("ws/pool/*"), release / "ws" / "test.jsonl"]
    user_files = {path: path.read_bytes() for path in inputs}

    def add_user_file(name):
        path = release / name
        if path not in user_files and (name in NEW_FILES or not path.exists()):
            user_files[path] = write_file(path, "" if "empty" in name else f"{name}\n").read_bytes()

    def spell(target):
        """Name `target` by an absolute path, a relative one, a link to it or a link to its directory."""
        path = release / target
        link = release / f"link-{generator.getrandbits(32)}{path.suffix}"
        match generator.randrange(4):
            case 0:
                return path
            case 1:
                return path.relative_to(Path.cwd(), walk_up=True)
            case 2:
                link.symlink_to(path)
                return link
        link.symlink_to(path.parent)
        return link / path.name

    for name in generator.sample(USER_FILES, 8):
        add_user_file(name)
    pool, model = release / "generated" / "pool.jsonl", release / "ws" / "model"
    trace_id = read_table(release / "scores" / "scores.parquet")["id"][0].as_py()
    exit_codes = []
    for _ in range(40):
        if generator.random() < 0.2:  # The user adds a file, or edits an export.
            add_user_file(generator.choice(USER_FILES + NEW_FILES))
        monkeypatch.chdir(release / generator.choice([".", "generated", "ws", "scores"]))
        results, workspace = spell(generator.choice(["scores", "ws"])), spell("ws")
        file = spell(generator.choice([*user_files, *NEW_FILES]))
        directory = spell(generator.choice(DIRECTORIES))
        arguments = generator.choice(
            [
                ("select", results, "--method", "logp", "--out", file),
                ("select", results, "--method", "random", "--format", "sharegpt", "--out", file),
                ("explain", results, trace_id, "--html", file),
                ("report", results, *generator.choice([(), ("--out", file)])),
                ("score", pool, "--model", model, "--set", "score.engine=none", "--out", directory),
                ("init", directory, "--pool", pool, "--model", model),
                ("restore", workspace, "previous", "--out", directory),
                ("clone", release / "remote", directory),
                ("clean", workspace, "--keep", 1),
                ("run", workspace),
            ]
        )
        result = cli(*arguments, check=False)
        exit_codes.append(result.code or 0)
        assert "Traceback" not in result.stderr, (arguments, result.stderr)
        assert {path: path.read_bytes() for path in user_files if path.is_file()} == user_files, arguments
    assert min(exit_codes.count(0), exit_codes.count(1)) >= 5
