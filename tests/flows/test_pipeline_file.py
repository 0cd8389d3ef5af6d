"""What dvc.yaml declares, and its migration."""

import pytest
from ruamel.yaml import YAML

import stepsift.tasks
from stepsift.errors import StepsiftError
from stepsift.settings.file import iterate_fields, save_settings
from stepsift.workspace.creation import write_definition
from stepsift.workspace.demo import write_demo_workspace
from stepsift.workspace.graph import Graph, check_stage_name
from stepsift.workspace.paths import Workspace
from stepsift.workspace.pipeline import migrate_pipeline, render_pipeline
from tests.flows.support import REPOSITORY, extract_release
from tests.support import settings_with

STAGES = YAML(typ="safe").load(render_pipeline())["stages"]
OWN_STAGE = """
  # Sends the subset to our trainer.
  upload:
    cmd: "./upload.sh artifacts/subset.jsonl"  # Needs a login.
    deps: [artifacts/subset.jsonl]
    params: [sft]
"""


def find_readers(key):
    return {
        name
        for name, stage in STAGES.items()
        if any(key == param or key.startswith(f"{param}.") for param in stage.get("params", ()))
    }


@pytest.fixture
def release(tmp_path):
    workspace = Workspace(extract_release(tmp_path))
    save_settings(workspace.load_settings(), workspace.params)
    return workspace


@pytest.mark.parametrize("name", ["params.yaml", "dvc.yaml"])
def test_repository_files_are_what_the_package_writes(tmp_path, name):
    write_demo_workspace(tmp_path)
    assert (REPOSITORY / name).read_text() == (tmp_path / name).read_text(), (
        "Run: python -m stepsift.workspace.demo ."
    )


def test_exactly_the_settings_that_change_a_result_are_declared():
    undeclared = {key for key, _ in iterate_fields() if not find_readers(key)}
    training_fields = (
        "checkpoint_minutes",
        "pack_tokens",
        "processes",
        "parallel",
    )
    assert {key for key in undeclared if not key.startswith(("ray.", "tracking."))} == {
        *(f"{section}.{name}" for section in ("warmup", "sft") for name in training_fields),
        *(
            "pool.held_out_share",
            "pool.max_held_out",
            "score.attention",
            "evaluate.server_requests",
            "evaluate.processes",
        ),
    }


def test_selection_settings_do_not_reach_the_scorer():
    assert find_readers("select.ratio") == {"select", "report"}
    assert find_readers("grace.alpha") == {"debias", "report"}
    assert find_readers("pool.paths") == {"quality_gate", "ingest"}


def test_tasks_package_lists_every_stage_and_output():
    lines = {line.split()[0]: line for line in stepsift.tasks.__doc__.splitlines() if line}
    for name, stage in STAGES.items():
        for output in (*stage["outs"], *stage.get("metrics", ())):
            path = output if isinstance(output, str) else next(iter(output))
            assert path.split("/")[1] in lines[name.removesuffix("_base")]


def test_graph_follows_the_study_and_stops_at_until(tmp_path):
    study = {"study.arms": ["selected", "grace_2.5pct"], "study.seeds": [0, 7]}
    write_definition(Workspace(tmp_path), settings_with(study))
    graph = Graph(Workspace(tmp_path))
    upstream = {stage.name: set(stage.upstream) for stage in graph.list_stages()}
    models = {f"{arm}-{seed}" for arm in study["study.arms"] for seed in study["study.seeds"]}
    assert upstream["report"] == {"evaluate_base", *(f"evaluate@{model}" for model in models)}
    assert upstream["warmup"] == {"sample"}
    names = [stage.name for stage in graph.list_stages("validate")]
    assert names == ["fingerprint", "quality_gate", "ingest", "validate"]
    assert {stage.name for stage in graph.list_stages("evaluate")} == upstream.keys() - {"report"}
    with pytest.raises(StepsiftError, match="Did you mean select"):
        check_stage_name(Workspace(tmp_path), "selct")


def test_migration_keeps_own_stages_comments_and_edits(release):
    text = release.pipeline.read_text().replace("\n  sft:\n", f"{OWN_STAGE}\n  # Our note on sft.\n  sft:\n")
    text = text.replace("cmd: stepsift stage score", "cmd: srun stepsift stage score  # On the cluster.")
    text = text.replace("params: [grace, aslec]", "params: [grace, aslec, {ours.yaml: [a]}]  # Ours too.")
    text = text.replace(
        "params: [sft, model.max_tokens]", "params:\n      - sft\n      - model.max_tokens\n    # Outputs."
    )
    release.pipeline.write_text(text)
    migrate_pipeline(release)

    migrated = release.pipeline.read_text()
    assert OWN_STAGE in migrated
    for comment in (
        "# Our note on sft.\n  sft:",
        "# On the cluster.",
        "# Ours too.",
        "# Outputs.\n    outs:",
    ):
        assert comment in migrated
    stages = YAML(typ="safe").load(migrated)["stages"]
    assert stages["score"]["cmd"] == "srun stepsift stage score"
    assert stages["debias"]["params"].pop() == {"ours.yaml": ["a"]}
    assert [name for name in stages if name != "upload"] == list(STAGES)
    for name, expected in STAGES.items():
        for key in ("deps", "params", "outs"):
            assert sorted(map(str, stages[name].get(key, ()))) == sorted(map(str, expected.get(key, ())))

    inodes = [path.stat().st_ino for path in (release.pipeline, release.dvc_lock)]
    migrate_pipeline(release)
    assert [path.stat().st_ino for path in (release.pipeline, release.dvc_lock)] == inodes


def test_migration_does_not_bring_back_removed_stages(release):
    document = YAML().load(release.pipeline)
    for name in ("sft", "evaluate_base", "evaluate"):
        del document["stages"][name]
    document["stages"]["report"]["deps"].remove("artifacts/evaluations")
    YAML().dump(document, release.pipeline)
    migrate_pipeline(release)
    assert "evaluations" not in release.pipeline.read_text()


@pytest.mark.parametrize(
    ("old", "new", "is_stale"),
    [
        ("", "", False),
        ("checkpoint_minutes: 10.0", "checkpoint_minutes: 1.0", False),
        ("epochs: 1.0", "epochs: 3.0", True),
    ],
)
def test_migrated_warmup_is_stale_only_if_its_training_changed(release, old, new, is_stale):
    assert old in release.params.read_text()
    release.params.write_text(release.params.read_text().replace(old, new))
    migrate_pipeline(release)
    assert Graph(release).is_stale("warmup") == is_stale


@pytest.mark.parametrize("text", ["stages: [", "stages:\n  a: 1", "[]"])
def test_invalid_pipeline_is_one_message(release, text):
    release.pipeline.write_text(text)
    with pytest.raises(StepsiftError, match="is not a DVC pipeline"):
        migrate_pipeline(release)
