"""Logging one run to MLflow: a parent run for the refresh, and a child run for each model.

Everything is read from the DVC cache, so a run can be logged after later runs have replaced its files.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param
from mlflow.utils.mlflow_tags import MLFLOW_DATASET_CONTEXT, MLFLOW_PARENT_RUN_ID, MLFLOW_RUN_NOTE

from stepsift.evaluation.results import RESULTS_FILE
from stepsift.lineage.run_records import RunRecord
from stepsift.lineage.store import DvcStore
from stepsift.reports.formatting import escape_markdown
from stepsift.reports.summary import build_verdict
from stepsift.tracking.champion import record_team_champion
from stepsift.tracking.connection import connect_mlflow, get_artifact_location
from stepsift.tracking.views import VERDICT_TAG, save_views
from stepsift.utils.storage import read_json
from stepsift.workspace.paths import Workspace

_LOGGED_OUTPUTS = re.compile(
    r"artifacts/(models/.*|evaluations/.*|plots|metrics\.json|report\.html|data_card\.md)"
)
_MAX_PARAM_LENGTH = 6000
_MAX_METRIC_NAME_LENGTH = 250


def log_run(store: DvcStore, record: RunRecord) -> tuple[str, str | None]:
    """Log a completed run. Return the id of its parent MLflow run, and the registry's decision if there is one."""
    outputs = {name: key for name, key in record.outputs.items() if _LOGGED_OUTPUTS.fullmatch(name)}
    if (scorer := record.outputs.get("artifacts/scorer")) is not None:
        curve = "artifacts/scorer/training.json"
        if key := store.list_files({"artifacts/scorer": scorer}).get(curve):
            outputs[curve] = key
    client = connect_mlflow(store.workspace)
    with store.open_snapshot(outputs) as snapshot:
        return _RunLogger(client, store.workspace, snapshot, record).log_refresh()


def format_metric_name(*path: str) -> str:
    """Join `path` into a name that MLflow accepts. It refuses `pass@1`, and users name their benchmarks."""
    parts = (re.sub(r"[^\w-]+", "_", part.replace("@", "_at_")) or "_" for part in path)
    return "/".join(parts)[-_MAX_METRIC_NAME_LENGTH:].lstrip("/")


def _flatten_metrics(values: Mapping[str, Any], *path: str) -> Iterator[tuple[str, float]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten_metrics(value, *path, key)
        elif isinstance(value, int | float) and math.isfinite(value):
            yield format_metric_name(*path, key), float(value)


class _RunLogger:
    """Logs `record` of `workspace`. `snapshot` is a temporary workspace that holds the record's outputs."""

    def __init__(
        self, client: MlflowClient, workspace: Workspace, snapshot: Workspace, record: RunRecord
    ) -> None:
        self._client, self._workspace, self._snapshot, self._record = client, workspace, snapshot, record
        self._artifacts = snapshot.artifacts
        self._settings = record.get_settings()
        self._start_time = int(record.started.timestamp() * 1000)
        self._end_time = int((record.ended or record.started).timestamp() * 1000)
        self._experiment_id = self._open_experiment(self._settings.tracking.name)
        # An interrupted attempt's runs are completed, not duplicated. The parent's key is None.
        self._existing_runs = {
            run.info.run_name if MLFLOW_PARENT_RUN_ID in run.data.tags else None: run.info.run_id
            for run in client.search_runs([self._experiment_id], f"tags.`stepsift.run` = '{record.id}'")
        }

    def log_refresh(self) -> tuple[str, str | None]:
        artifacts, study = self._artifacts, self._settings.study
        metrics = read_json(artifacts.metrics) if artifacts.metrics.exists() else {}
        parent_id = self._log_parent(metrics)
        model_run_ids = {
            (arm, seed): self._log_child(parent_id, arm, seed)
            for arm, seed in [(None, 0), *((arm, seed) for arm in study.arms for seed in study.seeds)]
            if artifacts.get_evaluation_directory(arm, seed).exists()
            or (arm and artifacts.get_model_directory(arm, seed).exists())
        }
        decision = None
        arm, seed = metrics.get("headline"), study.seeds[0]
        if arm and (arm, seed) in model_run_ids:
            decision = self._register_model(arm, seed, model_run_ids[arm, seed])
        record_team_champion(self._workspace, self._client, self._settings.tracking.name)
        self._client.set_terminated(parent_id, end_time=self._end_time)
        return parent_id, decision

    def _open_experiment(self, name: str) -> str:
        experiment = self._client.get_experiment_by_name(name)
        if experiment is None:
            # The tag opens the experiment on its runs, and not on MLflow's pages for chat traces.
            tags = {"mlflow.experimentKind": "finetuning"}
            location = get_artifact_location(self._workspace)
            experiment = self._client.get_experiment(self._client.create_experiment(name, location, tags))
        elif experiment.lifecycle_stage == "deleted":
            self._client.restore_experiment(experiment.experiment_id)
        save_views(self._client, experiment)
        return experiment.experiment_id

    def _open_run(self, name: str, tags: dict[str, str]) -> str:
        if run_id := self._existing_runs.get(name if MLFLOW_PARENT_RUN_ID in tags else None):
            return run_id
        tags = tags | {"stepsift.run": self._record.id}
        return self._client.create_run(self._experiment_id, self._start_time, tags, name).info.run_id

    def _log_parent(self, metrics: dict[str, Any]) -> str:
        record, artifacts = self._record, self._artifacts
        tags = {"stepsift.prefect_run": record.prefect_run_id or ""}
        values = record.model_dump(include={"traces_scored", "traces_reused", "traces_selected"})
        if metrics:
            verdict = build_verdict(metrics)
            tags[VERDICT_TAG] = verdict.word
            tags[MLFLOW_RUN_NOTE] = escape_markdown(" ".join([f"{verdict.title}.", *verdict.sentences]))
            values |= {key: metrics.get(key) for key in ("pool", "quality", "drift")} | metrics["arms"]
            if metrics["headline"] and (comparison := metrics["arms"][metrics["headline"]]["against_random"]):
                values["points_over_random"] = round(100 * comparison["difference"], 2)
        run_id = self._open_run(f"{record.started:%Y-%m-%d %H:%M} {self._settings.select.label[:40]}", tags)

        params = {
            key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for key, value in record.settings.items()
        }
        self._log_batch(run_id, params, values, self._read_curve(artifacts.scorer, "warmup"))
        self._log_inputs(run_id, {"pool": "artifacts/ingested.parquet", "subset": "artifacts/subset.jsonl"})
        record_path = self._workspace.records / f"{record.id}.json"
        for path in (artifacts.report, artifacts.metrics, artifacts.data_card, record_path):
            if path.exists():
                self._client.log_artifact(run_id, str(path))
        if artifacts.plots.exists():
            self._client.log_artifacts(run_id, str(artifacts.plots), "plots")
        return run_id

    def _log_child(self, parent_id: str, arm: str | None, seed: int) -> str:
        """Log one model, or the base model if `arm` is None. Return the id of the run that stores its weights."""
        run_id = self._open_run(f"{arm}-{seed}" if arm else "base", {MLFLOW_PARENT_RUN_ID: parent_id})
        values = {}
        if (evaluation_directory := self._artifacts.get_evaluation_directory(arm, seed)).exists():
            benchmarks = read_json(evaluation_directory / RESULTS_FILE)["benchmarks"]
            accuracy = sum(metrics["accuracy"] for metrics in benchmarks.values()) / len(benchmarks)
            values = {"accuracy": accuracy, "benchmarks": benchmarks}
            self._client.log_artifacts(run_id, str(evaluation_directory), "evaluation")
        curve = self._read_curve(self._artifacts.get_model_directory(arm, seed), "train") if arm else []
        self._log_batch(run_id, {"arm": arm or "base", "seed": str(seed)}, values, curve)
        if arm == "selected":
            self._log_inputs(run_id, {"subset": "artifacts/subset.jsonl"})
        model_run_id = (
            self._log_model(run_id, self._artifacts.get_model_directory(arm, seed)) if arm else run_id
        )
        self._client.set_terminated(run_id, end_time=self._end_time)
        return model_run_id

    def _log_batch(
        self, run_id: str, params: dict[str, str], values: Mapping[str, Any], curve: list[Metric]
    ) -> None:
        metrics = [
            Metric(name, value, self._end_time, 0) for name, value in dict(_flatten_metrics(values)).items()
        ]
        self._client.log_batch(
            run_id, metrics + curve, [Param(key, text[:_MAX_PARAM_LENGTH]) for key, text in params.items()]
        )

    def _read_curve(self, model_directory: Path, prefix: str) -> list[Metric]:
        path = model_directory / "training.json"
        return [
            Metric(name, value, self._end_time, point["step"])
            for point in (read_json(path).get("curve", ()) if path.exists() else ())
            for name, value in _flatten_metrics({key: point[key] for key in point if key != "step"}, prefix)
        ]

    def _log_inputs(self, run_id: str, paths: dict[str, str]) -> None:
        inputs = [
            DatasetInput(
                Dataset(name, key.removesuffix(".dir"), "local", json.dumps({"uri": path})),
                [InputTag(MLFLOW_DATASET_CONTEXT, name)],
            )
            for name, path in paths.items()
            if (key := self._record.outputs.get(path))
        ]
        self._client.log_inputs(run_id, inputs)

    def _get_output_hash(self, path: Path) -> str:
        return self._record.outputs[self._snapshot.get_relative_path(path)]

    def _log_model(self, run_id: str, model_directory: Path) -> str:
        """Upload the weights unless an earlier run has them. Return the id of the run that stores them."""
        key = self._get_output_hash(model_directory)
        if earlier_runs := self._client.search_runs(
            [self._experiment_id], f"tags.`stepsift.model` = '{key}'"
        ):
            model_run_id = earlier_runs[0].info.run_id
        else:
            self._client.log_artifacts(run_id, str(model_directory), "model")
            self._client.set_tag(run_id, "stepsift.model", key)
            model_run_id = run_id
        self._client.set_tag(run_id, "stepsift.model_uri", f"runs:/{model_run_id}/model")
        return model_run_id

    def _register_model(self, arm: str, seed: int, model_run_id: str) -> str | None:
        # Imported here, so that a run without training does not pay for them.
        from stepsift.evaluation.study import load_evaluation
        from stepsift.tracking.model_flavor import log_transformers_flavor
        from stepsift.tracking.registry import register_model

        record, model_directory = self._record, self._artifacts.get_model_directory(arm, seed)
        if (evaluation := load_evaluation(self._artifacts, arm, seed)) is None:
            return None
        lineage = {
            "run": record.id,
            "arm": f"{arm}-{seed}",
            "subset_md5": record.subset,
            "scorer": record.scorer,
            "model_md5": self._get_output_hash(model_directory),
        }
        log_transformers_flavor(self._client, model_run_id, model_directory)
        base_evaluation = load_evaluation(self._artifacts, None)
        return register_model(
            self._client, self._settings.tracking, model_run_id, lineage, evaluation, base_evaluation
        )
