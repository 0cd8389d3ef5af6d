"""Arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated, Any

import typer

Pool = Annotated[
    list[str], typer.Argument(help="Files, directories, globs or hf:// datasets.", show_default=False)
]
Model = Annotated[
    str, typer.Option("--model", help="Hub name or directory of the model.", show_default=False)
]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting of params.yaml. May be repeated."),
]
Preset = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Start from a paper's settings. Other options override them."),
]
Results = Annotated[
    Path, typer.Argument(metavar="DIR", help="A workspace or a score directory.", show_default=False)
]


def collect_overrides(
    preset_name: str | None, assignments: list[str] | None, **options: Any
) -> dict[str, Any]:
    """Return settings by dotted key: a preset's, then those of named options, then those of `--set`."""
    from stepsift.settings.file import parse_assignments
    from stepsift.settings.presets import load_preset
    from stepsift.settings.selection import BUDGET_KEYS

    values = load_preset(preset_name) if preset_name else {}
    explicit = {key: value for key, value in options.items() if value} | parse_assignments(assignments)
    # A preset's commit belongs to the preset's model, and its budget and method are superseded by the user's.
    budget_keys = [f"select.{name}" for name in BUDGET_KEYS]
    superseded_keys = {
        "model.name": ["model.revision"],
        "sft.model": ["sft.revision"],
        "select.by": ["select.method"],
        "select.candidate_score": ["select.method"],
        **dict.fromkeys(budget_keys, budget_keys),
    }
    dropped = {name for key in explicit for name in superseded_keys.get(key, ())}
    return {key: value for key, value in values.items() if key not in dropped} | explicit
