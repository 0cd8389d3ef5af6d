"""Starts or joins a Ray cluster. Ray is first imported here, after its environment variables are set."""

import importlib.util
import logging
import os
import site
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING
from unittest.mock import patch

from stepsift.errors import StepsiftError, TransientError
from stepsift.settings.scoring import RaySettings

if TYPE_CHECKING:
    from stepsift.scoring.executors.ray_actors import RayExecutor


def get_private_environment(home: Path) -> dict[str, str]:
    """Return environment variables under which Ray listens on loopback and makes no outbound request.

    Ray's head queries the cloud metadata services, even with usage reports off, unless its home directory holds
    a cluster configuration. This writes an empty one to `home`.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def start_ray_executor(settings: RaySettings) -> Iterator[RayExecutor]:
    """Yield an executor for the cluster at `settings.address`, or for one that runs during the block."""
    if importlib.util.find_spec("ray") is None:
        raise StepsiftError(
            "score.engine=ray needs Ray. Install stepsift with its extra: pip install '.[ray]'"
        )
    with ExitStack() as stack:
        if settings.address is None:
            home = Path(stack.enter_context(TemporaryDirectory()))
            # Packages installed for this user must still be found with that home directory.
            environment = get_private_environment(home) | {"PYTHONUSERBASE": site.getuserbase()}
            stack.enter_context(patch.dict(os.environ, environment))
        else:
            _check_reachable(settings.address)
        # Ray's core otherwise prints internal diagnostics.
        os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
        import ray

        if not ray.is_initialized():
            if settings.address is None:
                # Ray reads this once, and the caller may have imported it already.
                stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
            stack.callback(ray.shutdown)
            ray.init(
                settings.address or "local",
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
            )
        from stepsift.scoring.executors.ray_actors import RayExecutor

        yield RayExecutor(settings)


def _check_reachable(address: str) -> None:
    """Fail quickly, because Ray itself retries for many minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError as error:
        raise TransientError(f"No Ray cluster answers at {address} ({error}). Check ray.address.") from error
