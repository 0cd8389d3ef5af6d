import pytest

from stepsift.api.estimate import estimate_run
from stepsift.settings.file import override_settings


@pytest.mark.parametrize(
    ("changes", "expected_counts"),
    [
        ({"warmup.ratio": 0.25, "select.ratio": 0.5}, {"warmup": 3, "sft": 6}),
        ({"warmup.ratio": 0, "select.per_question": 1}, {"sft": 4}),
    ],
)
def test_the_estimate_covers_scoring_and_each_training(changes, expected_counts, validated_pool):
    settings, artifacts = validated_pool
    estimate = estimate_run(override_settings(settings, changes), artifacts)
    assert (estimate.traces, estimate.traces_timed) == (12, 12)
    assert {training.section: training.traces for training in estimate.trainings} == expected_counts
    sft = estimate.trainings[-1]
    assert 0 < sft.memory_bytes < sft.available_bytes
    # A training pass costs about three forward passes.
    scoring_seconds = estimate.seconds * sft.traces / 12 * settings.sft.epochs
    assert 1.5 < sft.min_seconds / scoring_seconds < 6
