"""Opening the results in a workspace or a score directory."""

from pathlib import Path

from stepsift.artifacts import Artifacts
from stepsift.errors import StepsiftError
from stepsift.settings import Settings
from stepsift.settings.file import load_settings
from stepsift.workspace.paths import Workspace


def is_workspace(directory: Path) -> bool:
    return Workspace(directory).pipeline.exists()


def get_artifacts(directory: Path) -> Artifacts:
    """Return the output paths of a workspace or a score directory."""
    if is_workspace(directory):
        return Artifacts.from_workspace(directory)
    return Artifacts.from_score_directory(directory)


def open_results(directory: Path, last_selection: bool = True) -> tuple[Settings, Artifacts]:
    """Load the settings and output paths of a workspace or a score directory.

    With `last_selection`, a score directory gives the settings of the last `select` on it, if there was one.
    """
    if not (directory / "params.yaml").exists():
        raise StepsiftError(
            f"{directory} is neither a workspace nor a score directory: it has no params.yaml. "
            "`stepsift init` makes the first and `stepsift score` the second."
        )
    artifacts = get_artifacts(directory)
    use_selection = last_selection and not is_workspace(directory) and artifacts.last_selection.exists()
    return load_settings(artifacts.last_selection if use_selection else directory / "params.yaml"), artifacts
