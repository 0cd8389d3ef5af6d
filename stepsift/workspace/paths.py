"""The paths of a workspace's settings and state."""

from dataclasses import dataclass
from pathlib import Path

from stepsift.artifacts import Artifacts
from stepsift.errors import StepsiftError
from stepsift.settings import Settings
from stepsift.settings.file import load_settings


@dataclass(frozen=True)
class Workspace:
    root: Path

    @classmethod
    def open(cls, directory: Path) -> Workspace:
        """Return the workspace in `directory`, or raise StepsiftError if there is none."""
        workspace = cls(directory.expanduser().resolve())
        if not (workspace.pipeline.exists() and workspace.params.exists()):
            raise StepsiftError(
                f"{directory} is not a workspace: it needs params.yaml and dvc.yaml. `stepsift init` makes one."
            )
        return workspace

    def load_settings(self) -> Settings:
        return load_settings(self.params)

    def get_relative_path(self, path: Path) -> str:
        """Return `path` as dvc.yaml spells it."""
        return path.relative_to(self.root).as_posix()

    def read_dvc_lock(self) -> str:
        """Return the text of dvc.lock, which is empty before the first run."""
        return self.dvc_lock.read_text(encoding="utf-8") if self.dvc_lock.exists() else ""

    @property
    def data_card(self) -> Path:
        return self.artifacts.data_card

    @property
    def artifacts(self) -> Artifacts:
        return Artifacts.from_workspace(self.root)

    @property
    def params(self) -> Path:
        return self.root / "params.yaml"

    @property
    def pipeline(self) -> Path:
        return self.root / "dvc.yaml"

    @property
    def dvc_lock(self) -> Path:
        return self.root / "dvc.lock"

    @property
    def state(self) -> Path:
        return self.root / ".stepsift"

    @property
    def records(self) -> Path:
        return self.state / "runs"

    @property
    def fingerprints(self) -> Path:
        return self.state / "fingerprints"

    @property
    def scratch(self) -> Path:
        """The directory for temporary files, on the workspace's file system."""
        return self.state / "scratch"
