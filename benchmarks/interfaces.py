"""Time the commands through the command line, Python and the flow, on generated pools.

    python -m benchmarks.interfaces --overhead
    python -m benchmarks.interfaces --questions 30 300

`--overhead` compares a first and an idle `run --until select` with `score`, on 120 traces and a tiny model.
`--questions` times every command. With neither, it times start-up: `--help`, and scoring ten traces against
importing transformers and loading the model.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from stepsift.demo.generate import write_demo
from stepsift.modeling.loading import resolve_model
from tests.support import SMOLLM, STEPSIFT, save_tiny_llama

CANDIDATES_PER_QUESTION = 4


def time_command(command, directory):
    start_time = time.perf_counter()
    subprocess.run(list(map(str, command)), cwd=directory, check=True, capture_output=True)
    return time.perf_counter() - start_time


def get_child_cpu_seconds():
    times = os.times()
    return times.children_user + times.children_system


def build_python_command(code):
    return [sys.executable, "-c", code]


def build_command(line, model):
    return [STEPSIFT, *(word.replace("MODEL", str(model)) for word in line.split())]


def measure_overhead(directory, repeats):
    """The commands alternate, after one untimed round that fills the bytecode and database caches."""
    model = save_tiny_llama(directory / "model")
    write_demo(directory, questions=120 // CANDIDATES_PER_QUESTION)
    wall_seconds, cpu_seconds = defaultdict(list), defaultdict(list)
    for index in range(repeats + 1):
        init = "--pool pool.jsonl --model MODEL --benchmark test.jsonl"
        time_command(build_command(f"init plain-{index} {init} --set warmup.ratio=0", model), directory)
        time_command(build_command(f"init default-{index} {init}", model), directory)
        lines = {
            "score": f"score pool.jsonl --model MODEL --out scores-{index}",
            "first run, without the warm-up": f"run plain-{index} --until select",
            "first run": f"run default-{index} --until select",
            "idle run": f"run default-{index} --until select",
        }
        for label, line in lines.items():
            cpu_start = get_child_cpu_seconds()
            wall_seconds[label].append(time_command(build_command(line, model), directory))
            cpu_seconds[label].append(get_child_cpu_seconds() - cpu_start)
    print(f"| Median of {repeats} | Wall s | Against score | CPU s |\n|---|---|---|---|")
    medians = {label: statistics.median(values[1:]) for label, values in wall_seconds.items()}
    for label, wall in medians.items():
        cpu = statistics.median(cpu_seconds[label][1:])
        print(f"| {label} | {wall:.1f} | {wall / medians['score']:.2f}× | {cpu:.1f} |")


def measure_start_up(model, directory):
    write_demo(directory, questions=3)
    lines = (directory / "pool.jsonl").read_bytes().splitlines(keepends=True)
    (directory / "ten.jsonl").write_bytes(b"".join(lines[:10]))
    load = f"import transformers; transformers.AutoModelForCausalLM.from_pretrained({model!r})"
    timings = [
        (
            time_command([STEPSIFT, "--help"], directory),
            time_command(build_python_command(load), directory),
            time_command(build_command(f"score ten.jsonl --model MODEL --out {attempt}", model), directory),
        )
        for attempt in range(3)
    ]
    help_seconds, load_seconds, score_seconds = map(min, zip(*timings, strict=True))
    print(f"Best of three: --help {help_seconds:.2f} s; import and load {load_seconds:.1f} s; ", end="")
    print(f"score ten traces {score_seconds:.1f} s ({score_seconds / load_seconds:.2f}×)\n", flush=True)


def measure_commands(model, directory, question_counts):
    commands = {
        "inspect": "inspect pool.jsonl --model MODEL",
        "score": "score pool.jsonl --model MODEL --out scores",
        "score, from Python": f"import stepsift; stepsift.score('pool.jsonl', {model!r})",
        "score, nothing new": "score pool.jsonl --model MODEL --out scores",
        "select": "select scores --out subset.jsonl",
        "select, from Python": "import stepsift; stepsift.select('scores')",
        "explain": "explain scores pool.jsonl:1",
        "report": "report scores",
        "init": "init ws --pool pool.jsonl --model MODEL --benchmark test.jsonl --set warmup.ratio=0",
        "run to select, no warm-up": "run ws --until select",
        "run, nothing new": "run ws --until select",
        "run, another ratio": "run ws --until select --set select.ratio=0.1",
        "runs": "runs ws",
        "diff": "diff ws previous latest",
        "restore": "restore ws previous --out restored",
        "verify": "verify ws latest",
        "clean": "clean ws",
    }
    for count in question_counts:
        write_demo(directory / f"pool-{count}", questions=count)
    header = " | ".join(f"{CANDIDATES_PER_QUESTION * count:,} traces" for count in question_counts)
    print(f"| Seconds | {header} |\n|---|{'---|' * len(question_counts)}")
    for label, text in commands.items():
        command = build_python_command(text) if text.startswith("import ") else build_command(text, model)
        cells = [f"{time_command(command, directory / f'pool-{count}'):.1f}" for count in question_counts]
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--questions", type=int, nargs="*", default=[], help="each has four traces")
    parser.add_argument("--overhead", action="store_true")
    parser.add_argument("--repeats", type=int, default=3, help="rounds of --overhead")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.overhead:
            measure_overhead(Path(name), options.repeats)
            return
        model = str(resolve_model(options.model).resolve())
        measure_start_up(model, Path(name))
        if options.questions:
            measure_commands(model, Path(name), options.questions)


if __name__ == "__main__":
    main()
