"""Score every step of reasoning traces and select the subset worth training on."""

import os
from typing import TYPE_CHECKING, Any

from stepsift.errors import StepsiftError

if TYPE_CHECKING:
    from stepsift.api.interface import explain, report, score, select

__all__ = ["StepsiftError", "explain", "report", "score", "select"]

# The libraries read these when first imported, and child processes inherit them.
_TELEMETRY_OPT_OUT = {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
}
os.environ.update(_TELEMETRY_OPT_OUT | dict(os.environ))


def __getattr__(name: str) -> Any:
    """Import the Python interface on first use, so that `stepsift --help` stays quick."""
    if name in __all__:
        from stepsift.api import interface

        return getattr(interface, name)
    raise AttributeError(f"module 'stepsift' has no attribute {name!r}")
