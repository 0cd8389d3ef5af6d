"""Kill the pipeline with SIGKILL at seeded moments, and compare its final outputs with an undisturbed run's.

    python -m benchmarks.crashes --kills 50

The pool is generated and the model is tiny, with random weights. Each round creates a workspace and kills its run
several times on the way through the stages, so every rerun but the last is itself killed. The undisturbed run and
the kills during start-up and publishing start the workspace's own Prefect server. The other runs share one.
"""

import argparse
import json
import os
import subprocess
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import psutil

from stepsift.demo.generate import write_demo
from stepsift.flows.server import start_server
from stepsift.utils.subprocesses import ProcessGroup, is_alive
from stepsift.workspace.paths import Workspace
from tests.support import STEPSIFT, run_stepsift, save_tiny_llama

START_UP, PUBLISHING = "start-up", "publishing"
SURVIVOR_TIMEOUT_SECONDS = 10


class Victim(Enum):
    COMMAND = auto()
    ALL = auto()
    STAGES = auto()


@dataclass(frozen=True)
class Kill:
    stage: str
    delay: float
    """Seconds after the stage starts."""
    victim: Victim


@dataclass(frozen=True)
class KillResult:
    stage: str | None
    """The stage that had started last at the time of the kill. None if the run ended first."""
    survivor_count: int = 0
    lost_scoring_seconds: float = 0
    """The time since the score stage started or last saved a shard."""


def run_and_kill(
    workspace: Path,
    kill: Kill,
    later_stages: Sequence[str] = (),
    *arguments: str,
    environment: Mapping[str, str] | None = None,
) -> KillResult:
    """Kill a run in `kill.stage`, or in the first of `later_stages` if that stage is already up to date."""
    log_path = workspace.with_suffix(".log")
    with log_path.open("w") as log:
        command = [STEPSIFT, "run", workspace, *arguments]
        run = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=environment)

    def list_started_stages() -> list[str]:
        events = [line.split(": ") for line in log_path.read_text().splitlines()]
        is_publishing = any(event[0] == "report" and event[1] != "running" for event in events)
        started = [event[0] for event in events if event[-1] == "running"]
        return [START_UP, *started, *[PUBLISHING] * is_publishing]

    while run.poll() is None and {kill.stage, *later_stages}.isdisjoint(list_started_stages()):
        time.sleep(0.01)
    start_time = time.time()
    with suppress(psutil.TimeoutExpired):
        run.wait(kill.delay)
    if run.poll() is not None:
        assert run.returncode == 0, log_path.read_text()
        return KillResult(None)
    processes, stage = [run, *run.children(recursive=True)], list_started_stages()[-1]
    victims = processes if kill.victim is Victim.ALL else [run]
    if kill.victim is Victim.STAGES:
        with suppress(psutil.Error):
            workers = [child for child in run.children() if "stepsift.flows.worker" in child.cmdline()]
            victims = [child for worker in workers for child in worker.children()] or victims
    for process in victims:
        with suppress(psutil.Error):
            process.kill()
    save_times = [path.stat().st_mtime for path in workspace.glob(".stepsift/cache/signals/*/shards/[!.]*")]
    lost_seconds = time.time() - max([start_time, *save_times]) if stage == "score" else 0
    run.wait()
    deadline = time.monotonic() + SURVIVOR_TIMEOUT_SECONDS
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return KillResult(stage, sum(map(is_alive, processes)), lost_seconds)


def create_workspace(directory: Path, name: str) -> Path:
    overrides = (
        "evaluate.max_new_tokens=16",
        "sft.checkpoint_minutes=0.02",
        "study.arms=selected",
        "study.seeds=0",
    )
    run_stepsift(
        *(
            "init",
            directory / name,
            "--pool",
            directory / "pool.jsonl",
            "--benchmark",
            directory / "test.jsonl",
        ),
        *("--model", directory / "model", *(f"--set={override}" for override in overrides)),
    )
    return directory / name


def complete_run(workspace: Path) -> dict:
    """Run the workspace to the end, verify it, and return the run's record."""
    run_stepsift("run", workspace)
    run_stepsift("verify", workspace, "latest", "--sample", 0)
    record = json.loads(run_stepsift("runs", workspace, "--json").stdout)[0]
    assert record["mlflow_run_id"], "The run did not reach MLflow."
    return record


def plan_kills(seconds_by_stage: Mapping[str, float], count: int, random: Random) -> list[Kill]:
    """Every stage is killed once before any is killed twice. Scoring is killed three times as often."""
    stages = [*seconds_by_stage, "score", "score"]
    random.shuffle(stages)
    return [
        Kill(stage, random.uniform(0, seconds_by_stage[stage]), random.choice(list(Victim)))
        for stage in (stages[index % len(stages)] for index in range(count))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--questions", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with TemporaryDirectory() as name, ProcessGroup() as processes:
        directory = Path(name)
        write_demo(directory, questions=options.questions, test_questions=8)
        save_tiny_llama(directory / "model")
        reference = complete_run(create_workspace(directory, "undisturbed"))
        shared_server = os.environ | {"PREFECT_API_URL": start_server(Workspace(directory), processes, None)}
        stage_seconds = {stage: values["seconds"] for stage, values in reference["stages"].items()}
        seconds_by_stage = {START_UP: 6, **stage_seconds, PUBLISHING: 2}
        order = list(seconds_by_stage)
        kills = plan_kills(seconds_by_stage, options.kills, Random(options.seed))

        print(
            "| Round | Kills | Same subset | Other outputs that differ | Survivors | Most scoring lost (s) |"
        )
        print("|---|---|---|---|---|---|")
        kill_counts: Counter[str | None] = Counter()
        passed, round_number = True, 0
        rounds = [kills[index :: options.rounds] for index in range(options.rounds)]
        while rounds:
            round_number += 1
            workspace, results, missed = create_workspace(directory, f"round-{round_number}"), [], []
            for kill in sorted(rounds.pop(0), key=lambda kill: (order.index(kill.stage), kill.delay)):
                environment = None if kill.stage in (START_UP, PUBLISHING) else shared_server
                result = run_and_kill(
                    workspace, kill, order[order.index(kill.stage) :], environment=environment
                )
                if result.stage:
                    results.append(result)
                else:  # The run ended first, so the kill is repeated sooner in a later round.
                    missed.append(replace(kill, delay=kill.delay / 2))
            if missed:
                rounds = [*rounds[:-1], [*(rounds[-1] if rounds else ()), *missed]]
            record = complete_run(workspace)
            is_same_subset = record["subset"] == reference["subset"]
            differing = [path for path, md5 in reference["outputs"].items() if record["outputs"][path] != md5]
            survivor_count = sum(result.survivor_count for result in results)
            lost_seconds = max((result.lost_scoring_seconds for result in results), default=0)
            kill_counts.update(result.stage for result in results)
            passed &= is_same_subset and not survivor_count
            names = ", ".join(path.removeprefix("artifacts/") for path in differing) or "none"
            print(
                f"| {round_number} | {len(results)} | {'yes' if is_same_subset else 'NO'} | {names} "
                f"| {survivor_count} | {lost_seconds:.1f} |",
                flush=True,
            )
    print(f"\n{kill_counts.total()} kills: {', '.join(f'{stage} {kill_counts[stage]}' for stage in order)}.")
    raise SystemExit(0 if passed else 1)


if __name__ == "__main__":
    main()
