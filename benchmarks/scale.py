"""Time and peak memory of the stages around the scorer, on generated pools of growing size.

    python benchmarks/scale.py --short 100000 1000000 --long 50000

No model runs: seeded random signals replace its output. Each stage is a process of its own, as in a run,
so times include start-up. Memory is the peak resident size of a stage and its child processes together.
"""

import argparse
import contextlib
import multiprocessing
import resource
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import numpy as np
import orjson
import psutil
import pyarrow as pa
import pyarrow.compute as pc

from stepsift import schemas
from stepsift.artifacts import Artifacts
from stepsift.modeling.loading import resolve_model
from stepsift.settings import Settings
from stepsift.settings.file import override_settings
from stepsift.utils.storage import list_parts, read_table, write_table

CANDIDATES = 4
BENCHMARK_QUESTIONS = 1000
TOKENIZER_BATCH_CHARACTERS = 1_000_000
NAMES = ("Ada", "Bilal", "Chen", "Dara", "Emil", "Farah", "Goran", "Hana", "Ines", "Jomo", "Kiri", "Lena")
OBJECTS = ("apples", "stamps", "marbles", "tickets", "bolts", "books", "shells", "tiles", "coins", "seeds")
OPENINGS = ("First,", "Then", "Next,", "After that,", "Wait, let me check:", "So", "Now", "Hmm, and")

Stage = Callable[[Settings, Artifacts], object]


def generate_question(random: Random) -> str:
    first, second = random.sample(NAMES, 2)
    noun = random.choice(OBJECTS)
    a, b, c, d = (random.randrange(2, 1000) for _ in range(4))
    return (
        f"{first} has {a} {noun} and buys {b} more at the market every week. {second} starts with {c} {noun} "
        f"and gives {d} of them to a neighbour. How many {noun} do they have together at the end of the month?"
    )


def generate_response(random: Random, steps: int) -> str:
    total, lines = random.randrange(1000), []
    for _ in range(steps):
        increment = random.randrange(2, 500)
        lines.append(
            f"{random.choice(OPENINGS)} {random.choice(NAMES)} adds {increment} {random.choice(OBJECTS)} to the count "
            f"so far, which gives {total} + {increment} = {total + increment} of them in all."
        )
        total += increment
    return "\n\n".join([*lines, f"The answer is \\boxed{{{total}}}."])


def write_pool(directory: Path, trace_count: int, steps: int) -> None:
    random = Random(0)
    with (directory / "test.jsonl").open("wb") as file:
        for _ in range(BENCHMARK_QUESTIONS):
            file.write(orjson.dumps({"question": generate_question(random), "answer": "1"}) + b"\n")
    with (directory / "pool.jsonl").open("wb") as file:
        for index in range(trace_count):
            if index % CANDIDATES == 0:
                question = generate_question(random)
            text = generate_response(random, random.randint(steps // 2, steps * 3 // 2))
            row = {"question": question, "response": text, "teacher": f"teacher-{index % CANDIDATES}"}
            row |= {"reward": index * 7919 % 1000 / 1000, "level": index % 5}
            file.write(orjson.dumps(row) + b"\n")


def iterate_text_batches(settings: Settings) -> Iterator[list[str]]:
    batch, size = [], 0
    with Path(settings.pool.paths[0]).open("rb") as file:
        for row in map(orjson.loads, file):
            batch.append(f"{row['question']}\n{row['response']}")
            if (size := size + len(batch[-1])) >= TOKENIZER_BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
    yield batch


def time_tokenizer(settings: Settings, artifacts: Artifacts) -> None:
    """Time the tokenizer's own batch call, on all cores. Loading it and reading the text are not timed."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(resolve_model(settings.model.name) / "tokenizer.json"))
    wall = cpu = 0.0
    for batch in iterate_text_batches(settings):
        wall, cpu = wall - time.perf_counter(), cpu - time.process_time()
        tokenizer.encode_batch(batch, add_special_tokens=False)
        wall, cpu = wall + time.perf_counter(), cpu + time.process_time()
    (artifacts.root / "tokenizer.json").write_bytes(orjson.dumps([wall, cpu]))


def generate_signals(settings: Settings, artifacts: Artifacts) -> None:
    random = np.random.default_rng(0)
    for part in list_parts(artifacts.spans):
        spans = read_table(part, ["key", "token_start", "token_end"]).combine_chunks()
        offsets = spans["token_end"].chunk(0).offsets.to_numpy()
        lengths = pc.subtract(
            pc.list_flatten(spans["token_end"]), pc.list_flatten(spans["token_start"])
        ).to_numpy()
        logp = -random.gamma(4, 0.25, len(lengths))
        a_ans, a_hist = random.uniform(-0.2, 0.6, (2, len(lengths)))
        a_ans[offsets[1:] - 1] = a_hist[offsets[1:] - 1] = a_hist[offsets[:-1]] = np.nan
        opening = -random.gamma(2, 1, (len(lengths), schemas.OPENING_TOKENS))
        opening[np.arange(schemas.OPENING_TOKENS) >= lengths[:, None]] = np.nan
        by_segment = {"logp_sum": logp * lengths, "logp_min": logp * 5, "entropy_sum": -logp * lengths}
        columns = {
            name: pa.ListArray.from_arrays(
                offsets * (values.size // len(lengths)), values.ravel().astype("f4")
            )
            for name, values in (
                by_segment | {"a_ans": a_ans, "a_hist": a_hist, "opening_logp": opening}
            ).items()
        }
        columns |= {"key": spans["key"], "end_logp": -random.gamma(1, 1, len(spans)).astype("f4")}
        arrays = [columns.get(field.name, pa.nulls(len(spans), field.type)) for field in schemas.SIGNALS]
        write_table(pa.table(arrays, schema=schemas.SIGNALS), artifacts.signals / part.name)


def ingest(settings: Settings, artifacts: Artifacts) -> None:
    from stepsift.tasks.ingest import run_ingest

    run_ingest(settings, artifacts)


def validate(settings: Settings, artifacts: Artifacts) -> None:
    from stepsift.tasks.validate import run_validate

    run_validate(settings, artifacts)


def debias(settings: Settings, artifacts: Artifacts) -> None:
    from stepsift.tasks.debias import run_debias

    run_debias(settings, artifacts)


def select(settings: Settings, artifacts: Artifacts) -> None:
    from stepsift.tasks.select import run_select

    run_select(settings, artifacts)


def reselect(settings: Settings, artifacts: Artifacts) -> None:
    """Do what `stepsift select` does with another method."""
    from stepsift.data.export.subset import write_subset
    from stepsift.methods.subset import build_selection

    selection = build_selection(override_settings(settings, {"select.method": "grace"}), artifacts)
    write_subset(artifacts, selection["id"][selection["selected"]].tolist(), artifacts.root / "again.jsonl")


def read_columns(settings: Settings, artifacts: Artifacts) -> None:
    """Read the records' own columns, as `select --by` and `--where` do."""
    from stepsift.data.record_columns import list_record_columns, read_record_columns

    list_record_columns(artifacts)
    read_record_columns(artifacts, ["reward", "level"])


def measure_stage(stage: Stage, settings: Settings, artifacts: Artifacts) -> tuple[float, float, float]:
    """Return wall seconds, CPU seconds and peak gigabytes."""
    cpu_before, started, peak = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter(), 0
    process = multiprocessing.get_context("spawn").Process(target=stage, args=(settings, artifacts))
    process.start()
    root_process = psutil.Process(process.pid)
    while process.is_alive():
        with contextlib.suppress(psutil.Error):
            peak = max(
                peak,
                sum(
                    item.memory_info().rss for item in [root_process, *root_process.children(recursive=True)]
                ),
            )
        process.join(0.1)
    if process.exitcode:
        raise SystemExit(f"{stage.__name__} failed.")
    cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_before
    return time.perf_counter() - started, cpu, peak / 1e9


def benchmark_pool(trace_count: int, steps: int, model: str, scratch: Path | None) -> str:
    with TemporaryDirectory(dir=scratch) as name:
        directory = Path(name)
        write_pool(directory, trace_count, steps)
        paths = {
            "pool.paths": [str(directory / "pool.jsonl")],
            "evaluate.benchmarks": [str(directory / "test.jsonl")],
        }
        settings, artifacts = (
            override_settings(Settings(), {"model.name": model, **paths}),
            Artifacts.from_score_directory(directory),
        )
        stages = (
            time_tokenizer,
            ingest,
            validate,
            generate_signals,
            debias,
            select,
            reselect,
            read_columns,
        )
        results = {stage: measure_stage(stage, settings, artifacts) for stage in stages}
        tokenizer = orjson.loads((directory / "tokenizer.json").read_bytes())
        valid = len(read_table(artifacts.scores, ["id"]))
    ratios = [(results[ingest][clock] + results[validate][clock]) / tokenizer[clock] for clock in (0, 1)]
    timings = [results[stage] for stage in (ingest, validate, debias, select, reselect, read_columns)]
    cells = [
        f"{trace_count:,}",
        f"{valid:,}",
        str(steps),
        *(f"{wall:.1f} s, {peak:.2f} GB" for wall, _, peak in timings),
    ]
    return f"| {' | '.join(cells)} | {tokenizer[0]:.1f} s | {ratios[0]:.2f}× | {ratios[1]:.2f}× |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--short", type=int, nargs="*", default=[100_000, 1_000_000], help="traces of about 4 steps"
    )
    parser.add_argument("--long", type=int, nargs="*", default=[50_000], help="traces of about 100 steps")
    parser.add_argument("--model", default=Settings().model.name, help="only its tokenizer is used")
    parser.add_argument(
        "--scratch", type=Path, help="directory for the generated files; 3 GB at the default sizes"
    )
    options = parser.parse_args()
    model = str(resolve_model(options.model))
    header = [
        "Generated traces",
        "Valid",
        "Steps a trace",
        "Ingest",
        "Validate",
        "Debias",
        "Select",
        "Select again",
        "Two user columns",
    ]
    header += ["Tokenizer alone", "Ingest + validate, against it", "The same in CPU time"]
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for sizes, steps in ((options.short, 4), (options.long, 100)):
        for trace_count in sizes:
            print(benchmark_pool(trace_count, steps, model, options.scratch), flush=True)


if __name__ == "__main__":
    main()
