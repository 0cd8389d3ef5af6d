"""Each stage's fingerprint follows what changes its result, and nothing else."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import stepsift
from stepsift.settings.file import override_settings
from stepsift.tasks.fingerprint import compute_fingerprints
from stepsift.utils import code_version
from stepsift.utils.storage import read_json
from stepsift.workspace.fingerprints import STAGE_LIBRARIES, compute_user_code_version, get_stage_code_version
from stepsift.workspace.paths import Workspace
from tests.flows.support import extract_release
from tests.utils.test_code_version import clear_process_caches

ALL = set(STAGE_LIBRARIES)


def compute_versions():
    clear_process_caches()
    return {stage: get_stage_code_version(stage) for stage in STAGE_LIBRARIES}


def find_changed(before, after):
    return {stage for stage in before if before[stage] != after[stage]}


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of the source, whose code versions are computed in place of the installed one's."""
    ignore = shutil.ignore_patterns("__pycache__")
    directory = shutil.copytree(Path(stepsift.__file__).parent, tmp_path / "stepsift", ignore=ignore)
    monkeypatch.setattr(code_version, "_PACKAGE_DIRECTORY", directory)
    yield directory
    clear_process_caches()


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    workspace = Workspace(extract_release(tmp_path))
    monkeypatch.chdir(workspace.root)
    return workspace


def test_code_changes_reach_only_the_stages_that_use_the_code(package):
    edits = {
        "validation/suite.py": ({"validate"}, {"ingest", "debias", "sft", "evaluate"}),
        "methods/rankers/casl.py": ({"select"}, {"ingest", "validate", "sft", "evaluate"}),
        "training/trainer.py": ({"sft"}, {"ingest", "validate", "debias", "select"}),
        "grading/equivalence.py": ({"evaluate"}, {"sft"}),
        "prompt.py": ({"ingest", "validate", "debias", "sft", "evaluate"}, set()),
        "reports/templates/report.html.jinja": ({"report"}, ALL - {"report"}),
        "cli/history.py": (set(), ALL),
    }
    versions = compute_versions()
    for name, (stale, current) in edits.items():
        with (package / name).open("a") as file:
            file.write("\nEDITED = True\n")
        changed = find_changed(versions, versions := compute_versions())
        assert stale <= changed and not current & changed, (name, changed)


def test_comments_change_no_stage(package):
    before = compute_versions()
    for path in package.glob("training/*.py"):
        path.write_text(f"# A comment.\n{path.read_text()}")
    assert compute_versions() == before


@pytest.mark.parametrize(
    ("library", "expected"),
    [("transformers", {"validate", "sft", "evaluate"}), ("math-verify", {"ingest", "debias", "evaluate"})],
)
def test_library_versions_reach_the_stages_that_use_them(package, monkeypatch, library, expected):
    before, get_version = compute_versions(), code_version.version
    monkeypatch.setattr(code_version, "version", lambda name: "0" if name == library else get_version(name))
    assert find_changed(before, compute_versions()) == expected


def test_warmup_fingerprint_is_that_of_the_release(workspace):
    fingerprints = compute_fingerprints(workspace.load_settings(), workspace.artifacts)
    assert fingerprints["warmup"] == read_json(workspace.fingerprints / "warmup.json")


@pytest.mark.parametrize(
    ("overrides", "name", "stage"),
    [
        ({"select.by": "ours:rank"}, "ours.py", "select"),
        ({"select.candidate_score": "./ours.py:rank"}, "ours.py", "select"),
        ({"study.arms": ["mine"], "study.variants": {"mine": {"by": "ours:rank"}}}, "ours.py", "select"),
        ({"evaluate.grader": "ours:rank"}, "ours.py", "evaluate"),
        ({"select.targets": "targets.jsonl"}, "targets.jsonl", "select"),
    ],
)
def test_users_files_make_their_stage_stale(workspace, overrides, name, stage):
    settings = override_settings(workspace.load_settings(), overrides)
    (workspace.root / name).write_text('{"question": "First?"}\n')
    before = compute_fingerprints(settings, workspace.artifacts)
    (workspace.root / name).write_text('{"question": "Second?"}\n')
    assert find_changed(before, compute_fingerprints(settings, workspace.artifacts)) == {stage}


def test_user_code_version_follows_the_users_imports_without_executing_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sources = {
        "ours/__init__.py": "",
        "ours/ranker.py": "import numpy, weights\nfrom . import helper\nraise SystemExit",
        "ours/helper.py": "",
        "ours/unused.py": "",
        "weights.py": "",
    }
    (tmp_path / "ours").mkdir()
    for name, text in sources.items():
        (tmp_path / name).write_text(text)
    for name, text in sources.items():
        before = compute_user_code_version("ours.ranker:rank")
        (tmp_path / name).write_text(f"{text}\n# A comment.")
        assert compute_user_code_version("ours.ranker:rank") == before
        (tmp_path / name).write_text(f"{text}\nWEIGHT = 2")
        assert (compute_user_code_version("ours.ranker:rank") == before) == (name == "ours/unused.py")


def test_fingerprint_stage_imports_no_torch():
    script = "import sys, stepsift.tasks.fingerprint; assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
