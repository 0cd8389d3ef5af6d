"""Per-question results from an external harness, such as lm-evaluation-harness."""

import json
import logging
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from stepsift.errors import StepsiftError
from stepsift.evaluation.commands import start_command
from stepsift.settings.evaluation import EvaluateSettings

logger = logging.getLogger(__name__)

_LM_EVAL_SAMPLES = re.compile(r"samples_(.+)_\d{4}-\d\d-\d\dT[\d.-]+")


class HarnessResult(NamedTuple):
    id: str
    """Identifies the question, so that the results of two models can be paired."""
    correct: bool
    question: str = ""
    gold: str | None = None
    text: str = ""
    answer: str | None = None
    finished: bool = True


def run_harness(
    settings: EvaluateSettings, model_directory: Path, seed: int
) -> dict[str, list[HarnessResult]]:
    """Run `settings.harness_command`, and return the results of each of its benchmarks."""
    assert settings.harness_command is not None
    logger.info("Running evaluate.harness_command.")
    with tempfile.TemporaryDirectory() as output_directory:
        values = {"model": model_directory.resolve(), "output": output_directory, "seed": seed}
        with start_command("evaluate.harness_command", settings.harness_command, **values) as command:
            if exit_status := command.process.wait():
                raise StepsiftError(
                    f"evaluate.harness_command exited with status {exit_status}. Its output ended with:\n"
                    f"{command.read_log_tail()}"
                )
        return read_harness_results(Path(output_directory), settings.harness_metric)


def read_harness_results(directory: Path, metric: str | None = None) -> dict[str, list[HarnessResult]]:
    """Read every JSONL file under `directory`, and return each benchmark's results in the order of their ids.

    Args:
        metric: The `METRIC` or `METRIC,FILTER` to read from lm-evaluation-harness's samples.
    """
    groups = _read_task_groups(directory)
    results: defaultdict[str, list[HarnessResult]] = defaultdict(list)
    for path in sorted(directory.rglob("*.jsonl")):
        try:
            with path.open(encoding="utf-8-sig") as lines:
                rows = [json.loads(line) for line in lines if line.strip()]
            if samples := _LM_EVAL_SAMPLES.fullmatch(path.stem):
                results[groups.get(samples[1], samples[1])] += _parse_lm_eval_samples(
                    rows, samples[1], metric
                )
            else:
                results[path.stem] += map(_parse_result, rows)
        except (KeyError, TypeError, ValueError) as error:
            reason = f"a row has no field {error}" if isinstance(error, KeyError) else error
            raise StepsiftError(
                f"Cannot read {path.name}, from evaluate.harness_command: {reason}."
            ) from error
    if not any(results.values()):
        raise StepsiftError(
            "evaluate.harness_command wrote no per-question results to {output}. lm_eval needs --log_samples."
        )
    for name, benchmark in results.items():
        if len({result.id for result in benchmark}) < len(benchmark):
            raise StepsiftError(f"evaluate.harness_command gave a question of {name} more than one result.")
    return {
        name: sorted(benchmark, key=lambda row: row.id) for name, benchmark in results.items() if benchmark
    }


def _parse_result(row: dict[str, Any]) -> HarnessResult:
    texts: dict[str, Any] = {
        name: str(row[name]) for name in ("question", "gold", "text", "answer") if row.get(name) is not None
    }
    finished = _parse_flag(row, "finished") if "finished" in row else True
    return HarnessResult(str(row["id"]), _parse_flag(row, "correct"), finished=finished, **texts)


def _parse_flag(row: dict[str, Any], name: str) -> bool:
    if row[name] not in (0, 1):
        raise ValueError(f"{name} is {str(row[name])[:40]}, but must be 0 or 1 for each question")
    return bool(row[name])


def _parse_lm_eval_samples(
    rows: list[dict[str, Any]], task: str, metric: str | None
) -> Iterator[HarnessResult]:
    """Parse `--log_samples` output, which has a row for each question and filter."""
    metric_name, _, filter_name = (metric or "").partition(",")
    filters = list(dict.fromkeys(row["filter"] for row in rows))
    if filter_name and filter_name not in filters:
        raise ValueError(f"evaluate.harness_metric names the filter {filter_name}, but {task} has {filters}")
    for row in rows:
        if row["filter"] != (filter_name or filters[0]):
            continue
        if metric_name and metric_name not in row["metrics"]:
            raise ValueError(f"evaluate.harness_metric is {metric_name}, but {task} has {row['metrics']}")
        # A multiple-choice task has log-likelihoods in the place of a generation.
        is_generated = isinstance(row["resps"][0][0], str)
        yield HarnessResult(
            id=f"{task}/{row['doc_id']:09}/{row['doc_hash']}",
            correct=_parse_flag(row, metric_name or row["metrics"][0]),
            question=str(row["arguments"]["gen_args_0"]["arg_0"]),
            gold=row["target"],
            text=row["resps"][0][0] if is_generated else "",
            answer=str(row["filtered_resps"][0]) if is_generated else None,
        )


def _read_task_groups(directory: Path) -> dict[str, str]:
    """Return the outermost group of each lm-evaluation-harness task, so that MMLU is one benchmark."""
    parents = {
        member: group
        for path in directory.rglob("results_*.json")
        for group, members in json.loads(path.read_bytes()).get("group_subtasks", {}).items()
        for member in members
    }

    def find_root(name: str) -> str:
        return find_root(parents[name]) if parents.get(name, name) != name else name

    return {task: find_root(task) for task in parents}
