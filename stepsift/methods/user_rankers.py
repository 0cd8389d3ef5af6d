"""Rankers from a setting that names a method, a column, an SQL expression or a user's function."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from stepsift.errors import StepsiftError
from stepsift.methods.ranker import Ranker, load_ranker
from stepsift.settings.selection import METHODS, is_function_name
from stepsift.utils.plugins import load_function

RankerLike = Ranker | Callable[[pd.DataFrame], Any]


def resolve_ranker(source: str | RankerLike) -> Ranker:
    """Return the ranker that `source` stands for. A function takes the table and returns one number per row."""
    if isinstance(source, str) and source in METHODS:
        return load_ranker(source)
    if isinstance(source, str) and not is_function_name(source):
        return Ranker(
            lambda table, seed: _to_numbers(evaluate_column(source, table), table, source), uses_scorer=False
        )
    function = load_function(source) if isinstance(source, str) else source
    if isinstance(function, Ranker):
        return function
    name = source if isinstance(source, str) else getattr(source, "__name__", "the ranker")
    return Ranker(lambda table, seed: _to_numbers(function(table.copy()), table, name), uses_scorer=False)


def evaluate_column(expression: str, table: pd.DataFrame) -> pd.Series:
    """Return the column of that name, which may contain spaces, or else the value of an SQL expression."""
    if expression in table:
        return table[expression]
    from stepsift.methods.expressions import evaluate_expression

    values = evaluate_expression(expression, table)
    values = values.cast(pa.float64()) if pa.types.is_decimal(values.type) else values
    return values.to_pandas().set_axis(table.index)


def evaluate_condition(expression: str, table: pd.DataFrame) -> np.ndarray:
    """Return which rows satisfy `expression`. A null satisfies nothing."""
    values = evaluate_column(expression, table)
    if not (is_valid := values.dropna().isin([True, False])).all():
        example = values[is_valid.idxmin()]
        raise StepsiftError(
            f"select.where must be true or false, but {expression!r} gives {str(example)[:60]!r}."
        )
    return values.eq(True).to_numpy(bool, na_value=False)


def _to_numbers(values: Any, table: pd.DataFrame, name: str) -> pd.Series:
    if np.ndim(values) != 1 or len(values) != len(table):
        raise StepsiftError(f"{name} must give one number for each of the {len(table):,} traces.")
    try:
        # A Series may come back in another order, as after sorting or grouping.
        is_aligned = isinstance(values, pd.Series) and values.index.sort_values().equals(table.index)
        series = values.reindex(table.index) if is_aligned else pd.Series(list(values), table.index)
        return series.astype("Float64").astype(float)
    except (TypeError, ValueError) as error:
        raise StepsiftError(f"{name} must give numbers to rank by: {str(error)[:100]}") from error
