"""The command line. Commands import what they need when they run, so that `--help` stays quick."""

import errno
import gc
import logging
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from stepsift.cli import history, pools, scoring, viewing, workspace
from stepsift.errors import StepsiftError

logger = logging.getLogger(__name__)


class _RootGroup(TyperGroup):
    """Accepts `--verbose` after the subcommand too."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        options = sorted(args[:end], key=lambda argument: argument not in ("--verbose", "-v"))
        return super().parse_args(ctx, [*options, *args[end:]])


app = typer.Typer(
    cls=_RootGroup,
    help="Score every step of reasoning traces and select the subset worth training on.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for group in (pools, scoring, workspace, viewing, history):
    app.add_typer(group.commands)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"stepsift {version('stepsift')}")
        raise typer.Exit


@app.callback()
def apply_global_options(
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Log debug messages too.")] = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    from stepsift.utils.logs import configure_logging

    configure_logging(verbose)


def main() -> None:
    """Run the command line. Errors are logged, which masks their secrets, with a traceback if unexpected."""
    # Importing PyTorch and transformers creates a million long-lived objects, which each collection would scan.
    gc.set_threshold(100_000)
    try:
        app()
    except StepsiftError as error:
        logger.error(f"Error: {error}")
        sys.exit(error.exit_code)
    except OSError as error:
        advice = (
            " Free some space and run again: finished work is kept." if error.errno == errno.ENOSPC else ""
        )
        logger.error(f"Error: {error}.{advice}")
        sys.exit(1)
    except Exception:
        logger.exception("Unexpected error.")
        sys.exit(1)
