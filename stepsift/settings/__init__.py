"""Every setting of params.yaml, typed and checked before any work starts."""

from typing import Self

from pydantic import model_validator

from stepsift.settings.evaluation import EvaluateSettings
from stepsift.settings.pool import CleanSettings, PoolSettings
from stepsift.settings.quality import QualitySettings
from stepsift.settings.scoring import ModelSettings, RaySettings, ScoreSettings
from stepsift.settings.section import Section
from stepsift.settings.selection import (
    AslecSettings,
    GraceSettings,
    SelectSettings,
    StudySettings,
    list_required_scores,
)
from stepsift.settings.steps import ChatSettings, StepSettings, ValidateSettings
from stepsift.settings.tracking import TrackingSettings
from stepsift.settings.training import SftSettings, WarmupSettings


class Settings(Section):
    seed: int = 0
    """Seeds the held-out questions, the warm-up and the random control."""
    model: ModelSettings = ModelSettings()
    pool: PoolSettings = PoolSettings()
    quality: QualitySettings = QualitySettings()
    clean: CleanSettings = CleanSettings()
    steps: StepSettings = StepSettings()
    chat: ChatSettings = ChatSettings()
    validation: ValidateSettings = ValidateSettings()
    warmup: WarmupSettings = WarmupSettings()
    score: ScoreSettings = ScoreSettings()
    ray: RaySettings = RaySettings()
    grace: GraceSettings = GraceSettings()
    aslec: AslecSettings = AslecSettings()
    select: SelectSettings = SelectSettings()
    study: StudySettings = StudySettings()
    sft: SftSettings = SftSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    tracking: TrackingSettings = TrackingSettings()

    @model_validator(mode="after")
    def _check_local_lp(self) -> Self:
        if "local_lp" in list_required_scores(self.select, self.study) and not self.score.local_lp:
            raise ValueError("local_lp needs passes of its own. Score with --set score.local_lp=true.")
        return self

    @property
    def trained_model(self) -> tuple[str, str | None]:
        """The name and revision of the model that the arms start from."""
        if self.sft.model is None:
            return self.model.name, self.model.revision
        return self.sft.model, self.sft.revision
