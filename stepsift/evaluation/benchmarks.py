"""The questions that a model is evaluated on."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from stepsift.data.benchmarks import Problem, read_benchmark
from stepsift.errors import StepsiftError
from stepsift.evaluation.checks import digest_user_code
from stepsift.prompt import Prompt
from stepsift.settings import Settings
from stepsift.utils.storage import compute_digest

_COMPRESSION_SUFFIXES = (".gz", ".zst", ".xz", ".bz2")


@dataclass(frozen=True)
class Benchmark:
    name: str
    problems: list[Problem]
    grader_digest: str | None = None
    """Identifies the user's grader, if there is one."""

    @property
    def digest(self) -> str:
        """Equal for two evaluations exactly when their accuracies can be compared question by question."""
        digest = compute_digest([(problem.prompt.to_json(), problem.gold) for problem in self.problems])
        if self.grader_digest is None:
            return digest
        return compute_digest(digest, self.grader_digest, [problem.record for problem in self.problems])


def load_benchmarks(settings: Settings, image_directory: Path) -> list[Benchmark]:
    """Read `evaluate.benchmarks`, with `max_questions` and `instruction` applied."""
    options = settings.evaluate
    if not options.benchmarks and not options.harness_command:
        raise StepsiftError("There is nothing to evaluate on. Set evaluate.benchmarks to a list of files.")
    grader_digest = None
    if options.grader:
        grader_digest = compute_digest(options.grader.rpartition(":")[2], digest_user_code(settings))
    benchmarks = []
    for path, name in get_benchmark_names(options.benchmarks).items():
        problems = _sample_problems(
            read_benchmark(path, image_directory, settings.pool), options.max_questions
        )
        problems = [
            replace(problem, prompt=_append_instruction(problem.prompt, options.instruction))
            for problem in problems
        ]
        benchmarks.append(Benchmark(name, problems, grader_digest))
    return benchmarks


def get_benchmark_names(paths: list[str]) -> dict[str, str]:
    """Name each path after its file, prefixed with its directory where two files would share a name."""
    stems = {
        path: PurePath(PurePath(path).stem if path.endswith(_COMPRESSION_SUFFIXES) else path).stem
        for path in paths
    }
    stem_counts = Counter(stems.values())
    names: dict[str, str] = {}
    for position, (path, stem) in enumerate(stems.items(), 1):
        name = stem if stem_counts[stem] == 1 else f"{PurePath(path).parent.name}-{stem}".lstrip("-")
        names[path] = f"{name}-{position}" if name in names.values() else name
    return names


def _sample_problems(problems: list[Problem], size: int | None) -> list[Problem]:
    """Sample by the problems' digests, because published files are often sorted by topic or difficulty."""
    shuffled_indices = sorted(range(len(problems)), key=lambda index: problems[index].id)
    return [problems[index] for index in sorted(shuffled_indices[:size])]


def _append_instruction(prompt: Prompt, instruction: str) -> Prompt:
    if not instruction:
        return prompt
    *earlier_messages, last_message = prompt.messages
    text = f"\n\n{instruction}"
    suffix = text if isinstance(last_message["content"], str) else [{"type": "text", "text": text}]
    return Prompt(
        [*earlier_messages, last_message | {"content": last_message["content"] + suffix}], prompt.tools
    )
