"""The Great Expectations suite that a new batch must pass, with limits derived from the earlier batches."""

from collections.abc import Iterator, Sequence

import great_expectations as gx
import numpy as np
import pandas as pd
from great_expectations.data_context.types.base import ProgressBarsConfig
from great_expectations.expectations import ExpectColumnValuesToBeBetween
from scipy.stats import betabinom

from stepsift.settings.quality import QualitySettings
from stepsift.validation.batches import Batch

# A share also passes if a batch of this size would reach it by chance with more than this probability.
_SIGNIFICANCE = 1e-4
# The median length and the byte frequencies of fewer responses are too noisy to check.
_MIN_SAMPLE_SIZE = 20

_Check = tuple[float, ExpectColumnValuesToBeBetween]


def check_batch(batch: Batch, history: Sequence[Batch], settings: QualitySettings) -> list[str]:
    """Return one sentence for each expectation that `batch` fails, given the batches in `history`."""
    checks = [*_build_share_checks(batch, history, settings), *_build_text_checks(batch, history, settings)]
    if not checks:
        return []
    context = gx.get_context(mode="ephemeral")
    context.variables.progress_bars = ProgressBarsConfig(globally=False)
    asset = context.data_sources.add_pandas("pool").add_dataframe_asset("batch")
    metrics = pd.DataFrame([{expectation.column: value for value, expectation in checks}])
    suite = gx.ExpectationSuite("batch", [expectation for _, expectation in checks])
    validation = (
        asset.add_batch_definition_whole_dataframe("metrics")
        .get_batch({"dataframe": metrics})
        .validate(suite)
    )
    return [str(result.expectation.description) for result in validation.results if not result.success]


def _build_share_checks(
    batch: Batch, history: Sequence[Batch], settings: QualitySettings
) -> Iterator[_Check]:
    for name, share in batch.shares.items():
        count = sum(earlier.shares[name].count for earlier in history)
        total = sum(earlier.shares[name].total for earlier in history)
        if not (total and share.total):
            continue
        chance_count = betabinom.isf(_SIGNIFICANCE, share.total, count + 1, total - count + 1)
        limit = float(max(count / total + settings.max_share_increase, chance_count / share.total))
        value = share.count / share.total
        description = (
            f"{share.count:,} of {share.total:,} traces are {name} ({value:.0%}), against {count / total:.0%} "
            f"in earlier batches. The limit is {limit:.0%} (quality.max_share_increase)."
        )
        yield value, ExpectColumnValuesToBeBetween(column=name, max_value=limit, description=description)


def _build_text_checks(batch: Batch, history: Sequence[Batch], settings: QualitySettings) -> Iterator[_Check]:
    history = [earlier for earlier in history if earlier.sample_size]
    if min(batch.sample_size, sum(earlier.sample_size for earlier in history)) < _MIN_SAMPLE_SIZE:
        return
    length, lengths = batch.median_length or 0, [earlier.median_length or 0 for earlier in history]
    minimum, maximum = min(lengths) / settings.max_length_ratio, max(lengths) * settings.max_length_ratio
    description = (
        f"The median response has {length:,.0f} characters. "
        f"The limits are {minimum:,.0f} and {maximum:,.0f} (quality.max_length_ratio)."
    )
    yield (
        length,
        ExpectColumnValuesToBeBetween(
            column="median_length", min_value=minimum, max_value=maximum, description=description
        ),
    )

    # The total variation distance: 0 for equal frequencies, 1 for no byte value in common.
    differences = np.array([earlier.byte_frequencies for earlier in history]) - batch.byte_frequencies
    drift = float(np.abs(differences).sum(axis=1).min() / 2)
    description = (
        f"The responses' characters have drifted by {drift:.2f}, as with another language or a wrong encoding. "
        f"The limit is {settings.max_drift:g} (quality.max_drift)."
    )
    yield (
        drift,
        ExpectColumnValuesToBeBetween(column="drift", max_value=settings.max_drift, description=description),
    )
