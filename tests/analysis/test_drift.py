import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.stats import ks_2samp

from stepsift.analysis.drift import measure_drift, save_previous_ids
from stepsift.artifacts import Artifacts
from stepsift.utils.storage import write_table


def generate_batch(name, size, shift=0.0, in_warmup=False):
    generator = np.random.default_rng(ord(name))
    columns = ["sift", "grace", "casl", "logp", "entropy", "n_tokens", "n_steps"]
    scores = pd.DataFrame(generator.normal(size=(size, len(columns))), columns=columns)
    ids = [f"{name}{row}" for row in range(size)]
    return scores.assign(
        id=ids, logp=scores["logp"] + shift, in_warmup=in_warmup, selected=scores["sift"] > 1
    )


@pytest.fixture
def refresh(tmp_path):
    artifacts = Artifacts.from_score_directory(tmp_path)

    def run_refresh(*batches):
        save_previous_ids(artifacts)
        scores = pd.concat(batches, ignore_index=True)
        write_table(pa.Table.from_pandas(scores), artifacts.scores)
        return measure_drift(artifacts, scores)

    return run_refresh


def test_drift_follows_the_last_change_of_the_pool(refresh):
    old, similar, shifted = (
        generate_batch("a", 2000),
        generate_batch("b", 300),
        generate_batch("c", 200, shift=1),
    )
    assert refresh(old) is None
    assert refresh(old) is None

    drift = refresh(old, similar)
    assert [drift[key] for key in ("new_traces", "old_traces", "removed_traces", "drifted")] == [
        300,
        2000,
        0,
        [],
    ]

    drift = refresh(old, shifted)
    assert [drift[key] for key in ("new_traces", "removed_traces", "drifted")] == [200, 300, ["logp"]]
    assert drift["columns"]["logp"]["shift"] == pytest.approx(1, abs=0.2)
    assert drift["columns"]["logp"]["distance"] == pytest.approx(
        ks_2samp(old["logp"], shifted["logp"]).statistic
    )
    assert refresh(old, shifted) == refresh(old, shifted) == drift


def test_the_warm_up_does_not_count_as_drift(refresh):
    old = [generate_batch("a", 1000), generate_batch("w", 1000, shift=3, in_warmup=True)]
    refresh(*old)
    assert "logp" not in refresh(*old, generate_batch("b", 300))["drifted"]


def test_null_scores_are_not_compared(refresh):
    old, new = (generate_batch(name, 100).assign(logp=None) for name in "ab")
    refresh(old)
    assert "logp" not in refresh(old, new)["columns"]
