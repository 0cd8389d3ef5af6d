import shutil

import pytest

from stepsift.artifacts import Artifacts
from stepsift.settings.file import override_settings, save_settings
from stepsift.tasks.select import run_select
from tests.reports.support import CORRECT_COUNTS, generate_pool_rows, score_pool, write_evaluation


def copy_score_directory(settings, artifacts, directory):
    return settings, Artifacts.from_score_directory(shutil.copytree(artifacts.root, directory / "scores"))


@pytest.fixture(scope="session")
def _scored_template(tmp_path_factory, tiny_model):
    return score_pool(tmp_path_factory.mktemp("scored"), tiny_model, generate_pool_rows())


@pytest.fixture(scope="session")
def _studied_template(_scored_template, tmp_path_factory):
    settings, artifacts = copy_score_directory(*_scored_template, tmp_path_factory.mktemp("studied"))
    arms = [arm for arm in CORRECT_COUNTS if arm]
    settings = override_settings(settings, {"study.arms": arms, "study.seeds": [0, 1]})
    save_settings(settings, artifacts.root / "params.yaml")
    run_select(settings, artifacts)
    for arm, by_seed in CORRECT_COUNTS.items():
        for seed, correct_count in enumerate(by_seed):
            write_evaluation(artifacts, arm, seed, correct_count)
    return settings, artifacts


@pytest.fixture
def scored(_scored_template, tmp_path):
    """The settings and artifacts of a score directory without a selection."""
    return copy_score_directory(*_scored_template, tmp_path)


@pytest.fixture
def studied(_studied_template, tmp_path):
    """The same with a selection, and evaluations of known accuracy for two seeds."""
    return copy_score_directory(*_studied_template, tmp_path)
