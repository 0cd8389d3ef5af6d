"""Aggregation of a study's evaluations into metrics and verdicts for each arm."""

from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from stepsift.artifacts import Artifacts
from stepsift.evaluation.results import GENERATIONS_FILE, RESULTS_FILE, compute_subset_digest
from stepsift.evaluation.statistics import are_similar_sizes, compare_arms
from stepsift.settings import Settings
from stepsift.utils.storage import read_json, read_table
from stepsift.utils.tables import is_in

BASE = "base"

ArmMetrics = dict[str, dict[str, Any]]
"""The `arms` of metrics.json: each arm's metrics by its name."""


@dataclass(frozen=True)
class Evaluation:
    """The stored evaluation of one model."""

    subset_digest: str | None
    benchmarks: dict[str, dict[str, Any]]
    """The metrics of each benchmark, by name."""
    correct: dict[str, np.ndarray]
    """For each benchmark, 1 or 0 for each question's greedy answer."""

    @property
    def benchmark_digests(self) -> dict[str, str]:
        return {name: metrics["digest"] for name, metrics in self.benchmarks.items()}

    @property
    def accuracy(self) -> float:
        return fmean(metrics["accuracy"] for metrics in self.benchmarks.values())


def load_evaluation(artifacts: Artifacts, arm: str | None, seed: int = 0) -> Evaluation | None:
    """Load the evaluation of an arm's model, or of the base model if `arm` is None. Return None if it is absent."""
    directory = artifacts.get_evaluation_directory(arm, seed)
    if not (directory / RESULTS_FILE).exists():
        return None
    results = read_json(directory / RESULTS_FILE)
    rows = read_table(directory / GENERATIONS_FILE, ["benchmark", "problem", "sample", "correct"]).to_pandas()
    greedy = rows[rows["sample"] == 0].sort_values("problem").groupby("benchmark")["correct"]
    correct = {name: column.to_numpy(float) for name, column in greedy}
    return Evaluation(results["subset"], results["benchmarks"], correct)


def collect_study_results(settings: Settings, artifacts: Artifacts, scores: pd.DataFrame) -> ArmMetrics:
    """Return the metrics of the base model and of each evaluated arm, averaged over seeds.

    `scores` needs the columns `id` and `n_tokens`. An evaluation whose subset has since changed is omitted.
    """
    evaluations = _load_current_evaluations(settings, artifacts)
    arms = {arm: _summarize_arm(artifacts, arm, by_seed, scores) for arm, by_seed in evaluations.items()}
    full_accuracy = arms.get("full", {}).get("accuracy")
    for arm, metrics in arms.items():
        metrics["share_of_full"] = metrics["accuracy"] / full_accuracy if full_accuracy else None
        for key, control in _find_controls(arm, arms).items():
            metrics[key] = control and {
                "control": control,
                "equal_traces": are_similar_sizes(metrics["traces"], arms[control]["traces"]),
                **_compare_evaluations(list(evaluations[arm].values()), list(evaluations[control].values())),
            }
    return arms


def list_missing_evaluations(settings: Settings, arms: ArmMetrics) -> list[str]:
    """Return the study's models, as ARM-SEED, that have no current evaluation."""
    return [
        f"{arm}-{seed}"
        for arm in settings.study.arms
        for seed in settings.study.seeds
        if seed not in arms.get(arm, {}).get("seeds", [])
    ]


def get_headline_arm(arms: ArmMetrics) -> str | None:
    """Return the arm that the verdict is about: `selected`, or else the first that is not a control."""
    return min(
        (arm for arm in arms if arm != BASE),
        key=lambda arm: (arm != "selected", _get_control_family(arm) is not None, arm == "full"),
        default=None,
    )


def _load_current_evaluations(settings: Settings, artifacts: Artifacts) -> dict[str, dict[int, Evaluation]]:
    # The settings name the arms, because the files of a removed arm remain.
    models = [(None, 0), *((arm, seed) for arm in settings.study.arms for seed in settings.study.seeds)]
    evaluations: dict[str, dict[int, Evaluation]] = {}
    expected_digests = None
    for arm, seed in models:
        evaluation = load_evaluation(artifacts, arm, seed)
        if evaluation and evaluation.subset_digest == compute_subset_digest(artifacts, arm, seed):
            expected_digests = expected_digests or evaluation.benchmark_digests
            if evaluation.benchmark_digests == expected_digests:
                evaluations.setdefault(arm or BASE, {})[seed] = evaluation
    return evaluations


def _summarize_arm(
    artifacts: Artifacts, arm: str, by_seed: dict[int, Evaluation], scores: pd.DataFrame
) -> dict[str, Any]:
    evaluations = list(by_seed.values())
    sizes = [(0, 0)] if arm == BASE else [_measure_subset(artifacts, arm, seed, scores) for seed in by_seed]
    benchmarks = {
        name: {
            key: _average([evaluation.benchmarks[name].get(key) for evaluation in evaluations])
            for key in metrics
        }
        for name, metrics in evaluations[0].benchmarks.items()
    }
    return {
        "accuracy": fmean(evaluation.accuracy for evaluation in evaluations),
        **{
            key: _average([metrics[key] for metrics in benchmarks.values()])
            for key in ("mean_at_k", "pass_at_k", "cut_off_rate", "reference_loss")
        },
        "seeds": list(by_seed),
        "accuracy_by_seed": [evaluation.accuracy for evaluation in evaluations],
        "traces": round(fmean(trace_count for trace_count, _ in sizes)),
        "tokens": round(fmean(token_count for _, token_count in sizes)),
        "benchmarks": benchmarks,
    }


def _measure_subset(artifacts: Artifacts, arm: str, seed: int, scores: pd.DataFrame) -> tuple[int, int]:
    """Return the number of traces and of response tokens that a model was trained on."""
    ids = read_table(artifacts.get_arm_path(arm, seed)).to_pandas()["id"]
    return len(ids), int(scores["n_tokens"][is_in(scores["id"], ids)].sum())


def _average(values: list[Any]) -> Any:
    """Return the mean of the values that are not None. Equal values, such as digests, are returned unchanged."""
    present = [value for value in values if value is not None]
    return fmean(present) if len(set(present)) > 1 else next(iter(present), None)


def _get_control_family(arm: str) -> str | None:
    """Return a random arm's name without its budget, or None for any other arm."""
    families = ("random_tokens", "random_candidate", "random")
    return next((family for family in families if f"{arm}_".startswith(f"{family}_")), None)


def _find_controls(arm: str, arms: ArmMetrics) -> dict[str, str | None]:
    """Return, for each comparison key, the random arm of that family that is closest in size to `arm`."""

    def find_closest(family: str, size: str, *, must_match: bool) -> str | None:
        if arm == BASE or _get_control_family(arm):
            return None
        controls = [
            control
            for control, metrics in arms.items()
            if _get_control_family(control) == family
            and (not must_match or are_similar_sizes(metrics[size], arms[arm][size]))
        ]
        return min(controls, key=lambda control: abs(arms[control][size] - arms[arm][size]), default=None)

    return {
        "against_random": find_closest("random", "traces", must_match=False)
        or find_closest("random_tokens", "traces", must_match=False),
        "against_random_tokens": find_closest("random_tokens", "tokens", must_match=True),
        "against_random_candidate": find_closest("random_candidate", "traces", must_match=True),
    }


def _compare_evaluations(arm: list[Evaluation], control: list[Evaluation]) -> dict[str, Any]:
    def compare_on(benchmarks: list[str]) -> dict[str, Any]:
        matrices = (
            [np.array([evaluation.correct[name] for evaluation in evaluations]) for name in benchmarks]
            for evaluations in (arm, control)
        )
        return asdict(compare_arms(*matrices))

    names = list(arm[0].benchmarks)
    return {**compare_on(names), "benchmarks": {name: compare_on([name]) for name in names}}
