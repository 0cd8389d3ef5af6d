"""The paths of each stage's outputs, in a score directory or under a workspace's `artifacts/`."""

from dataclasses import dataclass
from pathlib import Path


class _Output:
    """A file or directory under `Artifacts.root`, and the stage that writes it."""

    def __init__(self, name: str, stage: str) -> None:
        self.name = name
        self.stage = stage

    def __get__(self, artifacts: Artifacts, owner: type) -> Path:
        return artifacts.root / self.name


@dataclass(frozen=True)
class Artifacts:
    """Every stage output is declared here. The ownership check protects exactly these paths."""

    root: Path
    cache: Path
    """Content-addressed intermediate results. Deleting them costs time and loses no data."""

    quality = _Output("quality", "quality_gate")

    ingested = _Output("ingested.parquet", "ingest")
    ingest_rejected = _Output("ingest_rejected.parquet", "ingest")
    images = _Output("images", "ingest")
    sources = _Output("sources.json", "ingest")

    traces = _Output("traces.parquet", "validate")
    spans = _Output("spans.parquet", "validate")
    rejected = _Output("rejected.parquet", "validate")
    generation_limit = _Output("generation_limit.json", "validate")

    warmup_sample = _Output("warmup_sample", "sample")
    scorer = _Output("scorer", "warmup")

    signals = _Output("signals.parquet", "score")
    scoring = _Output("scoring.json", "score")

    steps = _Output("steps.parquet", "debias")
    scores = _Output("scores.parquet", "debias")
    fit = _Output("fit.json", "debias")

    selection = _Output("selection.parquet", "select")
    subset = _Output("subset.jsonl", "select")
    arms = _Output("arms", "select")

    metrics = _Output("metrics.json", "report")
    report = _Output("report.html", "report")
    plots = _Output("plots", "report")
    data_card = _Output("data_card.md", "report")

    @classmethod
    def from_workspace(cls, workspace_root: Path) -> Artifacts:
        return cls(workspace_root / "artifacts", workspace_root / ".stepsift" / "cache")

    @classmethod
    def from_score_directory(cls, directory: Path) -> Artifacts:
        return cls(directory, directory / ".cache")

    def list_outputs(self, *stages: str) -> list[Path]:
        """List the outputs of `stages`, or of all stages, except for the arms' models and evaluations."""
        outputs = [value for value in vars(Artifacts).values() if isinstance(value, _Output)]
        return [self.root / output.name for output in outputs if not stages or output.stage in stages]

    @property
    def last_selection(self) -> Path:
        """The settings of the last `select` on a score directory, which `explain` and `report` describe."""
        return self.root / "selection.yaml"

    @property
    def models(self) -> Path:
        return self.root / "models"

    @property
    def evaluations(self) -> Path:
        return self.root / "evaluations"

    def get_arm_path(self, arm: str, seed: int) -> Path:
        """Return the path of the ids that one arm of the study trains on."""
        return self.arms / f"{arm}-{seed}.parquet"

    def get_model_directory(self, arm: str, seed: int) -> Path:
        """Return the directory of one arm's trained model."""
        return self.models / f"{arm}-{seed}"

    def get_evaluation_directory(self, arm: str | None = None, seed: int = 0) -> Path:
        """Return the directory of one trained model's evaluation, or the base model's if `arm` is None."""
        return self.evaluations / ("base" if arm is None else f"{arm}-{seed}")
