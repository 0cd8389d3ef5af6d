"""Trained models in MLflow's registry, and the rules for promoting one to champion."""

import json
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from stepsift.errors import StepsiftError
from stepsift.evaluation.statistics import compare_models
from stepsift.evaluation.study import Evaluation
from stepsift.settings.tracking import TrackingSettings
from stepsift.tracking.champion import CHAMPION

_PROMOTED = "promoted"

Results = dict[str, dict[str, float | None]]
"""Accuracy and reference loss, by the digest of a benchmark's questions."""


def get_champion(client: MlflowClient, name: str) -> ModelVersion | None:
    """Return the version of the registered model `name` that has the alias, if any."""
    models = client.search_registered_models(f"name = '{name}'")
    version = client.get_registered_model(name).aliases.get(CHAMPION) if models else None
    return client.get_model_version(name, str(version)) if version else None


def register_model(
    client: MlflowClient,
    tracking: TrackingSettings,
    run_id: str,
    lineage: Mapping[str, Any],
    evaluation: Evaluation,
    base_evaluation: Evaluation | None,
) -> str | None:
    """Register the model in an MLflow run's artifacts, and promote it if it qualifies.

    Args:
        lineage: The version's tags, among them `model_md5`.

    Returns:
        A sentence with the decision, or None if these weights were already judged on the same results. They
        are not judged again, so a rollback persists.
    """
    name = tracking.name
    results: Results = {
        metrics["digest"]: {key: metrics[key] for key in ("accuracy", "reference_loss")}
        for metrics in evaluation.benchmarks.values()
    }
    tags = {**lineage, "results": json.dumps(results, sort_keys=True)}
    if not client.search_registered_models(f"name = '{name}'"):
        client.create_registered_model(name)
    same_weights = client.search_model_versions(f"name = '{name}' and tags.model_md5 = '{tags['model_md5']}'")
    version = next((other for other in same_weights if other.tags["results"] == tags["results"]), None)
    if version is None:
        source = f"{client.get_run(run_id).info.artifact_uri}/model"
        version = client.create_model_version(name, source, run_id, tags)
    elif "decision" in version.tags:
        return None

    champion = get_champion(client, name)
    if champion and champion.tags.get("model_md5") == tags["model_md5"]:
        # The champion's own weights under a new evaluation: later models must be compared with these results.
        reason = None
    else:
        reason = _check_against_base(evaluation, base_evaluation)
        if champion and not reason:
            reason = _check_against_champions(client, champion, results, tracking)
    if reason is None:
        _promote_version(client, name, str(version.version))
    client.set_model_version_tag(name, version.version, "decision", reason or _PROMOTED)
    decision = f"is not the champion, since {reason}" if reason else "is the champion"
    return f"Version {version.version} of the model {name} {decision}."


def get_rejection_reason(candidate: Results, champion: Results, tracking: TrackingSettings) -> str | None:
    """Return why `candidate` may not replace `champion`, or None if it may."""
    if not _are_comparable(candidate, champion):
        return (
            "it was not evaluated on the champion's benchmarks (`stepsift rollback --to` promotes it anyway)"
        )
    accuracy, champion_accuracy = _average_pairs(candidate, champion, "accuracy")
    if round(champion_accuracy - accuracy, 9) > tracking.accuracy_margin:
        return f"its accuracy is {accuracy:.1%} against {champion_accuracy:.1%}"
    loss, champion_loss = _average_pairs(candidate, champion, "reference_loss")
    if accuracy <= champion_accuracy and loss > champion_loss * (1 + tracking.loss_margin):
        return f"it is no more accurate, and its reference loss is {loss:.3f} against {champion_loss:.3f}"
    return None


def roll_back_champion(
    client: MlflowClient, name: str, target: int | None
) -> tuple[ModelVersion | None, ModelVersion]:
    """Move the alias to version `target`, or else to the one that the champion replaced.

    Returns:
        The previous champion, if there was one, and the new one.
    """
    champion = get_champion(client, name)
    if target is not None:
        version = str(target)
    elif champion is None:
        raise StepsiftError(
            f"The model {name} has no champion. `--to VERSION` promotes a registered version."
        )
    elif "replaced" not in champion.tags:
        raise StepsiftError(
            f"Version {champion.version} is the first champion, so there is none to go back to."
        )
    else:
        version = champion.tags["replaced"]
    try:
        successor = client.get_model_version(name, version)
    except MlflowException as error:
        raise StepsiftError(f"The model {name} has no version {version}.") from error
    if target is None:
        client.set_registered_model_alias(name, CHAMPION, version)
    else:
        client.set_model_version_tag(name, version, "manual", "true")
        _promote_version(client, name, version)
    return champion, successor


def _check_against_base(evaluation: Evaluation, base: Evaluation | None) -> str | None:
    """Return why a model does not beat the base model. Both are fixed weights, so seed variance does not apply."""
    if base is None or base.benchmark_digests != evaluation.benchmark_digests:
        return "the base model was not evaluated on the same questions"
    comparison = compare_models(
        *([model.correct[name] for name in base.benchmarks] for model in (evaluation, base))
    )
    if comparison.verdict == "better":
        return None
    reason = f"its accuracy is {evaluation.accuracy:.1%} against the base model's {base.accuracy:.1%}"
    return f"{reason}, which is within chance on these questions" if comparison.difference > 0 else reason


def _check_against_champions(
    client: MlflowClient, champion: ModelVersion, results: Results, tracking: TrackingSettings
) -> str | None:
    """Return why `results` do not qualify. The margins hold against all predecessors, so they cannot accumulate."""
    if reason := get_rejection_reason(results, _get_results(champion), tracking):
        return reason
    accuracy, champion_accuracy = _average_pairs(results, _get_results(champion), "accuracy")
    if accuracy > champion_accuracy:
        return None
    for predecessor in _iterate_predecessors(client, champion):
        earlier = _get_results(predecessor)
        if _are_comparable(results, earlier) and (reason := get_rejection_reason(results, earlier, tracking)):
            return f"{reason} for version {predecessor.version}, an earlier champion"
    return None


def _iterate_predecessors(client: MlflowClient, champion: ModelVersion) -> Iterator[ModelVersion]:
    """Yield the champions that led to this one, newest first, back to one that was promoted manually."""
    while "manual" not in champion.tags and champion.tags.get("decision") == _PROMOTED:
        replaced = champion.tags.get("replaced")
        # Only a manual promotion replaces a later version.
        if replaced is None or int(replaced) >= int(champion.version):
            return
        try:
            champion = client.get_model_version(champion.name, replaced)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return
            raise
        yield champion


def _promote_version(client: MlflowClient, name: str, version: str) -> None:
    champion = get_champion(client, name)
    if champion and str(champion.version) != version:
        client.set_model_version_tag(name, version, "replaced", champion.version)
    client.set_registered_model_alias(name, CHAMPION, version)


def _get_results(version: ModelVersion) -> Results:
    return json.loads(version.tags.get("results", "{}"))


def _are_comparable(candidate: Results, champion: Results) -> bool:
    return bool(champion) and champion.keys() <= candidate.keys()


def _average_pairs(candidate: Results, champion: Results, metric: str) -> tuple[float, float]:
    """Return both means of `metric`, over the champion's benchmarks for which both have a value."""
    pairs = [(candidate[digest][metric], champion[digest][metric]) for digest in champion]
    complete = [(new, old) for new, old in pairs if new is not None and old is not None] or [(0, 0)]
    return fmean(new for new, _ in complete), fmean(old for _, old in complete)
