"""The report stage.

Reads: traces, rejected rows, signals, steps, scores, the selection, and the evaluations that exist.
Writes: metrics.json, report.html, plots/ and, in a workspace, data_card.md.
"""

from stepsift.artifacts import Artifacts
from stepsift.lineage.data_card import write_data_card
from stepsift.reports.report import build_report
from stepsift.settings import Settings
from stepsift.utils.storage import atomic_write, write_json, write_text
from stepsift.workspace.paths import Workspace


def run_report(settings: Settings, artifacts: Artifacts) -> None:
    """Write the report's files. Evaluations of a subset that has since changed are omitted."""
    report = build_report(settings, artifacts)
    write_json(report.metrics, artifacts.metrics)
    with atomic_write(artifacts.plots) as temporary_path:
        temporary_path.mkdir()
        for name, svg in report.plots.items():
            (temporary_path / f"{name}.svg").write_text(svg, encoding="utf-8")
    write_text(report.html, artifacts.report)
    if (workspace := Workspace(artifacts.root.parent)).artifacts == artifacts and workspace.pipeline.exists():
        write_data_card(workspace, settings)
