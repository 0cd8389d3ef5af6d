"""One Prefect task for each stage, started as soon as its inputs and a device are ready."""

import logging
import time
from collections.abc import Mapping
from functools import partial
from queue import SimpleQueue

from prefect import get_run_logger, task
from prefect.artifacts import create_table_artifact
from prefect.cache_policies import NO_CACHE
from prefect.futures import PrefectFuture

from stepsift.errors import StepsiftError, TransientError
from stepsift.flows.plan import Plan
from stepsift.flows.worker import StageWorker, parse_stage_command
from stepsift.lineage.run_records import RunRecord
from stepsift.lineage.stage_outputs import remove_report
from stepsift.utils.manifest import iterate_files
from stepsift.workspace.devices import DeviceSlots, count_cpu_slots, list_visible_gpus
from stepsift.workspace.failures import describe_error
from stepsift.workspace.graph import Stage

logger = logging.getLogger(__name__)

RETRY_DELAYS_SECONDS = [2.0, 5.0, 10.0]

_stage_task = partial(
    task,
    cache_policy=NO_CACHE,
    retry_condition_fn=lambda task, run, state: isinstance(state.data, TransientError),
)


class Dispatcher:
    """Runs a plan's stages, and notes each outcome in the run's record."""

    def __init__(self, plan: Plan, worker: StageWorker, record: RunRecord) -> None:
        self._plan = plan
        self._worker = worker
        self._record = record
        self._slots = DeviceSlots(
            list_visible_gpus(), plan.settings.sft.processes, partial(count_cpu_slots, plan.settings)
        )
        self._futures: dict[str, PrefectFuture[str]] = {}
        self._completed: set[str] = set()
        self._is_stale: dict[str, bool] = {}
        self._is_memory_checked = False
        self._finished_names: SimpleQueue[str] = SimpleQueue()

    def run_stages(self) -> None:
        """Run every stage. After a failure, start no more, and raise it once the running stages have finished."""
        failed: list[PrefectFuture[str]] = []
        while len(self._completed) < len(self._plan.stages):
            if not failed:
                self._start_ready_stages()
            elif len(self._completed) + len(failed) == len(self._futures):
                failed[0].result()
            name = self._finished_names.get()
            self._slots.release(name)
            if self._futures[name].state.is_completed():
                self._completed.add(name)
            else:
                failed.append(self._futures[name])
        stages = self._record.stages
        self._record.stages = {stage.name: stages[stage.name] for stage in self._plan.stages}

    def write_extra_report(self) -> None:
        """Write the report of a run that stops before the report stage. DVC does not record it."""

        @_stage_task(name="report", task_run_name="report")
        def write_report() -> None:
            self._worker.run_stage(["report"], {}, get_run_logger().log)

        try:
            write_report.submit(wait_for=[self._futures["select"]]).result()
        except StepsiftError as error:
            raise StepsiftError(f"report failed: {error}") from error

    def _start_ready_stages(self) -> None:
        # A stage that needs the whole machine must not wait behind a later stage, such as evaluate_base.
        is_machine_reserved = False
        for stage in self._plan.stages:
            is_blocked = is_machine_reserved and stage.device is not None
            is_machine_reserved |= stage.device == "all" and stage.name not in self._completed
            if is_blocked or stage.name in self._futures or not self._completed.issuperset(stage.upstream):
                continue
            if stage.name not in self._is_stale:
                self._is_stale[stage.name] = self._plan.graph.is_stale(stage.name)
            device = stage.device if self._is_stale[stage.name] else None
            environment = self._slots.try_acquire(stage.name, device, self._get_arguments(stage) is not None)
            if environment is not None:
                self._submit(stage, environment)

    def _submit(self, stage: Stage, environment: Mapping[str, str]) -> None:
        @_stage_task(
            name=stage.name,
            task_run_name=stage.name,
            retries=len(RETRY_DELAYS_SECONDS),
            retry_delay_seconds=RETRY_DELAYS_SECONDS,
        )
        def run_stage() -> str:
            return self._update_stage(stage, environment)

        future = run_stage.submit(wait_for=[self._futures[name] for name in stage.upstream])
        self._futures[stage.name] = future
        future.add_done_callback(lambda _: self._finished_names.put(stage.name))

    def _update_stage(self, stage: Stage, environment: Mapping[str, str]) -> str:
        """Bring one stage up to date, and return `ran`, `restored` or `skipped`."""
        start_time, outcome = time.monotonic(), "failed"
        try:
            if self._is_stale[stage.name]:
                logger.info(f"{stage.name}: running")
                if self._get_arguments(stage) == ["select"]:
                    remove_report(self._plan.workspace)
                if self._get_arguments(stage) in (["warmup"], ["score"]):
                    self._check_memory(stage)
                outcome = self._plan.graph.reproduce(stage.name, partial(self._execute, stage, environment))
            else:
                outcome = "skipped"
        except Exception as error:
            error_type = TransientError if isinstance(error, TransientError) else StepsiftError
            raise error_type(f"{stage.name} failed: {describe_error(error)}") from None
        finally:
            seconds = round(time.monotonic() - start_time, 1)
            self._record.stages[stage.name] = {"outcome": outcome, "seconds": seconds}
        descriptions = {"ran": f"done in {seconds} s", "restored": "restored from an earlier run"}
        message = f"{stage.name}: {descriptions.get(outcome, 'up to date, skipped')}"
        logger.info(message)
        get_run_logger().info(message)
        if outcome != "skipped" and stage.outputs:
            self._create_outputs_artifact(stage)
        return outcome

    def _check_memory(self, stage: Stage) -> None:
        """Refuse a training that cannot fit, once, before hours of warm-up and scoring."""
        settings = self._plan.settings
        is_trained = {
            "warmup": stage.name == "warmup" and settings.score.runs_model and settings.warmup.ratio > 0,
            "sft": "sft" in self._plan.list_expected_tasks(),
        }
        sections = [section for section in is_trained if is_trained[section]]
        if sections and not self._is_memory_checked:
            self._worker.run_stage(["check_memory", "+".join(sections)], {}, get_run_logger().log)
            self._is_memory_checked = True

    def _execute(self, stage: Stage, environment: Mapping[str, str]) -> None:
        log = get_run_logger().log
        if arguments := self._get_arguments(stage):
            self._worker.run_stage(arguments, environment, log)
            return
        environment = {**environment, "DVC_ROOT": str(self._plan.workspace.root), "DVC_STAGE": stage.name}
        for command in stage.commands:
            self._worker.run_command(command, stage.working_directory, environment, log)

    def _get_arguments(self, stage: Stage) -> list[str] | None:
        """Return the arguments of `stepsift stage`, or None for a user's own stage."""
        is_in_root = stage.working_directory == self._plan.workspace.root
        return parse_stage_command(stage.commands) if is_in_root else None

    def _create_outputs_artifact(self, stage: Stage) -> None:
        rows = []
        for output in stage.outputs:
            sizes = [path.lstat().st_size for path in iterate_files(self._plan.workspace.root / output)]
            rows.append({"output": output, "files": len(sizes), "bytes": sum(sizes)})
        create_table_artifact(rows, description=f"Outputs of {stage.name}")
