"""The stages of dvc.yaml. DVC decides which are stale and stores their outputs; the caller executes them."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import dvc.dependency.param
from dvc.exceptions import DvcException
from dvc.stage.cache import RunCacheNotFoundError
from dvc.utils.serialize import load_path

from stepsift.errors import StepsiftError, format_suggestion
from stepsift.workspace.paths import Workspace
from stepsift.workspace.pipeline import load_pipeline
from stepsift.workspace.versioning import open_repo

# Rewriting dvc.lock takes longer than a small stage. After a kill, DVC's run cache has the stages that it lacks.
_LOCK_WRITE_INTERVAL_SECONDS = 10


@lru_cache(maxsize=8)
def _load_params(path: str, filesystem: Any, content: bytes) -> Any:
    return load_path(path, filesystem)


# DVC parses params.yaml about seven times for each stage, which would be most of a stage's fixed cost.
dvc.dependency.param.load_path = lambda path, filesystem, **_: _load_params(
    path, filesystem, filesystem.read_bytes(path)
)


@dataclass(frozen=True)
class Stage:
    name: str
    commands: tuple[str, ...]
    working_directory: Path
    upstream: tuple[str, ...]
    """The stages to wait for, without those that they wait for in turn, so that Prefect draws a plain graph."""
    outputs: tuple[str, ...]
    """The paths that DVC stores, relative to the workspace's root."""
    device: str | None
    """`meta.device`: `all`, `slot` or None."""


class Graph:
    """A workspace's DAG. Threads may share it."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._repo = open_repo(workspace)
        self._thread_lock = threading.Lock()
        self._unwritten_nodes: list[Any] = []
        self._last_write = time.monotonic()
        self._load_nodes()

    def list_stages(self, until: str | None = None) -> list[Stage]:
        """List the stages that `until` needs, or all, in file order but each after its upstream stages."""
        ancestors: dict[str, set[str]] = {}

        def visit(name: str) -> set[str]:
            if name not in ancestors:
                ancestors[name] = set(self._parents[name]).union(*map(visit, self._parents[name]))
            return ancestors[name]

        for name in self._nodes:
            if until in (None, _get_group_name(name)):
                visit(name)
        stages = []
        for name, names_above in ancestors.items():
            node = self._nodes[name]
            direct = names_above.difference(*(ancestors[other] for other in names_above))
            stages.append(
                Stage(
                    name=name,
                    commands=tuple(node.cmd if isinstance(node.cmd, list) else node.cmd.splitlines()),
                    working_directory=Path(node.wdir),
                    upstream=tuple(other for other in ancestors if other in direct),
                    outputs=tuple(output.def_path for output in node.outs if output.use_cache),
                    device=node.meta.get("device") if isinstance(node.meta, dict) else None,
                )
            )
        return stages

    def is_stale(self, name: str) -> bool:
        """Return whether the stage's command, inputs or outputs differ from those of its last run."""
        with self._lock():
            return bool(self._nodes[name].changed())

    def reproduce(self, name: str, execute: Callable[[], None]) -> Literal["ran", "restored"]:
        """Do what `dvc repro --single-item` does for a stale stage, with `execute` in place of its command.

        `execute` is not called if DVC's run cache has the outputs. Other stages can proceed while it runs.
        """
        outcome: Literal["ran", "restored"] = "restored"

        def restore_or_execute(*_: object, **__: object) -> None:
            nonlocal outcome
            try:
                self._repo.stage_cache.restore(node)
            except RunCacheNotFoundError:
                node.save_deps()
                with self._unlock():
                    execute()
                outcome = "ran"

        with self._lock():
            node = self._nodes[name]
            node._run_stage = restore_or_execute
            try:
                node.reproduce(force=True)
            except BaseException:
                # The node now pairs its new inputs with its old outputs, which a retry would check out.
                self._write_lock_file()
                self._repo._reset()
                self._load_nodes()
                raise
            self._unwritten_nodes.append(node)
            if time.monotonic() - self._last_write > _LOCK_WRITE_INTERVAL_SECONDS:
                self._write_lock_file()
        return outcome

    def flush(self) -> None:
        """Record every reproduced stage in dvc.lock."""
        with self._lock():
            self._write_lock_file()

    def _load_nodes(self) -> None:
        try:
            graph = self._repo.index.graph
        except DvcException as error:
            raise StepsiftError(f"DVC cannot read the pipeline in {self._workspace.root}: {error}") from error
        nodes = [node for node in self._repo.index.stages if Path(node.path) == self._workspace.pipeline]
        self._nodes = {node.name: node for node in nodes}
        self._parents = {
            node.name: [other.name for other in nodes if graph.has_edge(node, other)] for node in nodes
        }

    def _write_lock_file(self) -> None:
        if nodes := self._unwritten_nodes:
            nodes[0].dvcfile.dump_stages(nodes, update_pipeline=False)
        self._unwritten_nodes, self._last_write = [], time.monotonic()

    @contextmanager
    def _lock(self) -> Iterator[None]:
        """Exclude other threads, and other processes through DVC's own lock."""
        with self._thread_lock, self._repo.lock:
            yield

    @contextmanager
    def _unlock(self) -> Iterator[None]:
        self._repo.lock.unlock()
        self._thread_lock.release()
        try:
            yield
        finally:
            self._thread_lock.acquire()
            self._repo.lock.lock()


def check_stage_name(workspace: Workspace, name: str | None) -> None:
    """Raise StepsiftError unless `name` is None or a stage of dvc.yaml."""
    if name is None:
        return
    names = list(dict.fromkeys(map(_get_group_name, load_pipeline(workspace)["stages"])))
    if name not in names:
        raise StepsiftError(
            f"There is no stage {name}.{format_suggestion(name, names)} Stages: {', '.join(names)}."
        )


def _get_group_name(stage_name: str) -> str:
    """Return the name that `--until` takes: `evaluate` for `evaluate@random-0` and for `evaluate_base`."""
    return "evaluate" if stage_name == "evaluate_base" else stage_name.partition("@")[0]
