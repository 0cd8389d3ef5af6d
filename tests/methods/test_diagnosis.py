import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr

from stepsift.methods.diagnosis import diagnose_pool
from stepsift.tasks.debias import run_debias
from tests.support import settings_with


def run_diagnosis(artifacts, values):
    run_debias(settings_with(values), artifacts)
    return json.loads(json.dumps(diagnose_pool(settings_with(values), artifacts), allow_nan=False))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_planted_bias_is_reported_with_its_sign(store, trace, sign):
    rows = [
        trace("word " * k + "\nA: 1", f"q{k // 2}", teacher="ab"[k > 10], logp=-3 + sign * k / 10)
        for k in range(1, 21)
    ]
    artifacts = store(rows[:7], rows[7:])
    diagnosis = run_diagnosis(artifacts, {"select.method": "logp"})

    assert diagnosis["correlations"]["logp"]["step_length"] == pytest.approx(sign)
    assert diagnosis["correlations"]["ppl"]["total_length"] == pytest.approx(sign)
    assert diagnosis["correlations"]["logp"]["teacher"] == pytest.approx(5 / np.std(range(20)))
    scores = pd.read_parquet(artifacts.scores).dropna(subset="grace")
    expected = spearmanr(scores["grace"], scores["step_length"]).statistic
    assert diagnosis["correlations"]["grace"]["step_length"] == pytest.approx(expected)
    assert diagnosis["overlap"]["logp"]["ppl"] == 1
    assert diagnosis["overlap"]["logp"]["longest"] == (sign > 0)

    lengths = diagnosis["step_length"]
    assert (sum(lengths["selected"]), sum(lengths["unselected"])) == (4, 16)
    assert lengths["selected_mean"] == (10.75 if sign > 0 else 2.75)
    assert (diagnosis["coverage"]["pool"]["questions"], diagnosis["coverage"]["subset"]["questions"]) == (
        11,
        3,
    )
    assert diagnosis["coverage"]["subset"]["teachers"] == {"ab"[sign > 0]: 1}


def test_likelihood_by_position_and_by_step_length(store, trace):
    row = trace("a b c d e f g h i j\nk")
    diagnosis = run_diagnosis(store([row]), {})
    long, short = row["token_logp"]
    by_position = {entry["position"]: entry["logp"] for entry in diagnosis["logp_by_position"]}
    assert [by_position[name] for name in ("1", "2", "later")] == pytest.approx(
        [(long[0] + short[0]) / 2, long[1], long[8:].mean()], abs=1e-5
    )
    by_length = {entry["step_length"]: entry["logp"] for entry in diagnosis["logp_by_step_length"]}
    assert by_length == pytest.approx({1: short[0], 10: long.mean()})


def test_the_warmup_bias_is_measured_and_removed(store, trace):
    rows = [trace(f"step {k}\nA: 1", f"q{k}", logp=-2 - k / 100 + (k % 5 == 0)) for k in range(50)]
    logp = run_diagnosis(store(rows, warmup=rows[::5]), {})["warmup"]["methods"]["logp"]
    assert logp["lift"] > 5
    assert logp["warmup_rate"] == logp["other_rate"] == 0.2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "responses", [["7"], ["no answer"], ["7", "8", "9"], ["a b\nA: 1", "no steps", "c\nd\ne"]]
)
@pytest.mark.parametrize("method", ["sift", "grace", "full"])
def test_tiny_pools_give_plain_numbers(store, trace, responses, method):
    rows = [trace(response) for response in responses]
    diagnosis = run_diagnosis(store(rows, [], warmup=rows[:1]), {"select.method": method})
    assert diagnosis["coverage"]["pool"]["traces"] == len(rows)
