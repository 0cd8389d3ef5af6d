"""Commands that display results. They change nothing in a workspace."""

from pathlib import Path
from typing import Annotated

import typer

from stepsift.cli.options import Results

commands = typer.Typer()

PreviewAssignments = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Preview another selection. Nothing is saved to params.yaml."
    ),
]


@commands.command()
def report(
    directory: Results,
    assignments: PreviewAssignments = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Where to write the page. Default: in a score directory, or for a workspace a temporary file.",
        ),
    ] = None,
    browser: Annotated[bool, typer.Option("--open", help="Open the page in a browser.")] = False,
) -> None:
    """Write the report, one offline page with the verdict and its evidence, and print the result."""
    from stepsift.api.pages import write_report
    from stepsift.reports.summary import print_metrics
    from stepsift.settings.file import parse_assignments

    metrics, page_path = write_report(directory, parse_assignments(assignments), out)
    print_metrics(metrics)
    print(f"Report: {page_path}")
    if browser:
        typer.launch(page_path.resolve().as_uri())


@commands.command()
def explain(
    directory: Results,
    trace: Annotated[
        str,
        typer.Argument(metavar="ID", help="An id, its first characters, or FILE:ROW.", show_default=False),
    ],
    assignments: PreviewAssignments = None,
    html: Annotated[Path | None, typer.Option(help="Also write it as a page, images included.")] = None,
    full: Annotated[bool, typer.Option("--full", help="Print every step of a long trace.")] = False,
) -> None:
    """Show one trace step by step, with why it was kept, dropped or rejected."""
    from stepsift.api.pages import explain_trace
    from stepsift.reports.explain import print_explanation
    from stepsift.settings.file import parse_assignments

    print_explanation(explain_trace(directory, trace, parse_assignments(assignments), {}, html), full)
    if html:
        print(f"Page: {html}")
