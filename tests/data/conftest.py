import shutil
from dataclasses import dataclass

import pytest

from stepsift.artifacts import Artifacts
from stepsift.prompt import Prompt
from stepsift.tasks.ingest import run_ingest
from stepsift.utils.storage import read_table
from tests.support import settings_with, write_jsonl


@dataclass
class IngestResult:
    artifacts: Artifacts
    traces: list
    rejected: list

    def __getitem__(self, column):
        return [trace[column] for trace in self.traces]

    @property
    def reasons(self):
        return [(row["row"], row["reason"]) for row in self.rejected]

    @property
    def prompts(self):
        return [Prompt.from_json(text) for text in self["prompt"]]

    @property
    def questions(self):
        return [prompt.question for prompt in self.prompts]


@pytest.fixture
def ingest(tmp_path):
    """Return a function that ingests paths or a list of records. Its keyword `pool__gold` sets pool.gold."""

    def ingest_pool(*pool, **overrides):
        if isinstance(pool[0], list):
            pool = [write_jsonl(tmp_path / "pool.jsonl", pool[0])]
        overrides = {key.replace("__", "."): value for key, value in overrides.items()}
        artifacts = Artifacts.from_score_directory(tmp_path / "results")
        run_ingest(settings_with({"pool.paths": list(map(str, pool)), **overrides}), artifacts)
        shutil.rmtree(artifacts.traces, ignore_errors=True)
        shutil.copytree(artifacts.ingested, artifacts.traces)
        traces = read_table(artifacts.ingested).sort_by([("source", "ascending"), ("row", "ascending")])
        return IngestResult(artifacts, traces.to_pylist(), read_table(artifacts.ingest_rejected).to_pylist())

    return ingest_pool
