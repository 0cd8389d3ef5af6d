"""Commands that score a pool and select from it, with no workspace."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from stepsift.cli.options import Assignments, Model, Pool, Preset, Results, collect_overrides
from stepsift.cli.signals import handle_interrupts

commands = typer.Typer()


@commands.command()
def score(
    pool: Pool,
    model: Model,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Directory for the results.", show_default=False)],
    preset: Preset = None,
    assignments: Assignments = None,
) -> None:
    """Score a pool with a model as it is. Run again on the same directory, it scores only what is new."""
    from stepsift.api.score_directory import score_pool, warn_of_unused_settings
    from stepsift.settings import Settings
    from stepsift.settings.file import override_settings
    from stepsift.utils.console import format_count
    from stepsift.utils.storage import read_json, read_table

    settings = override_settings(
        Settings(), collect_overrides(preset, assignments, **{"pool.paths": pool, "model.name": model})
    )
    warn_of_unused_settings(collect_overrides(None, assignments))
    with handle_interrupts():
        artifacts = score_pool(settings, out)
    counts = read_json(artifacts.scoring)
    if skipped_count := counts.get("traces_skipped"):
        print(f"Scored {format_count(skipped_count, 'trace')} from their text alone: {artifacts.scores}")
    else:
        scored = format_count(counts["traces_scored"], "trace")
        print(f"Scored {scored} and reused {counts['traces_reused']:,}: {artifacts.scores}")
    reasons = read_table(artifacts.rejected, ["reason"]).to_pandas()["reason"].value_counts()
    if len(reasons):
        listed = ", ".join(f"{reason} {count:,}" for reason, count in reasons.items())
        print(f"Rejected {reasons.sum():,} ({listed}): {artifacts.rejected}")
    print(f"Next: stepsift select {shlex.quote(str(out))} --ratio 0.2 --out subset.jsonl")


@commands.command()
def select(
    directory: Results,
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="A .jsonl, .json or .parquet file.", show_default=False)
    ],
    method: Annotated[
        str | None, typer.Option(metavar="NAME", help="sift, grace, casl, drop, logp, random, ...")
    ] = None,
    by: Annotated[
        str | None,
        typer.Option(
            metavar="SCORE", help="Keep the highest values of a column, an SQL expression or module:function."
        ),
    ] = None,
    candidate_score: Annotated[
        str | None,
        typer.Option(
            metavar="SCORE", help="As --by, but only to choose each question's candidate within sift."
        ),
    ] = None,
    where: Annotated[
        str | None,
        typer.Option(metavar="CONDITION", help="An SQL condition on the pool's columns and the scores."),
    ] = None,
    ratio: Annotated[float | None, typer.Option(metavar="R", help="Fraction of the traces to keep.")] = None,
    count: Annotated[int | None, typer.Option(metavar="N", help="Number of traces to keep.")] = None,
    token_budget: Annotated[int | None, typer.Option(metavar="N", help="Response tokens to keep.")] = None,
    per_question: Annotated[
        int | None, typer.Option(metavar="K", help="Candidates to keep of each question.")
    ] = None,
    format: Annotated[
        str, typer.Option(help="records (your own), trl, sharegpt, or dpo (pairs).")
    ] = "records",
    with_scores: Annotated[
        bool, typer.Option("--with-scores", help="Add its scores to each record.")
    ] = False,
    assignments: Assignments = None,
) -> None:
    """Write a subset without loading a model. A workspace's settings and results are not changed."""
    from stepsift.api.subsets import Export, select_subset
    from stepsift.settings.file import parse_assignments
    from stepsift.utils.console import format_count
    from stepsift.workspace.opening import is_workspace, open_results

    ranking = {"method": method, "by": by, "candidate_score": candidate_score, "where": where}
    budget = {"ratio": ratio, "count": count, "token_budget": token_budget, "per_question": per_question}
    subset = select_subset(
        directory, parse_assignments(assignments), ranking | budget, Export(out, format, with_scores)
    )
    selected = subset.selection["selected"]
    pairs = (
        ""
        if subset.pair_count is None
        else f", which give {format_count(subset.pair_count, 'preference pair')}"
    )
    print(
        f"Kept {selected.sum():,} of {len(selected):,} traces by {subset.settings.select.label}{pairs}: {out}"
    )
    if is_workspace(directory) and subset.settings != open_results(directory)[0]:
        print(
            f"To make this the workspace's selection: stepsift run {shlex.quote(str(directory))} --set KEY=VALUE"
        )
        return
    argument = shlex.quote(str(directory))
    print(f"Next: stepsift report {argument}, or stepsift explain {argument} FILE:ROW")


@commands.command()
def estimate(pool: Pool, model: Model, assignments: Assignments = None) -> None:
    """Time a sample, and predict the time and memory of scoring the pool and of training here."""
    from tempfile import TemporaryDirectory

    from stepsift.artifacts import Artifacts
    from stepsift.settings import Settings
    from stepsift.settings.file import override_settings
    from stepsift.tasks.ingest import run_ingest

    settings = override_settings(
        Settings(), collect_overrides(None, assignments, **{"pool.paths": pool, "model.name": model})
    )
    with TemporaryDirectory() as directory, handle_interrupts("Stopped."):
        artifacts = Artifacts.from_score_directory(Path(directory))
        run_ingest(settings, artifacts)
        from stepsift.api.estimate import estimate_run

        prediction = estimate_run(settings, artifacts)
    print(f"About {prediction.traces:,} valid traces with {prediction.response_tokens:,} response tokens.")
    print(f"Timed {prediction.traces_timed:,} of them ({prediction.backend}).")
    device = f"each of {prediction.gpu_count} GPUs" if prediction.gpu_count else "the CPU"
    print(
        f"Time: {prediction.seconds / 3600:,.2f} hours ({prediction.seconds:,.0f} s), start-up and warm-up aside"
    )
    print(f"Memory: {prediction.memory_bytes / 1e9:.1f} GB on {device}")
    for training in prediction.trainings:
        print(
            f"Training ({training.section}, {training.traces:,} traces, {training.steps:,} steps): at least "
            f"{training.min_seconds / 3600:,.2f} hours ({training.min_seconds:,.0f} s), "
            f"{training.memory_bytes / 1e9:.1f} of {training.available_bytes / 1e9:.1f} GB per process"
        )


@commands.command()
def audit(
    directory: Results,
    sample: Annotated[
        int, typer.Option(min=2, help="Traces to check. Each step costs a backward pass.")
    ] = 16,
    max_tokens: Annotated[int, typer.Option(min=1, help="Sample only from traces up to this length.")] = 1024,
) -> None:
    """Compare GRACE's one-pass proxy with the exact parameter-gradient cosines, on a sample."""
    from stepsift.workspace.opening import open_results

    settings, artifacts = open_results(directory)
    from stepsift.api.audit import audit_proxy
    from stepsift.training.scorer import get_scorer_directory

    with handle_interrupts("Stopped."):
        table = audit_proxy(
            settings, artifacts, get_scorer_directory(settings, artifacts), sample, max_tokens
        )
    print("Rank correlation of the proxy with the exact cosines (1 is the same order):")
    print(table.to_string(index=False, float_format="{:.2f}".format, na_rep="too few"))
