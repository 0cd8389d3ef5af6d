import json

import numpy as np
import pytest

from stepsift.errors import StepsiftError
from stepsift.evaluation.study import Evaluation
from stepsift.settings.tracking import TrackingSettings
from stepsift.tracking.champion import list_champion_runs, roll_back
from stepsift.tracking.connection import connect_mlflow, get_artifact_location
from stepsift.tracking.registry import get_champion, get_rejection_reason, register_model


def build_results(accuracy, loss=1.0, benchmark="a"):
    return {benchmark: {"accuracy": accuracy, "reference_loss": loss}}


def build_evaluation(percent, loss=None, digest="a"):
    metrics = {"digest": digest, "accuracy": percent / 100, "reference_loss": loss}
    return Evaluation(None, {"test": metrics}, {"test": np.arange(100) < percent})


class Registry:
    """Registers models, which are named after their run, and reports the champion."""

    def __init__(self, workspace):
        self.client = connect_mlflow(workspace)
        experiment_id = self.client.create_experiment("test", get_artifact_location(workspace))
        self.run_id = self.client.create_run(experiment_id).info.run_id

    def register(self, name, percent, base=10, loss=None, digest="a", margin=0.0):
        lineage, tracking = {"model_md5": name, "run": name}, TrackingSettings(accuracy_margin=margin)
        evaluations = build_evaluation(percent, loss, digest), base and build_evaluation(base, digest=digest)
        self.message = register_model(self.client, tracking, self.run_id, lineage, *evaluations)
        champion = get_champion(self.client, "stepsift")
        return champion and champion.tags["run"]


@pytest.fixture
def registry(workspace):
    return Registry(workspace)


@pytest.mark.parametrize(
    ("candidate", "accepted"),
    [
        (build_results(0.6, loss=9), True),
        (build_results(0.5, loss=1.04), True),
        (build_results(0.49), False),
        (build_results(0.48, loss=0.1), False),
        (build_results(0.5, loss=1.06), False),
        (build_results(0.5, loss=None), True),
        (build_results(0.9, benchmark="easier"), False),
        (build_results(0.4) | build_results(1.0, benchmark="easier"), False),
        (build_results(0.5) | build_results(0.0, benchmark="harder"), True),
    ],
)
def test_a_model_must_be_no_worse_on_the_champions_benchmarks(candidate, accepted):
    assert (get_rejection_reason(candidate, build_results(0.5), TrackingSettings()) is None) == accepted


def test_a_champion_must_beat_the_base_model(registry, workspace):
    assert registry.register("below", 0) is None
    assert "0.0% against the base model's 10.0%" in registry.message
    assert registry.register("equal", 10) is None
    assert registry.register("within chance", 12) is None
    assert "within chance" in registry.message
    assert registry.register("no base", 90, base=None) is None
    assert list_champion_runs(workspace) == set()
    assert registry.register("good", 30) == "good"
    assert registry.register("below a new base", 40, base=50) == "good"


@pytest.mark.parametrize(("margin", "expected"), [(0.0, "60"), (0.01, "59"), (0.03, "57")])
def test_the_champion_does_not_drift_downwards(registry, margin, expected):
    champions = [registry.register(str(percent), percent, margin=margin) for percent in range(60, 53, -1)]
    assert champions[-1] == expected


def test_the_reference_loss_does_not_drift_upwards(registry):
    assert [registry.register(str(loss), 50, loss=loss) for loss in (1.0, 1.04, 1.08)] == [
        "1.0",
        "1.04",
        "1.04",
    ]
    assert "version 1, an earlier champion" in registry.message


def test_a_rollback_persists_and_lowers_the_requirement(registry, workspace):
    def roll_back_to(target=None):
        roll_back(workspace, target)
        (run,) = list_champion_runs(workspace)
        return run

    champions = [
        registry.register(name, percent) for name, percent in (("first", 50), ("worse", 30), ("better", 60))
    ]
    assert champions == ["first", "first", "better"]
    assert [roll_back_to(), registry.register("better", 60)] == ["first", "first"]
    assert len(registry.client.search_model_versions()) == 3
    with pytest.raises(StepsiftError, match="first champion"):
        roll_back_to()
    with pytest.raises(StepsiftError, match="no version 9"):
        roll_back_to(9)
    assert [roll_back_to(2), roll_back_to()] == ["worse", "first"]
    assert registry.register("equal to first", 50) == "equal to first"
    assert [roll_back_to(2), registry.register("equal to worse", 30)] == ["worse", "equal to worse"]


def test_any_version_can_be_promoted_before_there_is_a_champion(registry, workspace):
    registry.register("weak", 0)
    with pytest.raises(StepsiftError, match="has no champion"):
        roll_back(workspace, None)
    assert roll_back(workspace, 1) == "The champion of stepsift is version 1, from run weak."


def test_new_benchmarks_are_compared_once_the_champion_has_results_on_them(registry):
    registry.register("first", 60)
    assert registry.register("other", 90, digest="b") == "first"
    assert "rollback --to" in registry.message
    registry.register("first", 30, digest="b")
    assert [registry.register("worse", 29, digest="b"), registry.register("equal", 30, digest="b")] == [
        "first",
        "equal",
    ]


def test_a_registry_that_has_drifted_can_only_improve(registry):
    """Version 0.1.0 promoted any model within a point of the last champion."""
    registry.client.create_registered_model("stepsift")
    for index, accuracy in enumerate((0.6, 0.59, 0.58, 0.57)):
        tags = {
            "run": f"old {index}",
            "decision": "promoted",
            "results": json.dumps(build_results(accuracy, None)),
        }
        registry.client.create_model_version(
            "stepsift", "model", tags=tags | ({"replaced": index} if index else {})
        )
    registry.client.set_registered_model_alias("stepsift", "champion", "4")
    assert registry.register("lower", 56, margin=0.01) == "old 3"
    assert registry.register("higher", 58, margin=0.01) == "higher"
    registry.client.delete_model_version("stepsift", "4")
    assert registry.register("equal", 58, margin=0.01) == "equal"


def test_a_teams_champion_is_known_without_its_server(workspace, tmp_path, monkeypatch):
    team_registry = Registry(type(workspace)(tmp_path / "server"))
    team_registry.register("first", 50)
    team_registry.register("second", 60)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", team_registry.client.tracking_uri)
    assert list_champion_runs(workspace) == {"second"}
    roll_back(workspace, None)
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    assert list_champion_runs(workspace) == {"first"}
