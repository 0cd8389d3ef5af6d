"""Rendering the HTML templates. A page is one file that loads nothing and runs no script."""

import base64
import io
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from stepsift.analysis.traces import QUANTILE_BANDS
from stepsift.reports.formatting import format_interval, format_number, format_percent
from stepsift.reports.mathml import render_formulas
from stepsift.reports.traces import (
    abbreviate_steps,
    abbreviate_text,
    describe_decisions,
    format_status,
    load_thumbnail,
)
from stepsift.utils.console import format_count

_MAX_IMAGE_PIXELS = 640


def render_page(template: str, **values: Any) -> str:
    """Render a file of `templates/` with `values`, which are escaped."""
    return _create_environment().get_template(template).render(values)


@cache
def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("stepsift.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": format_percent,
        "number": format_number,
        "counted": format_count,
        "interval": format_interval,
        "thousands": "{:,}".format,
        "image_url": _encode_image_url,
        "formulas": render_formulas,
        "abbreviate": abbreviate_text,
    }
    environment.globals |= {
        "quantile_bands": QUANTILE_BANDS,
        "abbreviate_steps": abbreviate_steps,
        "describe_decisions": describe_decisions,
        "format_status": format_status,
    }
    return environment


def _encode_image_url(path: Path) -> str:
    jpeg = io.BytesIO()
    load_thumbnail(path, _MAX_IMAGE_PIXELS).save(jpeg, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
