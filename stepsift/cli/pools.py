"""Commands that examine a pool before scoring."""

from typing import Annotated

import typer

from stepsift.cli.options import Assignments, Pool

commands = typer.Typer()


@commands.command()
def inspect(
    pool: Pool,
    model: Annotated[
        str | None,
        typer.Option(help="Count text and image tokens with this model.", show_default=False),
    ] = None,
    benchmark: Annotated[
        list[str] | None, typer.Option(help="Decontaminate against this file. May be repeated.")
    ] = None,
    rows: Annotated[int, typer.Option(min=1, help="Number of rows to read.")] = 1000,
    traces: Annotated[int, typer.Option(min=0, help="Number of traces to show.")] = 3,
    assignments: Assignments = None,
) -> None:
    """Show how a pool is read: its layout, steps, token counts and what would be rejected."""
    from stepsift.api.preview import preview_pool
    from stepsift.cli.preview_rendering import print_preview
    from stepsift.errors import StepsiftError
    from stepsift.settings import Settings
    from stepsift.settings.file import override_settings, parse_assignments

    options = {"pool.paths": pool, "model.name": model, "evaluate.benchmarks": benchmark}
    overrides = {key: value for key, value in options.items() if value} | parse_assignments(assignments)
    settings = override_settings(Settings(), overrides)
    preview = preview_pool(settings, rows, count_image_tokens="model.name" in overrides)
    print_preview(preview, traces, settings.model.name)
    if not preview.valid:
        raise StepsiftError("No trace that was read can be used.")
