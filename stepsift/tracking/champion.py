"""A workspace's champion: which run produced it, and rolling it back. Importing this does not import MLflow."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from stepsift.errors import StepsiftError
from stepsift.tracking.connection import connect_mlflow, get_database_path, get_mlflow_directory, get_team_uri
from stepsift.utils.storage import read_json, write_json
from stepsift.workspace.failures import describe_error
from stepsift.workspace.paths import Workspace

if TYPE_CHECKING:
    from mlflow import MlflowClient

CHAMPION = "champion"

_CHAMPION_RUNS_QUERY = """
    SELECT value FROM model_version_tags JOIN registered_model_aliases USING (name, version)
    WHERE key = 'run' AND alias = ?
"""


def list_champion_runs(workspace: Workspace) -> set[str]:
    """Return the ids of the run records whose model is a champion, in the workspace's database or a team's.

    A team's champion is the one that this workspace last saw. Its server is asked only if none was recorded.
    """
    run_ids = set()
    if (database := get_database_path(workspace)).exists():
        with closing(sqlite3.connect(database)) as connection:
            run_ids |= {run_id for (run_id,) in connection.execute(_CHAMPION_RUNS_QUERY, [CHAMPION])}
    record_path = _get_team_record_path(workspace)
    if get_team_uri() and not record_path.exists():
        with _open_registry(workspace) as (client, name):
            record_team_champion(workspace, client, name)
    if record_path.exists():
        run_ids |= {run_id for run_id in read_json(record_path)["runs"].values() if run_id}
    return run_ids


def record_team_champion(workspace: Workspace, client: MlflowClient, name: str) -> None:
    """Save the run id of the champion of the model `name`, if the registry is on a team's server."""
    from stepsift.tracking.registry import get_champion

    if get_team_uri():
        path, champion = _get_team_record_path(workspace), get_champion(client, name)
        runs = read_json(path)["runs"] if path.exists() else {}
        write_json({"runs": runs | {name: champion and champion.tags.get("run")}}, path)


def roll_back(workspace: Workspace, target: int | None) -> str:
    """Move the champion alias to version `target`, or else to the previous champion. Return a sentence to print."""
    with _open_registry(workspace) as (client, name):
        from stepsift.tracking.registry import roll_back_champion

        previous, champion = roll_back_champion(client, name, target)
        record_team_champion(workspace, client, name)
    message = f"The champion of {name} is version {champion.version}, from run {champion.tags.get('run')}."
    return f"{message} It was {previous.version}." if previous else message


def _get_team_record_path(workspace: Workspace) -> Path:
    return get_mlflow_directory(workspace) / "team-champion.json"


@contextmanager
def _open_registry(workspace: Workspace) -> Iterator[tuple[MlflowClient, str]]:
    """Yield a client and the registered model's name, and translate MLflow's errors."""
    client = connect_mlflow(workspace)
    from mlflow.exceptions import MlflowException

    try:
        yield client, workspace.load_settings().tracking.name
    except MlflowException as error:
        raise StepsiftError(f"Cannot use MLflow's model registry. {describe_error(error)}") from error
