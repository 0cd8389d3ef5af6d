import re
import zlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from stepsift import schemas
from stepsift.artifacts import Artifacts
from stepsift.prompt import Prompt
from stepsift.settings import Settings
from stepsift.tasks.debias import run_debias
from stepsift.utils.storage import compute_digest, remove_path, write_table


def build_trace(response, question="How many?", teacher=None, gold=None, logp=None):
    """Return one row of traces, spans and signals: a segment a line, a token a word, and seeded signals."""
    id = compute_digest(question, response)
    random = np.random.default_rng(zlib.crc32(id.encode()))
    lines = response.splitlines(keepends=True)
    words = [[zlib.crc32(word.encode()) >> 8 for word in re.findall(r"\w+|\S", line)] for line in lines]
    logps = [np.full(len(line), logp) if logp else -random.exponential(size=len(line)) for line in words]
    char_end = np.cumsum([len(line) for line in lines]).tolist()
    token_end = np.cumsum([len(line) for line in words]).tolist()
    a_ans, a_hist = random.uniform(-1, 1, (2, len(lines)))
    a_ans[-1] = a_hist[0] = a_hist[-1] = np.nan
    padding = [np.nan] * schemas.OPENING_TOKENS
    return {
        "id": id,
        "key": id,
        "question_id": compute_digest(question),
        "source": "pool.jsonl",
        "prompt": Prompt.from_question(question).to_json(),
        "response": response,
        "teacher": teacher,
        "gold": gold,
        "split": "line",
        "tokens": [1, 2, *(token for line in words for token in line), 3],
        "n_prompt": 2,
        "char_start": [0, *char_end[:-1]],
        "char_end": char_end,
        "token_start": [0, *token_end[:-1]],
        "token_end": token_end,
        "token_logp": logps,
        "end_logp": -0.5,
        "logp_sum": [line.sum() for line in logps],
        "logp_min": [line.min() for line in logps],
        "entropy_sum": [-2 * line.sum() for line in logps],
        "rank_sum": [3 * len(line) for line in logps],
        "brier_sum": [0.5 * len(line) for line in logps],
        "a_ans": a_ans,
        "a_hist": a_hist,
        "opening_logp": [x for line in logps for x in [*line, *padding][: schemas.OPENING_TOKENS]],
    }


@pytest.fixture
def trace():
    return build_trace


@pytest.fixture
def store(tmp_path):
    """Return a function that writes lists of generated traces as the parts of a scored pool."""

    def write(*parts, warmup=(), duplicates=()):
        artifacts = Artifacts.from_score_directory(tmp_path)
        tables = {
            artifacts.traces: schemas.TRACES,
            artifacts.spans: schemas.SPANS,
            artifacts.signals: schemas.SIGNALS,
        }
        for directory, schema in tables.items():
            remove_path(directory)
            for rows in parts:
                name = compute_digest([row["id"] for row in rows])
                write_table(pa.Table.from_pylist(rows, schema), directory / f"{name}.parquet")
        rejected = [{"id": row["id"], "reason": "duplicate"} for row in duplicates]
        write_table(pa.Table.from_pylist(rejected, schemas.REJECTED), artifacts.rejected)
        if warmup:
            write_table(
                pa.Table.from_pylist(warmup, schemas.TRACES), artifacts.warmup_sample / "traces.parquet"
            )
        return artifacts

    return write


@pytest.fixture
def score_rows(store):
    """Return a function that debiases generated traces and returns their scores in the given order."""

    def score(rows, **options):
        artifacts = store(rows, **options)
        run_debias(Settings(), artifacts)
        scores = pd.read_parquet(artifacts.scores).set_index("id", drop=False)
        return scores.loc[[row["id"] for row in rows]].reset_index(drop=True)

    return score
