import subprocess
import sys

import pytest

from stepsift.prompt import Prompt
from stepsift.tasks.sample import run_sample
from stepsift.tasks.warmup import run_warmup
from stepsift.training.scorer import get_scorer_directory
from stepsift.utils.storage import read_json, read_table, write_json
from tests.support import settings_with
from tests.training.support import store_traces

PAIRS = [(f"Question {number}", f"Answer {number}") for number in range(200)]

UNRELATED_SETTINGS = {
    "select.ratio": 0.5,
    "sft.epochs": 7,
    "warmup.checkpoint_minutes": 1,
    "warmup.learning_rate": 0.1,
    "model.max_tokens": 99,
}


def draw_sample(artifacts, values):
    run_sample(settings_with(values), artifacts)
    return read_table(artifacts.warmup_sample / "traces.parquet")["id"].to_pylist()


@pytest.mark.parametrize(("ratio", "count"), [(0, 0), (0.001, 1), (0.07, 7), (0.071, 8), (1, 100)])
def test_the_sample_is_the_fraction_rounded_up(artifacts, ratio, count):
    ids = store_traces(artifacts, PAIRS[:100], part_count=3)
    sample = draw_sample(artifacts, {"warmup.ratio": ratio})
    assert len(set(sample)) == len(sample) == count
    assert set(sample) <= set(ids)


def test_the_sample_does_not_depend_on_the_order_of_the_pool(artifacts):
    store_traces(artifacts, PAIRS)
    first = draw_sample(artifacts, {})
    assert draw_sample(artifacts, {"seed": 1}) != first
    store_traces(artifacts, PAIRS[::-1], part_count=4)
    assert draw_sample(artifacts, {}) == first


def test_the_sample_stays_until_its_settings_change(artifacts):
    store_traces(artifacts, PAIRS[:100])
    first = draw_sample(artifacts, {})
    later_ids = store_traces(artifacts, PAIRS[50:])
    assert draw_sample(artifacts, UNRELATED_SETTINGS) == first
    renewed = draw_sample(artifacts, {"warmup.draw": 1})
    assert len(renewed) == 8
    assert set(renewed) <= set(later_ids)


def test_the_population_lists_the_pool_at_the_time_of_the_draw(artifacts):
    ids = store_traces(artifacts, PAIRS[:100], part_count=3)
    draw_sample(artifacts, {})
    store_traces(artifacts, PAIRS)
    draw_sample(artifacts, {})
    assert read_table(artifacts.warmup_sample / "population.parquet")["id"].to_pylist() == ids


def test_a_sample_that_recorded_further_settings_is_left_unchanged(artifacts):
    stored = {
        "seed": 0,
        "model": {"name": "other"},
        "warmup": {"ratio": 0.05, "draw": 0, "pack_tokens": 2048},
    }
    write_json(stored, artifacts.warmup_sample / "drawn_for.json")
    store_traces(artifacts, PAIRS)
    run_sample(settings_with({}), artifacts)
    assert [read_json(path) for path in artifacts.warmup_sample.iterdir()] == [stored]


def test_scoring_without_a_model_needs_no_sample(artifacts):
    store_traces(artifacts, PAIRS)
    assert draw_sample(artifacts, {"score.engine": "none"}) == []


def test_the_sample_keeps_its_own_images(artifacts):
    artifacts.images.mkdir(parents=True)
    for name in ("used.png", "other.png"):
        (artifacts.images / name).write_text(name)
    store_traces(
        artifacts, [(Prompt([{"role": "user", "content": [{"type": "image", "image": "used.png"}]}]), "Red.")]
    )
    draw_sample(artifacts, {})
    (artifacts.images / "used.png").unlink()
    assert [path.read_text() for path in (artifacts.warmup_sample / "images").iterdir()] == ["used.png"]


def test_without_a_warm_up_the_base_model_scores(artifacts, byte_model):
    store_traces(artifacts, PAIRS[:4])
    for ratio, scorer, traces in ((0.5, artifacts.scorer, 2), (0, byte_model, 0)):
        settings = settings_with({"model.name": str(byte_model), "warmup.ratio": ratio})
        run_sample(settings, artifacts)
        run_warmup(settings, artifacts)
        assert get_scorer_directory(settings, artifacts) == scorer
        assert read_json(artifacts.scorer / "training.json")["traces"] == traces


def test_drawing_and_skipping_import_no_pytorch():
    code = "import sys, stepsift.tasks.warmup; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
