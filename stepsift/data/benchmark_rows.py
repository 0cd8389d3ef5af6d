"""Reading the rows of a benchmark through the same readers and layouts as a pool."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from stepsift.data.images import ImageStore
from stepsift.data.layouts import names
from stepsift.data.layouts.columns import is_prose
from stepsift.data.layouts.detection import LayoutCache
from stepsift.data.layouts.detectors import detect_benchmark_layout
from stepsift.data.layouts.layout import Layout
from stepsift.data.markup import canonicalize_response
from stepsift.data.messages import parse_turns
from stepsift.data.readers.files import expand_paths
from stepsift.data.readers.rows import RowReader
from stepsift.data.records.candidates import Candidate, read_candidates
from stepsift.data.records.golds import read_gold
from stepsift.data.records.prompts import read_prompt
from stepsift.data.traces import compute_prompt_digest
from stepsift.data.values import Record, find_column, get_value
from stepsift.errors import Rejection, StepsiftError
from stepsift.prompt import Prompt
from stepsift.settings.pool import PoolSettings

# A benchmark may be a split of the pool's dataset. Columns that it lacks are detected as usual.
_SHARED_SETTINGS = {
    "question", "options", "system", "gold", "option_reference", "decimal_comma", "ignore",
    "images", "image_root", "fetch_urls", "max_image_pixels",
}  # fmt: skip


class BenchmarkRow(NamedTuple):
    id: str
    """The digest of the prompt."""
    prompt: Prompt
    gold: str | None
    solution: str | None
    """The reference solution, if the row has one."""
    responses: list[str]
    """The row's candidates, or else its reference solution."""
    record: Record


def read_benchmark_rows(
    path: str | Path, image_directory: Path, pool: PoolSettings | None
) -> Iterator[BenchmarkRow]:
    """Yield every row of the benchmark at `path`, and store its images in `image_directory`.

    The settings in `pool` that locate the question, options, gold and images apply to the benchmark too.

    Raises:
        StepsiftError: A row cannot be read. Skipping it would change the benchmark's results.
    """
    settings = PoolSettings(**(pool.model_dump(include=_SHARED_SETTINGS) if pool else {}))
    for file in expand_paths([str(path)]):
        reader, images = RowReader(file, settings), ImageStore(image_directory, file, settings)
        for number, record, _, layout in LayoutCache(reader, detect_benchmark_layout).assign_layouts(
            reader.read()
        ):
            try:
                if isinstance(layout, Rejection):
                    raise layout
                yield _read_row(record, layout, images)
            except (Rejection, TypeError) as error:
                detail = error.detail if isinstance(error, Rejection) else error
                raise StepsiftError(f"Row {number} of the benchmark {file.source}: {detail}") from None


def _read_row(record: Record, layout: Layout, images: ImageStore) -> BenchmarkRow:
    candidates = [item for item in read_candidates(record, layout) if isinstance(item, Candidate)]
    context = candidates[0].context if candidates else None
    if layout.conversation and context is None:
        context = parse_turns(get_value(record, layout.conversation))
        while context and context[-1].role == "assistant":
            context.pop()
    prompt = read_prompt(record, layout, context, images.store)
    gold, solution = read_gold(record, layout)
    responses = [candidate.response for candidate in candidates]
    if not (layout.responses or layout.conversation) and (responses := _read_solutions(record)):
        solution = responses[0]
    return BenchmarkRow(compute_prompt_digest(prompt), prompt, gold, solution, responses, record)


def _read_solutions(record: Record) -> list[str]:
    for name in names.SOLUTIONS:
        value = get_value(record, find_column(record, name)) if name != "answer" else None
        items = value if isinstance(value, list) else ([value] if is_prose(value) else [])
        if solutions := [item for item in items if isinstance(item, str) and item.strip()]:
            return list(map(canonicalize_response, solutions))
    return []
