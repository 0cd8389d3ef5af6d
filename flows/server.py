"""The Prefect server of a run: the one that Prefect's settings name, or a local one on the workspace's database."""

import gc
import logging
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import httpx

from stepsift.errors import StepsiftError, TransientError
from stepsift.utils.code_version import get_user_cache_directory
from stepsift.utils.redaction import redact, redact_message
from stepsift.utils.storage import remove_path
from stepsift.utils.subprocesses import ProcessGroup, build_python_command
from stepsift.workspace.paths import Workspace

logger = logging.getLogger(__name__)

_START_TIMEOUT_SECONDS = 300
_DRAIN_TIMEOUT_SECONDS = 5


def configure_prefect(workspace: Workspace) -> None:
    """Keep Prefect's files in the workspace and its log off the console. Call this before importing Prefect."""
    default_home = Path(os.environ.get("PREFECT_HOME", "~/.prefect")).expanduser()
    os.environ.setdefault("PREFECT_PROFILES_PATH", str(default_home / "profiles.toml"))
    os.environ["PREFECT_HOME"] = str(_create_home(workspace))
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")


@contextmanager
def use_prefect_server(
    workspace: Workspace, port: int | None = None, preload: str | None = None
) -> Iterator[str]:
    """Point Prefect at a server, and yield its URL.

    If none is configured, a local one runs on loopback until the block ends. Prefect's own temporary server would
    outlive a killed run.

    Args:
        port: The port of a local server with a scheduler and a UI. By default it has neither, and any free port.
        preload: A module to import while the local server starts.
    """
    from prefect.settings import PREFECT_API_URL, temporary_settings

    if url := PREFECT_API_URL.value():
        _check_health(url)
        yield url
        return
    with ProcessGroup() as processes:
        url = start_server(workspace, processes, port, preload)
        with temporary_settings({PREFECT_API_URL: url}):
            try:
                yield url
            finally:
                drain_background_workers()


def start_server(
    workspace: Workspace, processes: ProcessGroup, port: int | None, preload: str | None = None
) -> str:
    """Start a server on the workspace's database, and return its URL once it responds."""
    home = _create_home(workspace)
    database, migrated_marker = home / "prefect.db", home / f"migrated-{version('prefect')}"
    template = get_user_cache_directory() / f"prefect-{version('prefect')}.db"
    is_new = not any(home.glob("migrated-*"))
    if is_new:
        for path in home.glob("prefect.db*"):  # A kill during the first migration leaves a partial schema.
            remove_path(path)
        if template.exists():
            shutil.copyfile(template, database)
            migrated_marker.touch()
    try:
        listener = socket.create_server(("127.0.0.1", port or 0))
    except OSError as error:
        raise StepsiftError(
            f"Port {port} cannot be used ({error.strerror}). Choose another with --port."
        ) from error
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
    environment = {
        "PREFECT_HOME": str(home),
        "PREFECT_API_URL": url,
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "pages"),
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": url.removesuffix("/api"),
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
        "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": str(not migrated_marker.exists()),
    }
    if port is None:
        environment |= {"PREFECT_SERVER_UI_ENABLED": "false", "PREFECT__SERVER_EPHEMERAL": "1"}
    log_path = home / "server.log"
    with listener, log_path.open("wb") as log:
        command = build_python_command("-m", __name__, str(listener.fileno()))
        processes.start(
            command, environment, pass_fds=[listener.fileno()], stdout=log, stderr=subprocess.STDOUT
        )
    if preload:
        import_module(preload)
    try:
        # The socket is already listening, so this returns when the server is ready or has exited.
        httpx.get(f"{url}/health", timeout=_START_TIMEOUT_SECONDS, trust_env=False).raise_for_status()
    except httpx.HTTPError as error:
        raise StepsiftError(f"Prefect's server did not start. Its log is {log_path}.") from error
    if is_new and database.exists() and not template.exists():
        _save_template(database, template)
    migrated_marker.touch()
    return url


def _create_home(workspace: Workspace) -> Path:
    home = workspace.state / "prefect"
    home.mkdir(parents=True, exist_ok=True)
    return home


def _save_template(database: Path, template: Path) -> None:
    """Copy a migrated database that has no runs yet, so that this user's next workspace needs no migration."""
    try:
        template.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=template.parent) as directory:
            temporary_path = Path(directory, template.name)
            with closing(sqlite3.connect(database)) as connection:
                connection.execute("VACUUM INTO ?", [str(temporary_path)])
            temporary_path.replace(template)
    except (OSError, sqlite3.Error) as error:
        logger.debug(f"Cannot save {template}: {error}")


def _check_health(url: str) -> None:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        if (error := client.api_healthcheck()) is not None:
            raise TransientError(
                f"The Prefect server at {redact(url)} does not respond ({redact_message(str(error))}). "
                "Start it, or unset PREFECT_API_URL to use a local one."
            )


def drain_background_workers() -> None:
    """Deliver the queued logs and task states before the server stops."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=_DRAIN_TIMEOUT_SECONDS)
    EventsWorker.drain_all(timeout=_DRAIN_TIMEOUT_SECONDS)


def _serve(descriptor: int) -> None:
    gc.set_threshold(100_000)  # Garbage collection during these imports is a large part of the start-up time.
    import uvicorn
    from prefect.server.api.server import create_app

    config = uvicorn.Config(create_app(final=True), log_level="error")
    uvicorn.Server(config).run([socket.socket(fileno=descriptor)])
    os._exit(0)  # The database is closed, and finalizing the interpreter would delay the end of the run.


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
