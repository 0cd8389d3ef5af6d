import pytest

from stepsift.errors import StepsiftError
from stepsift.workspace.creation import create_workspace, update_settings
from stepsift.workspace.versioning import open_repo
from tests.api.support import read_tree, run_dvc, run_git
from tests.support import SMOLLM, read_jsonl, write_jsonl


@pytest.fixture
def overrides(tmp_path, small_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"question": f"What is {n} + {n}?", "response": f"Double {n}.\n#### {2 * n}"} for n in range(20)]
    write_jsonl(tmp_path / "pool.jsonl", rows)
    return {"pool.paths": ["pool.jsonl"], "model.name": str(small_model)}


def test_init_pins_the_model_anchors_paths_and_holds_questions_out(tmp_path, overrides, smollm):
    workspace, held_out_count = create_workspace(tmp_path / "ws", overrides | {"model.name": SMOLLM})
    settings = workspace.load_settings()
    assert (settings.model.revision, settings.pool.paths) == (smollm.name, [str(tmp_path / "pool.jsonl")])
    assert held_out_count == len(read_jsonl(workspace.root / settings.evaluate.benchmarks[0])) == 2
    assert open_repo(workspace).site_cache_dir.startswith(str(workspace.state))

    update_settings(workspace, {"model.name": overrides["model.name"]})
    assert workspace.load_settings().model.revision is None


def test_a_pool_inside_the_workspace_moves_with_it(tmp_path, overrides):
    assert create_workspace(tmp_path, overrides)[0].load_settings().pool.paths == ["pool.jsonl"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pool.paths": ["absent.jsonl"]}, "does not exist"),
        ({"pool.paths": []}, "--pool"),
        ({"evaluate.benchmarks": ["absent.jsonl"]}, "absent.jsonl"),
        ({"model.name": "."}, "not a model"),
        ({"select.ratoi": 0.5}, "Did you mean select.ratio"),
    ],
)
def test_a_refused_init_leaves_nothing(tmp_path, overrides, change, message):
    before = set(tmp_path.iterdir())
    for directory in (tmp_path / "new" / "ws", tmp_path):
        with pytest.raises(StepsiftError, match=message):
            create_workspace(directory, overrides | change)
        assert set(tmp_path.iterdir()) == before


def test_an_existing_workspace_and_its_settings_survive_refusals(tmp_path, overrides):
    workspace, _ = create_workspace(tmp_path / "ws", overrides)
    before = read_tree(workspace.root)
    with pytest.raises(StepsiftError, match="already has"):
        create_workspace(tmp_path / "ws", overrides)
    with pytest.raises(StepsiftError, match="does not exist"):
        update_settings(workspace, {"seed": 1, "pool.paths": ["absent.jsonl"]})
    assert read_tree(workspace.root) == before


def test_files_that_settings_name_are_anchored_and_a_harness_needs_no_hold_out(tmp_path, overrides):
    (tmp_path / "grade.py").write_text("def grade(*arguments):\n    return True\n")
    overrides |= {
        "evaluate.harness_command": "harness {model} {output}",
        "evaluate.grader": "grade.py:grade",
        "select.candidate_score": "ws/rank.py:rank",
        "select.targets": "pool.jsonl",
    }
    workspace, held_out_count = create_workspace(tmp_path / "ws", overrides)
    settings = workspace.load_settings()
    assert (held_out_count, settings.evaluate.benchmarks) == (0, [])
    assert (settings.evaluate.grader, settings.select.candidate_score, settings.select.targets) == (
        f"{tmp_path}/grade.py:grade",
        "rank.py:rank",
        f"{tmp_path}/pool.jsonl",
    )


def test_settings_missing_from_the_file_are_written_for_dvc(tmp_path, overrides):
    workspace, _ = create_workspace(tmp_path / "ws", overrides)
    workspace.params.write_text("select:\n  ratio: 0.3\n")
    update_settings(workspace, {})
    assert workspace.load_settings().select.ratio == 0.3 and "alpha: 0.7" in workspace.params.read_text()


@pytest.mark.slow
def test_an_enclosing_git_repository_is_left_alone(tmp_path, overrides):
    run_git(tmp_path, "init")
    before = read_tree(tmp_path)
    create_workspace(tmp_path / "ws", overrides)
    assert run_dvc(tmp_path / "ws", "repro", "fingerprint").returncode == 0
    assert {name: data for name, data in read_tree(tmp_path).items() if not name.startswith("ws/")} == before


@pytest.mark.slow
def test_an_exponent_stays_a_number_also_after_dvc_sets_it(tmp_path, overrides):
    run_git(tmp_path, "init")
    workspace, _ = create_workspace(tmp_path, overrides)
    workspace.params.write_text(
        workspace.params.read_text().replace("learning_rate: null", "learning_rate: 2e-5")
    )
    assert workspace.load_settings().sft.learning_rate == 0.00002
    run_git(tmp_path, "add", ".")
    run_git(tmp_path, "commit", "-m", "Start")
    result = run_dvc(tmp_path, "exp", "run", "--set-param", "sft.learning_rate=3e-5", "fingerprint")
    assert result.returncode == 0, result.stderr
    settings = workspace.load_settings()
    assert (settings.sft.learning_rate, settings.warmup.learning_rate) == (0.00003, 0.00002)


def test_only_pool_takes_several_paths(tmp_path, overrides, cli):
    write_jsonl(tmp_path / "more.jsonl", [{"question": "What is 50 + 1?", "response": "Add.\n#### 51"}])
    arguments = ("init", "ws", "--model", overrides["model.name"], "--pool", "pool.jsonl")
    cli(*arguments, "--benchmark", "pool.jsonl", "more.jsonl", error="repeat --benchmark")
    cli(*arguments, "more.jsonl")
    assert str(tmp_path / "more.jsonl") in (tmp_path / "ws" / "params.yaml").read_text()
