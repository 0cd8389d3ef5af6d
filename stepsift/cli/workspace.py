"""Commands that create a workspace and run it."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from stepsift.cli.options import Assignments, Preset, collect_overrides
from stepsift.cli.signals import handle_interrupts

commands = typer.Typer()

WorkspaceDirectory = Annotated[
    Path, typer.Argument(metavar="WS", help="The workspace's directory.", show_default=False)
]
Until = Annotated[str | None, typer.Option(metavar="STAGE", help="Stop after this stage, such as select.")]


# An option takes one value, so the other files of `--pool data/*.jsonl` arrive as extra arguments.
@commands.command(context_settings={"allow_extra_args": True})
def init(
    context: typer.Context,
    directory: WorkspaceDirectory,
    pool: Annotated[
        list[str] | None, typer.Option(metavar="PATH...", help="Files, directories, globs or hf:// datasets.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="Hub name or directory of the model.")] = None,
    benchmark: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE", help="Questions to evaluate on. May be repeated. Default: held-out ones."
        ),
    ] = None,
    preset: Preset = None,
    assignments: Assignments = None,
) -> None:
    """Create a workspace."""
    from stepsift.errors import StepsiftError
    from stepsift.utils.console import format_count
    from stepsift.workspace.creation import create_workspace

    if context.args and not _follow_pool_option(context.args):
        raise StepsiftError(
            f"Unexpected {context.args[0]}. Only --pool takes several paths; repeat --benchmark for each file."
        )
    options = {
        "pool.paths": (pool or []) + context.args,
        "model.name": model,
        "evaluate.benchmarks": benchmark,
    }
    with handle_interrupts("Stopped. Nothing was created."):
        workspace, held_out_count = create_workspace(
            directory, collect_overrides(preset, assignments, **options)
        )
    print(f"Created the workspace {workspace.root}. Its settings are in params.yaml.")
    if held_out_count:
        print(f"Held out for evaluation, and never trained on: {format_count(held_out_count, 'question')}.")
    print(f"Next: stepsift run {directory}")


def _follow_pool_option(paths: list[str]) -> bool:
    """Return whether each path follows --pool. A second benchmark mistaken for a pool file would be trained on."""
    option, pool_arguments = "", set()
    for argument in sys.argv:
        if argument.startswith("--"):
            option = argument.partition("=")[0]
        elif option == "--pool":
            pool_arguments.add(argument)
    return pool_arguments.issuperset(paths)


@commands.command()
def run(
    directory: WorkspaceDirectory, until: Until = None, preset: Preset = None, assignments: Assignments = None
) -> None:
    """Run every stage that is out of date, then print the result."""
    from stepsift.flows.launch import run_now
    from stepsift.reports.summary import print_summary
    from stepsift.workspace.paths import Workspace

    workspace, overrides = Workspace.open(directory), collect_overrides(preset, assignments)
    with handle_interrupts():
        record = run_now(workspace, overrides, until)
    print()
    artifacts = workspace.artifacts
    if "select" in record.stages and artifacts.metrics.exists():
        print_summary(artifacts)
    print(record.format_summary())
    for title, path in (
        ("Subset", artifacts.subset),
        ("Data card", artifacts.data_card),
        ("Report", artifacts.report),
    ):
        if workspace.get_relative_path(path) in record.outputs:
            print(f"{title}: {directory / workspace.get_relative_path(path)}")
    print(f"Dashboard: stepsift ui {directory}")


@commands.command()
def schedule(
    directory: WorkspaceDirectory,
    cron: Annotated[str, typer.Option(metavar="EXPR", help='When to refresh, such as "0 6 * * 1".')],
    until: Until = None,
    timezone: Annotated[str, typer.Option(help="Time zone of the schedule, such as Europe/Berlin.")] = "UTC",
    port: Annotated[
        int,
        typer.Option(
            min=0, max=65535, help="Port of the Prefect server started if PREFECT_API_URL is unset."
        ),
    ] = 4200,
) -> None:
    """Refresh a workspace on a schedule, until stopped."""
    from stepsift.flows.server import configure_prefect
    from stepsift.workspace.paths import Workspace

    workspace = Workspace.open(directory)
    configure_prefect(workspace)
    from stepsift.flows.schedule import serve_schedule

    with handle_interrupts("Stopped."):
        serve_schedule(workspace, cron, timezone, until, port)


@commands.command(hidden=True)
def stage(name: str, arguments: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Run one stage of dvc.yaml in the working directory."""
    from stepsift.tasks.command import run_stage

    run_stage(name, arguments or [])
