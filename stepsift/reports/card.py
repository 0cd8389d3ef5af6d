"""The data card: what a subset contains, where it came from and how it was selected."""

import pandas as pd

from stepsift.analysis.metrics import compute_funnel, measure_quality
from stepsift.analysis.ranked_pool import load_ranked_pool
from stepsift.artifacts import Artifacts
from stepsift.reports.formatting import format_markdown_table, format_number
from stepsift.reports.summary import DEFECT_LABELS
from stepsift.settings import Settings
from stepsift.settings.file import flatten_settings
from stepsift.utils.console import format_count
from stepsift.utils.redaction import redact
from stepsift.utils.storage import compute_file_digest, read_table
from stepsift.utils.tables import is_in

_MAX_LISTED_VALUES = 20
_SELECTION_SETTINGS = ("model.", "clean.", "steps.", "warmup.ratio", "grace.", "aslec.", "select.", "seed")


def render_data_card(settings: Settings, artifacts: Artifacts) -> str:
    """Render the card of `artifacts.subset` as Markdown."""
    pool = load_ranked_pool(settings, artifacts)
    funnel = compute_funnel(artifacts, pool)
    subset = pool[pool["selected"]]
    sources = read_table(artifacts.traces, ["id", "source"]).to_pandas()
    reason_counts = funnel["rejected_by_reason"] | funnel["unselected_by_reason"]
    sections = {
        "Contents": [
            f"{format_count(len(subset), 'reasoning trace')} for "
            f"{format_count(funnel['selected_questions'], 'question')}, in the order of selection "
            "and in the pool's own format. "
            f"The digest of `{artifacts.subset.name}` (XXH3-128) is `{compute_file_digest(artifacts.subset)}`.",
            _format_profile(pool, subset),
        ],
        "Sources": [
            _format_value_counts(
                "File", sources["source"], sources["source"][is_in(sources["id"], subset["id"])]
            ),
            _format_value_counts("Teacher", pool["teacher"], subset["teacher"]),
        ],
        "Selection": [
            format_markdown_table([("Setting", "Value"), *_get_selection_settings(settings).items()])
        ],
        "Left out": [
            f"Of {format_count(funnel['read'], 'trace')} read, {funnel['valid']:,} were valid.",
            format_markdown_table([("Reason", "Traces"), *reason_counts.items()]),
        ],
        "Limits": [
            "Automatic checks and scores selected these traces. No one has reviewed them, and wrong answers may "
            "remain. The run's report shows how a model trained on them compares. "
            "The licences and terms of the source files apply to the subset."
        ],
    }
    blocks = [block for title, body in sections.items() for block in (f"## {title}", *body) if block]
    return "\n\n".join(["# Data card", *blocks]) + "\n"


def _format_profile(pool: pd.DataFrame, subset: pd.DataFrame) -> str:
    quality = measure_quality(pool)

    def describe_traces(traces: pd.DataFrame, defects: dict[str, int]) -> dict[str, str]:
        return {
            "Traces": f"{len(traces):,}",
            "Questions": f"{traces['question_id'].nunique():,}",
            "Response tokens": f"{traces['n_tokens'].sum():,}",
            "Warm-up traces": f"{traces['in_warmup'].sum():,}",
            "Median tokens": format_number(traces["n_tokens"].median(), "g"),
            "Median steps": format_number(traces["n_steps"].median(), "g"),
            **{f"Detected as {label}": f"{defects[key]:,}" for key, label in DEFECT_LABELS.items()},
        }

    subset_column, pool_column = (
        describe_traces(subset, quality["subset"]),
        describe_traces(pool, quality["pool"]),
    )
    rows = [(label, subset_column[label], pool_column[label]) for label in pool_column]
    return format_markdown_table([("", "Subset", "Pool"), *rows])


def _format_value_counts(title: str, pool: pd.Series, subset: pd.Series) -> str:
    """Return a table of the pool's most frequent values, or an empty string if it has none."""
    pool_counts, subset_counts = (
        pool.value_counts().sort_values(ascending=False, kind="stable"),
        subset.value_counts(),
    )
    rows = [(redact(value), subset_counts.get(value, 0), count) for value, count in pool_counts.items()]
    listed, others = rows[:_MAX_LISTED_VALUES], rows[_MAX_LISTED_VALUES:]
    if others:
        listed.append((f"{len(others):,} more", sum(row[1] for row in others), sum(row[2] for row in others)))
    return format_markdown_table([(title, "Subset", "Pool"), *listed]) if rows else ""


def _get_selection_settings(settings: Settings) -> dict[str, object]:
    """Return the settings that determine the subset, without unset values or secrets."""
    values = redact(flatten_settings(settings)) | {"select.ratio": settings.select.effective_ratio}
    return {
        key: value
        for key, value in values.items()
        if key.startswith(_SELECTION_SETTINGS) and value not in (None, {}, [])
    }
