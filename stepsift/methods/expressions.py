"""SQL expressions over a table's columns, evaluated by DuckDB with no access to files, extensions or Python."""

from collections.abc import Iterator
from typing import Any

import duckdb
import orjson
import pandas as pd
import pyarrow as pa

from stepsift.errors import StepsiftError, format_suggestion

_SANDBOX: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "lock_configuration": True,
}


def list_column_references(expression: str) -> list[str]:
    """Return the dotted names of the columns that `expression` refers to."""
    references = (
        node["column_names"] for node in _iterate_nodes(_parse(expression)) if "column_names" in node
    )
    return list(dict.fromkeys(map(".".join, references)))


def evaluate_expression(expression: str, table: pd.DataFrame) -> pa.ChunkedArray:
    """Return the value of `expression` for each row of `table`, whose nested columns have dotted names."""
    tree = _parse(expression)
    names = list_column_references(expression)
    if missing := [name for name in names if name not in table]:
        raise StepsiftError(
            f"The expression {expression!r} names the unknown column {missing[0]}."
            f"{format_suggestion(missing[0], map(str, table))} Put text in single quotes."
        )
    for node in _iterate_nodes(tree):
        if "column_names" in node:
            node["column_names"] = [f"c{names.index('.'.join(node['column_names']))}"]
    try:
        columns = {f"c{index}": pa.array(table[name], from_pandas=True) for index, name in enumerate(names)}
        with duckdb.connect(config=_SANDBOX) as connection:
            ((query,),) = connection.execute(
                "SELECT json_deserialize_sql(?)", [orjson.dumps(tree).decode()]
            ).fetchall()
            connection.register(
                "traces", pa.table({"row_index": pa.array(range(len(table)), pa.int64()), **columns})
            )
            # A window function reorders the rows.
            values = connection.sql(f"{query} ORDER BY row_index").to_arrow_table()[0]
    except (duckdb.Error, pa.ArrowException) as error:
        raise StepsiftError(f"Cannot evaluate {expression!r}: {str(error).splitlines()[0]}") from error
    return values


def _parse(expression: str) -> dict[str, Any]:
    """Return the syntax tree of a query that selects `expression`, which must be one scalar expression."""
    try:
        query = f"SELECT {duckdb.SQLExpression(expression)} FROM traces"
    except duckdb.Error as error:
        raise StepsiftError(
            f"{expression!r} is not an SQL expression: {str(error).splitlines()[0]}"
        ) from error
    with duckdb.connect(config=_SANDBOX) as connection:
        ((text,),) = connection.execute("SELECT json_serialize_sql(?)", [query]).fetchall()
    tree: dict[str, Any] = orjson.loads(text)
    nodes = list(_iterate_nodes(tree))
    if tree["error"] or any(
        node.get("class") in ("SUBQUERY", "STAR") or node.get("function_name") == "unnest" for node in nodes
    ):
        raise StepsiftError(f"{expression!r} must give one value per trace, without subqueries.")
    return tree


def _iterate_nodes(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict):
        yield node
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _iterate_nodes(child)
