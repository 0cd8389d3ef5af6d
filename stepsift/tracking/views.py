"""Saved views of MLflow's runs page: a table of verdicts, and charts over time.

MLflow's web interface stores a view as JSON in an experiment tag. It ignores keys that it does not know.
"""

import json
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment

TABLE_VIEW, CHARTS_VIEW = "stepsift-verdicts", "stepsift-history"

VERDICT_TAG = "verdict"
# Each column with its width in pixels.
_TABLE_COLUMNS = {
    f"tags.`{VERDICT_TAG}`": 120,
    "metrics.`points_over_random`": 150,
    "metrics.`selected/accuracy`": 140,
    "metrics.`random/accuracy`": 140,
    "metrics.`pool/valid`": 100,
    "metrics.`pool/selected`": 115,
    "metrics.`quality/subset/flawed`": 165,
    "metrics.`drift/new_traces`": 135,
    "metrics.`accuracy`": 95,  # Of a child run.
}
_CHARTS = {
    "Results": ("selected/accuracy", "points_over_random", "random/accuracy"),
    "Data": (
        *("pool/valid", "pool/selected", "pool/selected_questions"),
        *("quality/pool/flawed", "quality/subset/flawed", "drift/columns/n_tokens/distance"),
    ),
}

_LINE_CHART_DEFAULTS = {
    "lineSmoothness": 0,
    "scaleType": "linear",
    "xAxisScaleType": "linear",
    "range": {},
    "selectedXAxisMetricKey": "",
    "yAxisKey": "metric",
    "yAxisExpressions": [],
    "useGlobalXaxisKey": False,
    "isGenerated": False,
    "deleted": False,
}


def save_views(client: MlflowClient, experiment: Experiment) -> None:
    """Add the views that `experiment` lacks. One that a user has changed is kept."""
    views = {
        TABLE_VIEW: ("Verdicts", _build_table_state()),
        CHARTS_VIEW: ("Week by week", _build_charts_state()),
    }
    for key, (name, state) in views.items():
        if (tag := f"mlflow.sharedViewState.{key}") not in experiment.tags:
            view = {"name": name, "createdAt": experiment.creation_time, "state": json.dumps(state)}
            client.set_experiment_tag(experiment.experiment_id, tag, json.dumps(view))


def format_view_url(server_url: str, experiment_id: str, view: str) -> str:
    """Return the address that opens an experiment's runs in `view`."""
    query = f"workflowType=machine_learning&viewStateShareKey={view}"
    mode = "&compareRunsMode=CHART" if view == CHARTS_VIEW else ""
    return f"{server_url.rstrip('/')}/#/experiments/{experiment_id}/runs?{query}{mode}"


def _build_table_state() -> dict[str, Any]:
    widths = {"attributes.`Run Name`": 260, **_TABLE_COLUMNS}
    return {
        "selectedColumns": list(_TABLE_COLUMNS),
        "columnOrder": list(widths),
        "columnWidths": widths,
    }


def _build_charts_state() -> dict[str, Any]:
    charts = [
        {
            "uuid": metric,
            "type": "LINE",
            "metricSectionId": section,
            "metricKey": metric,
            "selectedMetricKeys": [metric],
            "xAxisKey": "time",
            "displayPoints": True,
            **_LINE_CHART_DEFAULTS,
        }
        for section, metrics in _CHARTS.items()
        for metric in metrics
    ]
    return {
        "searchFilter": "metrics.traces_selected >= 0",  # Refreshes, without their child runs.
        "runsHiddenMode": "SHOW_ALL",
        "isAccordionReordered": True,
        "compareRunCharts": charts,
        "compareRunSections": [
            {"uuid": name, "name": name, "display": True, "isReordered": True, "cardHeight": 240}
            for name in _CHARTS
        ],
    }
