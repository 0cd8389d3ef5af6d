"""The numerical self-check that a fast path must pass, against its plain reference, before it is used."""

import logging
from collections.abc import Callable
from typing import Any

import torch

logger = logging.getLogger(__name__)


class MismatchError(ArithmeticError):
    """A fast path's result differs from the reference's by more than the tolerance."""


def require_close(
    quantity: str, actual: Any, expected: Any, tolerance: float, scale: float | None = None
) -> None:
    """Raise `MismatchError` unless the root mean square of `actual - expected` is within `tolerance * scale`.

    Errors of opposite signs do not cancel. An entry that is NaN in both arrays is ignored.

    Args:
        quantity: The name of the compared values, for the error message.
        actual: The fast path's tensor or array.
        expected: The reference's, of the same shape.
        tolerance: The largest accepted error, as a fraction of `scale`.
        scale: Defaults to the standard deviation of `expected`, so that the check is equally sensitive for a
            model whose predictions are nearly uniform.
    """
    actual, expected = (torch.as_tensor(values).detach().cpu().double() for values in (actual, expected))
    if actual.shape != expected.shape:
        raise MismatchError(f"{quantity} has shape {tuple(actual.shape)}, expected {tuple(expected.shape)}")
    is_defined = ~(actual.isnan() & expected.isnan())
    actual, expected = actual[is_defined], expected[is_defined]
    if not len(expected):
        return
    error = float((actual - expected).square().mean().sqrt())
    limit = tolerance * (float(expected.std(correction=0)) if scale is None else scale) + 1e-5
    if not error <= limit:
        raise MismatchError(f"{quantity} has an RMS error of {error:.3g}, above the limit of {limit:.3g}")


def find_failure(check: Callable[[], object]) -> str | None:
    """Call `check`, and return why it raised, or None if it did not. Out-of-memory errors propagate."""
    try:
        check()
    except torch.OutOfMemoryError:
        raise
    except (MismatchError, NotImplementedError) as error:
        return str(error)
    except Exception as error:  # A model that a fast path does not support can fail in any way.
        logger.debug("A self-check raised an exception.", exc_info=True)
        return f"{type(error).__name__}: {str(error).partition('\n')[0]}"
    return None


def run_self_check(fast_path: str, check: Callable[[], object], level: int = logging.INFO) -> bool:
    """Return whether `check` passes. If it raises, log at `level` that `fast_path` is not used, and why.

    `check` runs the fast path and its reference on a small input, and compares them with `require_close`.
    """
    reason = find_failure(check)
    if reason is not None:
        logger.log(level, f"Not using {fast_path}: {reason}.")
    return reason is None
