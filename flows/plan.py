"""Which stages a run covers and which of them are stale. This needs no server and no stage process."""

import logging
from dataclasses import dataclass

from stepsift.flows.worker import parse_stage_command
from stepsift.lineage.recovery import recover_workspace
from stepsift.lineage.stage_outputs import check_stage_outputs
from stepsift.settings import Settings
from stepsift.utils.storage import compute_digest, read_json
from stepsift.workspace.graph import Graph, Stage
from stepsift.workspace.paths import Workspace
from stepsift.workspace.pipeline import migrate_pipeline

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    workspace: Workspace
    settings: Settings
    until: str | None
    graph: Graph
    stages: list[Stage]
    expected_stages: list[str]
    """The stages that are stale, or downstream of a stale one. Some may turn out to be up to date."""
    needs_extra_report: bool
    """Whether the flow must write the report itself, because the run stops between select and report."""

    @property
    def is_idle(self) -> bool:
        return not (self.expected_stages or self.needs_extra_report)

    def list_outputs(self) -> list[str]:
        """List the paths that DVC stores for the run's stages."""
        return [path for stage in self.stages for path in stage.outputs]

    def list_expected_tasks(self) -> list[str]:
        """List the modules of `tasks/` that the run may call, in order."""
        commands = [
            parse_stage_command(stage.commands) for stage in self.stages if stage.name in self.expected_stages
        ]
        names = [command[0] for command in commands if command] + ["report"] * self.needs_extra_report
        return list(dict.fromkeys(names))


def create_plan(workspace: Workspace, until: str | None) -> Plan:
    """Repair and migrate the workspace, and find its stale stages. The caller holds its lock, in its root."""
    settings = workspace.load_settings()
    recover_workspace(workspace)
    check_stage_outputs(workspace, settings)
    migrate_pipeline(workspace)
    graph = Graph(workspace)
    stages = graph.list_stages(until)
    names = {stage.name for stage in stages if parse_stage_command(stage.commands)}

    expected: list[str] = []
    for stage in stages:
        if stage.name != "fingerprint" and (
            set(stage.upstream) & set(expected) or graph.is_stale(stage.name)
        ):
            expected.append(stage.name)
    has_fingerprint = any(stage.name == "fingerprint" for stage in stages)
    if has_fingerprint and not expected and not _are_fingerprints_current(workspace, settings):
        expected = [stage.name for stage in stages]

    needs_extra_report = (
        "select" in names
        and not any(stage.name == "report" for stage in stages)
        and (bool(expected) or not workspace.artifacts.metrics.exists())
    )
    return Plan(workspace, settings, until, graph, stages, expected, needs_extra_report)


def _are_fingerprints_current(workspace: Workspace, settings: Settings) -> bool:
    from stepsift.tasks.fingerprint import compute_fingerprints

    try:
        expected = compute_fingerprints(settings, workspace.artifacts)
        actual = {stage: read_json(workspace.fingerprints / f"{stage}.json") for stage in expected}
    except Exception as error:  # The fingerprint stage fails in the same way, with retries and a record.
        logger.debug(f"Cannot compare the fingerprints: {error!r}")
        return False
    return compute_digest(actual) == compute_digest(expected)
