"""Generating docs/settings.md from the settings' definitions."""

import json
from itertools import groupby

from stepsift.settings import Settings
from stepsift.settings.file import flatten_settings, iterate_fields

_INTRODUCTION = """\
# Settings

A workspace keeps these in `params.yaml`. `score`, `select`, `init` and `run` also take `--set KEY=VALUE`, any
number of times. Only `init` and `run` save the value in a workspace, and your comments in the file stay. A list is
`a,b` or `[a, b]`, and `null` clears a value. In Python, pass `settings={"steps.split": "line"}`.

`make docs` writes this page from the code.
"""


def render_reference() -> str:
    """Return the Markdown page, with one table for each section."""
    defaults, lines = flatten_settings(Settings()), [_INTRODUCTION.rstrip()]
    for section, fields in groupby(iterate_fields(), key=lambda item: item[0].partition(".")[0]):
        lines += ["", f"## {section}", "", "| Setting | Default | Meaning |", "|---|---|---|"]
        lines += [
            f"| `{key}` | `{json.dumps(defaults[key])}` | {field.description} |" for key, field in fields
        ]
    return "\n".join(lines)


if __name__ == "__main__":
    print(render_reference())
