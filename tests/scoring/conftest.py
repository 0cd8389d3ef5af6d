import pytest

from stepsift.artifacts import Artifacts
from stepsift.tasks.ingest import run_ingest
from stepsift.tasks.validate import run_validate
from tests.scoring.support import build_pool_rows, save_small_vocabulary_model
from tests.support import settings_with, write_jsonl


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    return save_small_vocabulary_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def validated_pool(tmp_path_factory, model_directory):
    """Three pool files, each with short and long rows, and each with one candidate of every question."""
    directory = tmp_path_factory.mktemp("validated")
    paths = [
        str(write_jsonl(directory / f"{teacher}.jsonl", build_pool_rows(teacher))) for teacher in range(3)
    ]
    settings = settings_with(
        {"pool.paths": paths, "model.name": str(model_directory), "score.dtype": "float32"}
    )
    artifacts = Artifacts.from_score_directory(directory / "out")
    run_ingest(settings, artifacts)
    run_validate(settings, artifacts)
    return settings, artifacts
