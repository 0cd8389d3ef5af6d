"""Settings for MLflow's experiment and model registry."""

from pydantic import Field, NonNegativeFloat

from stepsift.settings.section import Section


class TrackingSettings(Section):
    name: str = Field(default="stepsift", pattern=r"^[\w][\w .-]*$")
    """Name of the MLflow experiment and of the registered model."""
    accuracy_margin: float = Field(default=0.0, ge=0, le=1)
    """How far a new champion's mean accuracy may be below that of the best champion so far."""
    loss_margin: NonNegativeFloat = 0.05
    """Unless it is more accurate, its reference loss may exceed an earlier champion's by at most this fraction."""
