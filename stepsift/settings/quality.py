"""Settings for checking each new pool file against the pool's history."""

from typing import Literal

from pydantic import Field

from stepsift.settings.section import Section


class QualitySettings(Section):
    on_failure: Literal["fail", "quarantine", "accept"] = "fail"
    """What a new file that fails a check does: fail the run, stay out of the pool, or enter it with a warning."""
    accept: list[str] = []
    """Pool files that enter despite a failed check: names, globs, or NAME@DIGEST for one version."""
    quarantine: list[str] = []
    """Pool files to leave out: names, globs, or NAME@DIGEST for one version."""
    max_share_increase: float = Field(default=0.2, ge=0, le=1)
    """How far the rejected, truncated, looping or refusing share of new rows may exceed the history's."""
    max_length_ratio: float = Field(default=3, ge=1)
    """The factor by which the median response may be longer or shorter than in every earlier batch."""
    max_drift: float = Field(default=0.5, ge=0, le=1)
    """The largest distance of the responses' byte frequencies from the nearest earlier batch's."""
