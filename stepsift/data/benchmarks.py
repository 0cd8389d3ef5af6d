"""Benchmark files as they are published, and questions held out of a pool."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from stepsift.artifacts import Artifacts
from stepsift.data.benchmark_rows import read_benchmark_rows
from stepsift.data.parsing import parse_pool
from stepsift.data.values import dump_json
from stepsift.errors import StepsiftError
from stepsift.grading.grader import Grader
from stepsift.grading.traces import grade_traces
from stepsift.prompt import Prompt
from stepsift.settings import Settings
from stepsift.settings.pool import PoolSettings
from stepsift.utils.storage import atomic_write, compute_digest, link_file, read_table

HELD_OUT_FILE = "heldout.jsonl"


@dataclass(frozen=True)
class Problem:
    id: str
    """The digest of the prompt."""
    prompt: Prompt
    gold: str | None
    solution: str | None
    """A reference response, for the reference loss."""
    record: dict[str, Any] | None = None
    """The row as it was read, for a user's grader."""


def read_benchmark(
    path: str | Path, image_directory: Path, pool: PoolSettings | None = None
) -> list[Problem]:
    """Read one problem for each distinct prompt, and store the images in `image_directory`.

    Args:
        pool: Settings whose column names also apply to the benchmark, unless that is the hold-out.

    Raises:
        StepsiftError: The file has no questions, or a row cannot be read.
    """
    problems: dict[str, Problem] = {}
    responses: defaultdict[str, list[str]] = defaultdict(list)
    for row in read_benchmark_rows(path, image_directory, None if Path(path).name == HELD_OUT_FILE else pool):
        problems.setdefault(row.id, Problem(row.id, row.prompt, row.gold, row.solution, row.record))
        responses[row.id] += row.responses
    if not problems:
        raise StepsiftError(f"The benchmark {path} has no questions.")
    with Grader() as grader:
        for key, problem in problems.items():
            if responses[key] and not (problem.gold and problem.solution):
                gold, solution = _choose_reference(problem.prompt, problem.gold, responses[key], grader)
                problems[key] = replace(problem, gold=gold, solution=problem.solution or solution)
    return list(problems.values())


def _choose_reference(
    prompt: Prompt, gold: str | None, responses: Sequence[str], grader: Grader
) -> tuple[str | None, str | None]:
    """Return `gold`, or else the answer that wins the vote among `responses`, and a response that gives it."""
    if not responses:
        return gold, None
    count = len(responses)
    traces = pa.table({"prompt": [prompt.to_json()] * count, "response": responses, "gold": [gold] * count})
    grades = grade_traces(traces, grader).to_pydict()
    if gold is not None:
        matches = grades["matches_gold"]
        if True in matches:
            return gold, responses[matches.index(True)]
        return gold, responses[0] if grades["answer"] == [None] else None
    leaders = Counter(key for key in grades["answer_key"] if key is not None).most_common(2)
    if not leaders:
        return None, responses[0]
    if len(leaders) == 2 and leaders[0][1] == leaders[1][1]:
        return None, None
    index = grades["answer_key"].index(leaders[0][0])
    return grades["answer_key" if grades["answer_type"][index] == "choice" else "answer"][index], responses[
        index
    ]


def hold_out_questions(settings: Settings, artifacts: Artifacts, output_path: Path) -> int:
    """Write a seeded sample of the pool's questions as a benchmark file, and return their number."""
    parts = [(file, part) for file in parse_pool(settings.pool, artifacts.cache) for part in file.parts]
    question_ids = {key for _, part in parts for key in read_table(part, ["question_id"])[0].to_pylist()}
    if len(question_ids) < 2:
        raise StepsiftError(
            f"The pool has {len(question_ids)} readable questions, too few to hold some out. "
            "Check it with `stepsift inspect`, or give a benchmark with --benchmark."
        )
    requested_count = round(len(question_ids) * settings.pool.held_out_share)
    count = max(1, min(requested_count, settings.pool.max_held_out, len(question_ids) - 1))
    held_out_ids = heapq.nsmallest(count, question_ids, key=lambda key: compute_digest(settings.seed, key))
    traces: dict[str, list[dict[str, Any]]] = {key: [] for key in held_out_ids}
    for file, part in parts:
        table = read_table(part, ["id", "question_id", "prompt", "response", "gold", "truncated"])
        for trace in table.filter(pc.is_in(table["question_id"], pa.array(held_out_ids))).to_pylist():
            traces[trace["question_id"]].append({**trace, "image_directory": file.images})
    with (
        Grader() as grader,
        atomic_write(output_path) as temporary_path,
        temporary_path.open("w", encoding="utf-8") as lines,
    ):
        for candidates in traces.values():
            candidates.sort(key=lambda trace: trace["id"])
            lines.write(dump_json(_build_held_out_record(candidates, output_path, grader)) + "\n")
    return count


def _build_held_out_record(
    candidates: list[dict[str, Any]], output_path: Path, grader: Grader
) -> dict[str, Any]:
    """Build one question's row, and link its images into a directory beside `output_path`."""
    prompt = Prompt.from_json(candidates[0]["prompt"])
    given_gold = next((trace["gold"] for trace in candidates if trace["gold"]), None)
    responses = [trace["response"] for trace in candidates if not trace["truncated"]]
    gold, solution = _choose_reference(prompt, given_gold, responses, grader)
    for message in prompt.messages:
        for part in message["content"] if isinstance(message["content"], list) else ():
            if name := part.get("image"):
                part["image"] = f"{output_path.stem}_images/{name}"
                if not (image_path := output_path.parent / part["image"]).exists():
                    image_path.parent.mkdir(exist_ok=True)
                    link_file(candidates[0]["image_directory"] / name, image_path)
    tools = {"tools": prompt.tools} if prompt.tools else {}
    return {"prompt": prompt.messages, **tools, "answer": gold, "response": solution}
