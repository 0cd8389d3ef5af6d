"""Commands for earlier runs and their lineage."""

import json
import logging
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stepsift.cli.signals import handle_interrupts
from stepsift.cli.workspace import WorkspaceDirectory
from stepsift.errors import TransientError

if TYPE_CHECKING:
    from stepsift.lineage.store import DvcStore

logger = logging.getLogger(__name__)

commands = typer.Typer()

_RUN_HELP = "A run's id, the start or end of it, latest or previous."
Run = Annotated[str, typer.Argument(metavar="RUN", help=_RUN_HELP, show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print everything, as JSON.")]

_MAX_LISTED_TRACES = 10
_MAX_QUESTION_WIDTH = 100


def _open_store(directory: Path) -> DvcStore:
    """Open the workspace's store, and fetch the records of runs that were pushed from elsewhere."""
    from stepsift.lineage.remote import fetch_records
    from stepsift.lineage.store import DvcStore
    from stepsift.workspace.paths import Workspace

    store = DvcStore(Workspace.open(directory))
    try:
        fetch_records(store)
    except TransientError as error:
        logger.warning(f"{error} Continuing with the local runs.")
    return store


def _print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [list(map(_format_cell, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())


def _format_cell(value: object) -> str:
    """Return `value` as one line without control characters."""
    return "".join(character if character.isprintable() else " " for character in str(value))


@commands.command()
def runs(directory: WorkspaceDirectory, as_json: AsJson = False) -> None:
    """List a workspace's runs, newest first."""
    from stepsift.lineage.run_records import list_runs
    from stepsift.utils.redaction import redact

    records = list_runs(_open_store(directory).workspace)
    if as_json:
        print(
            json.dumps(
                [redact(record.model_dump(mode="json", exclude={"dvc_lock"})) for record in records], indent=2
            )
        )
        return
    if not records:
        print(f"No runs yet. Start one with: stepsift run {directory}")
        return
    rows: list[Sequence[object]] = [("Run", "Status", "Scored", "Reused", "Selected", "Subset", "Notes")]
    for record in records:
        notes = [
            record.until and f"until {record.until}",
            record.error and redact(record.error)[:100],
            record.status == "completed" and not record.mlflow_run_id and "not in MLflow yet",
            record.pushed and "pushed",
            record.dropped and "cleaned",
        ]
        counts = (record.traces_scored, record.traces_reused, record.traces_selected)
        formatted_counts = [
            "" if count is None or "score" not in record.stages else f"{count:,}" for count in counts
        ]
        note = ", ".join(map(str, filter(None, notes)))
        rows.append((record.id, record.status, *formatted_counts, (record.subset or "")[:8], note))
    _print_table(rows)


@commands.command()
def diff(directory: WorkspaceDirectory, old: Run, new: Run, as_json: AsJson = False) -> None:
    """List which traces entered and left the subset between two runs, and why."""
    from stepsift.lineage.diff import compare_runs
    from stepsift.lineage.run_records import find_run

    store = _open_store(directory)
    before, after = find_run(store.workspace, old), find_run(store.workspace, new)
    changes = compare_runs(store, before, after)
    if as_json:
        print(json.dumps({"old": before.id, "new": after.id, **asdict(changes)}, indent=2))
        return
    totals = Counter(trace["change"] for trace in changes.traces)
    print(
        f"From {before.id} to {after.id}: "
        f"{totals['entered']:,} entered, {totals['left']:,} left, {changes.kept:,} stayed."
    )
    for key, (old_value, new_value) in changes.settings.items():
        print(f"{key} changed from {json.dumps(old_value)} to {json.dumps(new_value)}.")
    groups = Counter((trace["change"], trace["reason"]) for trace in changes.traces)
    for (change, reason), count in sorted(groups.items()):
        print(f"\n{count:,} {change}: {reason}")
        listed = [trace for trace in changes.traces if (trace["change"], trace["reason"]) == (change, reason)]
        for trace in listed[:_MAX_LISTED_TRACES]:
            print(
                _format_cell(f"  {trace['id']}  {trace['source']}:{trace['row']}  {trace['detail']}").rstrip()
            )
            question = _format_cell(" ".join(trace["question"].split()))
            print(f"    {question[:_MAX_QUESTION_WIDTH]}{'...' if question[_MAX_QUESTION_WIDTH:] else ''}")
        if count > _MAX_LISTED_TRACES:
            print(f"  and {count - _MAX_LISTED_TRACES:,} more, which --json lists")


@commands.command()
def restore(
    directory: WorkspaceDirectory,
    run: Run,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty directory.", show_default=False)],
) -> None:
    """Write a run's files into a directory, byte for byte."""
    from stepsift.api import restoring
    from stepsift.lineage.run_records import find_run

    store = _open_store(directory)
    record = find_run(store.workspace, run)
    restoring.restore_run(store, record, out)
    print(f"Restored run {record.id} into {out}.")


@commands.command()
def verify(
    directory: WorkspaceDirectory,
    run: Run,
    sample: Annotated[
        int, typer.Option(min=0, help="How many traces to score again. 0 loads no model.")
    ] = 16,
) -> None:
    """Check a run's stored files, and recompute its selection and a sample of its signals."""
    from stepsift.api import restoring
    from stepsift.lineage.run_records import find_run

    store = _open_store(directory)
    record = find_run(store.workspace, run)
    print(*restoring.verify_run(store, record, sample), f"Run {record.id} verifies.", sep="\n")


@commands.command()
def clone(
    remote: Annotated[str, typer.Argument(help="A DVC remote that runs were pushed to.", show_default=False)],
    directory: WorkspaceDirectory,
    run: Annotated[str, typer.Option("--run", metavar="RUN", help=_RUN_HELP)] = "latest",
    option: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE", help="An option of the remote, such as endpointurl. May be repeated."
        ),
    ] = None,
) -> None:
    """Create a workspace from a run in a DVC remote, with its scorer and signals."""
    from stepsift.lineage import remote as remotes

    options = {key: value for key, _, value in (pair.partition("=") for pair in option or ())}
    with handle_interrupts("Stopped. Nothing was created."):
        workspace, record = remotes.clone_workspace(remote, directory, run, options)
    print(f"Created the workspace {workspace.root} from run {record.id}.")
    print(
        f"Next: stepsift run {directory}, with --set pool.paths=... if the pool is elsewhere on this machine"
    )


@commands.command()
def clean(
    directory: WorkspaceDirectory,
    keep: Annotated[
        int, typer.Option(min=1, help="How many of the newest results stay restorable here.")
    ] = 5,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would be deleted.")] = False,
) -> None:
    """Delete the files of older runs and the stages' caches. The champion's run, the remote and MLflow stay."""
    from rich.filesize import decimal

    from stepsift.lineage.cleanup import clean_workspace
    from stepsift.tracking.champion import list_champion_runs
    from stepsift.workspace.locks import lock_workspace
    from stepsift.workspace.paths import Workspace

    workspace = Workspace.open(directory)
    with lock_workspace(workspace):  # No run may promote a model between the two calls.
        result = clean_workspace(workspace, keep, dry_run, list_champion_runs(workspace))
    print(f"{'Would free' if dry_run else 'Freed'} {decimal(result.freed)}. Runs kept: {len(result.kept)}.")
    for record in result.dropped:
        print(
            f"  {record.id}: {'restorable from the remote only' if record.pushed else 'no longer restorable'}"
        )


@commands.command()
def rollback(
    directory: WorkspaceDirectory,
    to: Annotated[
        int | None, typer.Option(min=1, metavar="VERSION", help="Any registered version instead.")
    ] = None,
) -> None:
    """Move the champion alias back to the previous champion."""
    from stepsift.tracking.champion import roll_back
    from stepsift.workspace.paths import Workspace

    print(roll_back(Workspace.open(directory), to))


@commands.command()
def ui(
    directory: WorkspaceDirectory,
    port: Annotated[int, typer.Option(min=1, max=65535, help="Port to listen on.")] = 5000,
    host: Annotated[
        str, typer.Option(help="Address to listen on. The dashboard has no login.")
    ] = "127.0.0.1",
) -> None:
    """Open the MLflow dashboard."""
    from stepsift.tracking.dashboard import show_dashboard
    from stepsift.workspace.paths import Workspace

    with handle_interrupts("Stopped."):
        show_dashboard(Workspace.open(directory), host, port, browser=sys.stdout.isatty())
