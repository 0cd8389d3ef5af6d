"""Named sets of settings, such as a paper's method, models and data."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from stepsift.errors import StepsiftError, format_suggestion

_PRESET_DIRECTORY = Path(__file__).parents[1] / "presets"


def list_presets() -> list[str]:
    return sorted(path.stem for path in _PRESET_DIRECTORY.glob("*.yaml"))


def load_preset(name: str) -> dict[str, Any]:
    """Return the preset's values by dotted key, as `override_settings` takes them."""
    names = list_presets()
    if name not in names:
        raise StepsiftError(
            f"There is no preset {name}.{format_suggestion(name, names)} Presets: {', '.join(names)}."
        )
    values: dict[str, Any] = YAML(typ="safe").load(_PRESET_DIRECTORY / f"{name}.yaml")
    return values
