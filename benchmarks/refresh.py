"""Measure the cost of a refresh after a generated pool grows by 5%, against the first run. Both stop at select.

    python benchmarks/refresh.py --traces 10000

The same refresh is then run in a new directory filled from a DVC remote. Times are whole `stepsift run` commands,
with Prefect's start-up, MLflow and the push. Disk is the workspace's, with a linked file counted once.
"""

import argparse
import json
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from stepsift.demo.generate import write_demo
from stepsift.settings import Settings

CANDIDATES_PER_QUESTION = 4


def run_program(*arguments: object, cwd: Path | None = None) -> str:
    command = [str(Path(sys.executable).with_name(str(arguments[0]))), *map(str, arguments[1:])]
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def measure_disk_usage(directory: Path) -> int:
    return sum(
        {
            (stat := path.stat()).st_ino: stat.st_size for path in directory.rglob("*") if path.is_file()
        }.values()
    )


def measure_refresh(workspace: Path) -> dict:
    size, start_time = measure_disk_usage(workspace), time.monotonic()
    run_program("stepsift", "run", workspace, "--until", "select")
    cost = {"seconds": time.monotonic() - start_time, "bytes": measure_disk_usage(workspace) - size}
    return json.loads(run_program("stepsift", "runs", workspace, "--json"))[0] | cost


def read_signals(workspace: Path) -> set[str]:
    table = pd.read_parquet(workspace / "artifacts" / "signals.parquet")
    return set(table.to_json(orient="records", lines=True, double_precision=15).splitlines())


def read_subset_lines(workspace: Path) -> Counter[str]:
    return Counter((workspace / "artifacts" / "subset.jsonl").read_text(encoding="utf-8").splitlines())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--traces", type=int, default=10_000)
    parser.add_argument("--model", default=Settings().model.name)
    parser.add_argument(
        "--append", action="store_true", help="add the rows to the first file, not in a new one"
    )
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    with TemporaryDirectory() as name:
        directory = Path(name)
        pool, workspace, clone = directory / "pool", directory / "workspace", directory / "clone"
        trace_count = round(options.traces * 1.05)
        write_demo(directory, questions=-(-trace_count // CANDIDATES_PER_QUESTION))
        rows = (directory / "pool.jsonl").read_text(encoding="utf-8").splitlines(keepends=True)
        pool.mkdir()
        (pool / "week-1.jsonl").write_text("".join(rows[: options.traces]), encoding="utf-8")
        inputs = ("--pool", pool, "--benchmark", directory / "test.jsonl", "--model", options.model)
        run_program(
            "stepsift", "init", workspace, *inputs, *(f"--set={override}" for override in options.set)
        )
        run_program("dvc", "remote", "add", "--default", "team", directory / "remote", cwd=workspace)
        first = measure_refresh(workspace)
        old_signals, old_subset = read_signals(workspace), read_subset_lines(workspace)
        run_program("stepsift", "clone", directory / "remote", clone)

        with (pool / f"week-{1 if options.append else 2}.jsonl").open("a", encoding="utf-8") as file:
            file.writelines(rows[options.traces : trace_count])
        runs = {
            "First run": first,
            "Refresh": measure_refresh(workspace),
            "Refresh from the remote": measure_refresh(clone),
        }
        runs["Nothing new"] = measure_refresh(workspace)
        print(
            "| Run | Scored | Reused | Seconds | Of first | MB added | Of first |\n|---|---|---|---|---|---|---|"
        )
        for title, run in runs.items():
            print(
                f"| {title} | {run['traces_scored']:,} | {run['traces_reused']:,} "
                f"| {run['seconds']:.1f} | {run['seconds'] / first['seconds']:.1%} "
                f"| {run['bytes'] / 1e6:.1f} | {run['bytes'] / first['bytes']:.1%} |"
            )
        changes = json.loads(
            run_program("stepsift", "diff", workspace, first["id"], runs["Refresh"]["id"], "--json")
        )
        reasons = Counter(f"{trace['change']} as {trace['reason']}" for trace in changes["traces"])
        changed_line_count = (read_subset_lines(workspace) - old_subset).total() + (
            old_subset - read_subset_lines(workspace)
        ).total()
        unchanged_counts = [len(old_signals & read_signals(path)) for path in (workspace, clone)]
        print(
            f"\nOf {len(old_signals):,} old signals, {unchanged_counts[0]:,} are unchanged, "
            f"and {unchanged_counts[1]:,} from the remote."
        )
        print(
            f"{changed_line_count:,} lines of the subset changed. diff explains {reasons.total():,}: {dict(reasons)}."
        )


if __name__ == "__main__":
    main()
