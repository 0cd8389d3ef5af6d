"""The report of a run, built in memory."""

from dataclasses import dataclass
from typing import Any

from stepsift.analysis.columns import SAMPLE_SIZE
from stepsift.analysis.metrics import collect_metrics
from stepsift.analysis.ranked_pool import rank_pool
from stepsift.analysis.topics import project_questions
from stepsift.analysis.traces import find_candidate_pairs, find_example_ids, load_trace_views
from stepsift.artifacts import Artifacts
from stepsift.methods.subset import load_selection_table
from stepsift.reports import summary
from stepsift.reports.page import render_page
from stepsift.reports.plots.pool import draw_pool_plots, get_topic_colour
from stepsift.reports.plots.study import draw_study_plots
from stepsift.settings import Settings
from stepsift.utils.redaction import redact


@dataclass(frozen=True)
class Report:
    metrics: dict[str, Any]
    """The contents of metrics.json."""
    plots: dict[str, str]
    """SVG text, by the plot's name."""
    html: str
    """One self-contained page."""


def build_report(settings: Settings, artifacts: Artifacts) -> Report:
    """Build the report of the selection that `settings` give, with any current evaluations. No output is written."""
    table = load_selection_table(settings, artifacts)
    pool = rank_pool(settings, table)
    metrics = collect_metrics(settings, artifacts, table, pool)
    plots = draw_pool_plots(metrics, project_questions(artifacts, pool)) | draw_study_plots(metrics)
    examples, pairs = find_example_ids(pool), find_candidate_pairs(pool)
    views = load_trace_views(
        settings, artifacts, pool, [id for ids in (*examples.values(), *pairs) for id in ids]
    )
    html = render_page(
        "report.html.jinja",
        **metrics,
        verdict=summary.build_verdict(metrics),
        cautions=summary.list_cautions(metrics),
        results=summary.build_results_table(metrics),
        drift_sentence=metrics["drift"] and summary.describe_drift(metrics["drift"]),
        defect_labels=summary.DEFECT_LABELS,
        column_sample_size=SAMPLE_SIZE,
        plots=plots,
        get_topic_colour=get_topic_colour,
        pairs=[(views[kept], views[dropped]) for kept, dropped in pairs],
        examples={title: [views[id] for id in ids] for title, ids in examples.items() if ids},
        scorer=redact(settings.model.name),
        student=redact(settings.trained_model[0]),
    )
    return Report(metrics, plots, html)
