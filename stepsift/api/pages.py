"""The report and the explanations as HTML pages, for files and for notebooks."""

import html
import io
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import TYPE_CHECKING, Any

from stepsift.api.score_directory import lock_score_directory
from stepsift.api.subsets import build_selection_settings, enter_workspace, open_scores
from stepsift.artifacts import Artifacts
from stepsift.utils.exports import record_export
from stepsift.utils.storage import read_json, write_text
from stepsift.workspace.opening import is_workspace, open_results
from stepsift.workspace.ownership import check_export_path, check_outputs

if TYPE_CHECKING:
    from stepsift.reports.explain import Explanation
    from stepsift.reports.report import Report


@dataclass(frozen=True, repr=False)
class Page:
    """A result that a notebook displays as a page, and a terminal as text."""

    html: str
    """A self-contained document."""
    text: str
    """What the command prints."""
    metrics: dict[str, Any] | None = None
    """For a report, the contents of metrics.json."""

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        # The frame keeps the page's CSS out of the notebook.
        style = "width: 100%; height: 720px; border: 0; resize: vertical"
        return f'<iframe sandbox style="{style}" srcdoc="{html.escape(self.html)}"></iframe>'


def capture_output(print_function: Callable[..., None], *arguments: Any) -> str:
    """Return what `print_function` writes to standard output."""
    with redirect_stdout(io.StringIO()) as output:
        print_function(*arguments)
    return output.getvalue()


def preview_report(
    directory: Path, overrides: Mapping[str, Any], options: Mapping[str, Any], out: Path | None
) -> Report:
    """Build the report of a selection in memory, and export its page to `out` if that is given."""
    from stepsift.reports.report import build_report

    settings, artifacts = open_scores(directory)
    settings = build_selection_settings(settings, overrides, **options)
    export_path = check_export_path(out, directory, settings) if out else None
    with enter_workspace(directory):
        report = build_report(settings, artifacts)
    if export_path:
        _export_page(report.html, export_path)
    return report


def write_report(
    directory: Path, overrides: Mapping[str, Any], out: Path | None
) -> tuple[dict[str, Any], Path]:
    """Write the report of the selection that `overrides` give. Return its metrics and the page's path.

    Without `out`, a score directory receives the report's files. A workspace's files belong to `run`, so there
    the page goes to a temporary directory, unless the workspace already has the same page.
    """
    if out is None and not is_workspace(directory):
        from stepsift.tasks.report import run_report

        settings, artifacts = open_scores(directory)
        settings = build_selection_settings(settings, overrides)
        with lock_score_directory(directory):
            outputs = [artifacts.metrics, artifacts.report, artifacts.plots]
            check_outputs(directory, outputs, advice=", or write only the page with --out")
            run_report(settings, artifacts)
        return read_json(artifacts.metrics), directory / artifacts.report.name
    report = preview_report(directory, overrides, {}, out)
    if out is not None:
        return report.metrics, out
    stored_page = Artifacts.from_workspace(directory).report
    if stored_page.is_file() and stored_page.read_bytes() == report.html.encode():
        return report.metrics, stored_page
    preview_path = Path(mkdtemp(prefix="stepsift-")) / stored_page.name
    write_text(report.html, preview_path)
    return report.metrics, preview_path


def explain_trace(
    directory: Path, query: str, overrides: Mapping[str, Any], options: Mapping[str, Any], out: Path | None
) -> Explanation:
    """Explain the traces that `query` names, and export the page to `out` if that is given."""
    from stepsift.reports.explain import build_explanation, render_explanation_html

    settings, artifacts = open_results(directory.absolute())  # A rejected row is explained without scores.
    settings = build_selection_settings(settings, overrides, **options)
    export_path = check_export_path(out, directory, settings) if out else None
    with enter_workspace(directory):
        explanation = build_explanation(settings, artifacts, query)
    if export_path:
        _export_page(render_explanation_html(explanation), export_path)
    return explanation


def _export_page(document: str, path: Path) -> None:
    write_text(document, path)
    record_export(path)
