"""The filters that judge each trace independently of the others, so that their results can be cached by part."""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import pyarrow as pa

from stepsift.data.filters.decontamination import ContaminationIndex
from stepsift.errors import Rejection
from stepsift.prompt import Prompt
from stepsift.utils.code_version import compute_code_version
from stepsift.utils.storage import compute_digest


class TraceFilter(Protocol):
    columns: tuple[str, ...]
    """The columns of `schemas.TRACES` that `find_rejections` reads."""
    cache_key: str
    """A digest of everything but the traces that affects the result."""

    def find_rejections(self, traces: pa.Table) -> dict[int, Rejection]:
        """Return the rejection of each trace to leave out, by row index."""
        ...


class BenchmarkFilter:
    """Rejects the traces whose question is a copy of one of `prompts`, the questions of the benchmark `name`."""

    columns: tuple[str, ...] = ("prompt",)

    def __init__(self, name: str, prompts: Sequence[Prompt], is_held_out: bool) -> None:
        self._name = name
        self._prompts = prompts
        self._is_held_out = is_held_out
        code_version = compute_code_version("stepsift.data.filters.decontamination")
        self.cache_key = compute_digest(name, is_held_out, prompts, code_version)

    def find_rejections(self, traces: pa.Table) -> dict[int, Rejection]:
        prompts = traces["prompt"].to_pylist()
        rejections = {prompt: self._check_prompt(Prompt.from_json(prompt)) for prompt in set(prompts)}
        return {index: rejection for index, prompt in enumerate(prompts) if (rejection := rejections[prompt])}

    @cached_property
    def _index(self) -> ContaminationIndex:
        return ContaminationIndex(self._prompts, verbatim=self._is_held_out)

    def _check_prompt(self, prompt: Prompt) -> Rejection | None:
        if (index := self._index.find_copied_question(prompt)) is None:
            return None
        reason = "held_out" if self._is_held_out else "benchmark_overlap"
        return Rejection(reason, f"It matches question {index + 1} of {self._name}.")


class GoldFilter:
    """Rejects the traces whose answer is known not to match their gold."""

    columns: tuple[str, ...] = ("question_id", "prompt", "response", "gold", "truncated")

    def __init__(self) -> None:
        self.cache_key = compute_code_version("stepsift.grading.traces", libraries=("math-verify", "sympy"))

    def find_rejections(self, traces: pa.Table) -> dict[int, Rejection]:
        from stepsift.grading.traces import grade_traces

        rejections = {}
        for index, grade in enumerate(grade_traces(traces).select(["answer", "matches_gold"]).to_pylist()):
            if grade["matches_gold"] is False:
                statement = f"answers {grade['answer'][:80]}" if grade["answer"] else "states no final answer"
                gold = traces["gold"][index].as_py()
                rejections[index] = Rejection("wrong_answer", f"It {statement}; the gold is {gold[:80]}.")
        return rejections
