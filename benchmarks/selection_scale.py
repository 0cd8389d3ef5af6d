"""Time and memory of selection on large generated pools.

    python -m benchmarks.selection_scale --traces 100000 1000000

One part of 20,000 generated traces is ingested and has its features extracted. The pool is copies of that part with
new ids, random embeddings and a reward column. Each measurement runs in a fresh process, with its start-up.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.support import print_table, read_rows
from stepsift.artifacts import Artifacts
from stepsift.methods.scores import FEATURES_FILE, compute_pool_scores, get_scoring_settings
from stepsift.settings import Settings
from stepsift.utils.storage import list_parts, read_table, write_json, write_table

PART_SIZE, EMBEDDING_SIZE = 20_000, 128
STEPSIFT = str(Path(sys.executable).with_name("stepsift"))


def score_template(directory: Path) -> Artifacts:
    """Run `stepsift score`, without a forward pass, on one part."""
    options = ["--questions", str(PART_SIZE // 4), "--student"]
    subprocess.run([sys.executable, "-m", "stepsift.demo", directory, *options], check=True)
    random, pool_path = np.random.default_rng(0), directory / "pool.jsonl"
    rows = [
        row | {"reward": random.random(), "difficulty": int(random.integers(5))}
        for row in read_rows(pool_path)
    ]
    pool_path.write_bytes(b"\n".join(map(orjson.dumps, rows)))
    options = ["--model", directory / "model", "--out", directory / "scores", "--set", "score.engine=none"]
    subprocess.run([STEPSIFT, "score", pool_path, *options], check=True)
    return Artifacts.from_score_directory(directory / "scores")


def grow_pool(artifacts: Artifacts, traces: pa.Table, features: pa.Table, part_count: int) -> None:
    """Replace the pool with `part_count` copies of one part."""
    for path in (*list_parts(artifacts.traces), *list_parts(artifacts.signals)):
        path.unlink()
    random = np.random.default_rng(0)
    for index in range(part_count):
        for table, directory in ((traces, artifacts.traces), (features, artifacts.cache / "features")):
            for name in ("id", "question_id"):
                values = pc.utf8_replace_slice(table[name], 28, 32, f"{index:04}")
                table = table.set_column(table.column_names.index(name), name, values)
            write_table(table, directory / f"{index:04}.parquet")
        embeddings = random.standard_normal(len(traces) * EMBEDDING_SIZE, np.float32)
        signals = {
            "high_entropy_sum": np.ones(len(traces), np.float32),
            "embedding": pa.ListArray.from_arrays(np.arange(len(traces) + 1) * EMBEDDING_SIZE, embeddings),
        }
        write_table(pa.table(signals), artifacts.signals / f"{index:04}.parquet")


def score_across_pool(directory: str) -> None:
    """The part of debias that depends on the whole pool: votes, consensus, topics and `sift`."""
    artifacts = Artifacts.from_score_directory(Path(directory))
    features = list(map(read_table, list_parts(artifacts.cache / "features")))
    scores, fits = compute_pool_scores(features, Settings(), artifacts)
    write_table(pa.Table.from_pandas(scores, preserve_index=False), artifacts.scores)
    write_json({"settings": get_scoring_settings(Settings()), "fits": fits}, artifacts.fit)


def measure_command(command: list) -> str:
    started = time.monotonic()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise SystemExit(f"{command} failed.")
    return f"{time.monotonic() - started:.1f} s, {usage.ru_maxrss / 1e6:.1f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--traces", nargs="+", type=int, default=[100_000, 1_000_000])
    results = {}
    with TemporaryDirectory() as directory:
        artifacts = score_template(Path(directory))
        traces = read_table(artifacts.traces)
        features = pa.concat_tables(map(read_table, artifacts.cache.glob(f"debias/*/{FEATURES_FILE}")))
        select = [STEPSIFT, "select", artifacts.root, "--out", Path(directory) / "subset.jsonl"]
        script = f"from {__spec__.name} import score_across_pool; score_across_pool({str(artifacts.root)!r})"
        commands = {
            "Votes, consensus and topics": [sys.executable, "-c", script],
            "`select`, default": select,
            "`--by`, `--where`": [
                *select,
                "--by",
                "reward",
                "--where",
                "correct and difficulty >= 3",
                "--count",
                "1000",
            ],
        }
        for trace_count in parser.parse_args().traces:
            grow_pool(artifacts, traces, features, trace_count // PART_SIZE)
            results[f"{trace_count:,}"] = {
                name: measure_command(command) for name, command in commands.items()
            }
    print_table("Traces", results)


if __name__ == "__main__":
    main()
