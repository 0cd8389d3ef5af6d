"""The MLflow client: for the server that MLFLOW_TRACKING_URI names, or for SQLite in the workspace."""

import logging
import os
import shutil
import sqlite3
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from stepsift.utils.code_version import get_user_cache_directory
from stepsift.utils.storage import atomic_write
from stepsift.workspace.paths import Workspace

if TYPE_CHECKING:
    from mlflow import MlflowClient

logger = logging.getLogger(__name__)

_CLIENT_DEFAULTS = {
    # MLflow's default retries take minutes to give up on a server, and the next run tries again anyway.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # The printed URL would include the server's password.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
_PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def get_team_uri() -> str | None:
    """Return MLFLOW_TRACKING_URI, or None if the workspace's own database is in use."""
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def get_mlflow_directory(workspace: Workspace) -> Path:
    return workspace.state / "mlflow"


def get_database_path(workspace: Workspace) -> Path:
    return get_mlflow_directory(workspace) / "mlflow.db"


def get_tracking_uri(workspace: Workspace) -> str:
    return get_team_uri() or _format_sqlite_uri(get_database_path(workspace))


def get_artifact_location(workspace: Workspace) -> str | None:
    """Return where a new experiment stores its artifacts, or None if a team's server decides that."""
    return None if get_team_uri() else (get_mlflow_directory(workspace) / "artifacts").as_uri()


def connect_mlflow(workspace: Workspace) -> MlflowClient:
    """Return a client, after creating or migrating the workspace's database if it is the one in use."""
    os.environ.update(_CLIENT_DEFAULTS | dict(os.environ))
    import mlflow

    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.ERROR)
    if get_team_uri() is None:
        _prepare_database(get_database_path(workspace))
    return mlflow.MlflowClient(get_tracking_uri(workspace))


def _format_sqlite_uri(database: Path) -> str:
    return f"sqlite:///{database}"


def _prepare_database(database: Path) -> None:
    """Give `database` the installed MLflow's schema.

    Migrations are not transactional, and MLflow refuses a partial schema, so they run on a temporary copy.
    """
    marker = database.with_name(f"migrated-{version('mlflow')}")
    with FileLock(database.with_name("migration.lock")):
        if not database.exists():
            with atomic_write(database) as temporary_path:
                _create_database(temporary_path)
        else:
            _relocate_artifact_paths(database)
            if not marker.exists():
                with atomic_write(database) as temporary_path:
                    _migrate_database(shutil.copyfile(database, temporary_path))
        marker.touch()


def _create_database(database: Path) -> None:
    """Copy an empty database that is migrated once per user and MLflow version, which saves seconds."""
    template = get_user_cache_directory() / f"mlflow-{version('mlflow')}.db"
    try:
        with FileLock(template.with_suffix(".lock")):
            if not template.exists():
                with atomic_write(template) as temporary_path:
                    _migrate_database(temporary_path)
    except OSError as error:
        logger.debug(f"Cannot cache {template}, so the workspace's database is migrated instead: {error}")
        _migrate_database(database)
    else:
        shutil.copyfile(template, database)


def _migrate_database(database: Path) -> None:
    from mlflow.db import upgrade

    upgrade.main([_format_sqlite_uri(database)], standalone_mode=False)


def _relocate_artifact_paths(database: Path) -> None:
    """Update MLflow's absolute paths, so that a copied workspace does not write into the original."""
    current = database.with_name("artifacts").as_uri()
    with closing(sqlite3.connect(database)) as connection, connection:
        query = "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location LIKE ?"
        for (stored,) in connection.execute(query, ["%/.stepsift/mlflow/artifacts"]).fetchall():
            for table, column in _PATH_COLUMNS if stored != current else ():
                connection.execute(
                    f"UPDATE {table} SET {column} = replace({column}, ?, ?)", [stored, current]
                )
