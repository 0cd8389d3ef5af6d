"""The validate stage: segment and tokenize each trace, check the spans, and account for every rejected trace.

Reads `ingested.parquet`, `ingest_rejected.parquet`, `images/` and the model's tokenizer. Writes `traces.parquet`,
`spans.parquet`, `rejected.parquet` and `generation_limit.json`.
"""

from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from stepsift.artifacts import Artifacts
from stepsift.errors import StepsiftError
from stepsift.evaluation.generation_limit import write_generation_limit
from stepsift.modeling.loading import resolve_model
from stepsift.settings import Settings
from stepsift.settings.steps import ChatSettings
from stepsift.tokenization.model_files import (
    get_config_path,
    get_generation_config_path,
    list_tokenizer_files,
)
from stepsift.tokenization.responses import resolve_thinking
from stepsift.utils.code_version import compute_code_version
from stepsift.utils.console import track_progress
from stepsift.utils.part_cache import PartCache
from stepsift.utils.storage import (
    atomic_write,
    compute_digest,
    compute_file_digest,
    link_file,
    list_parts,
    read_table,
    remove_path,
    write_table,
)
from stepsift.utils.subprocesses import WorkerProcess

FILTERS = ("held_out", "benchmark_overlap", "duplicate", "near_duplicate", "wrong_answer", "negative_example")
"""The reasons for which a well-formed trace is rejected. Every other reason counts as invalid input."""

_MAX_LISTED_ROWS = 5
_TRACES, _SPANS, _REJECTED = _ENTRY_FILES = "traces.parquet", "spans.parquet", "rejected.parquet"


def run_validate(settings: Settings, artifacts: Artifacts) -> None:
    """Tokenize and check the ingested parts that are not cached, and write the stage's tables from the cache."""
    model_directory = resolve_model(settings.model.name, settings.model.revision)
    parts = [part for part in list_parts(artifacts.ingested) if _count_rows(part)]
    chat = resolve_thinking(settings.chat, (read_table(part, ["response"]) for part in parts))
    encoding_key = _compute_encoding_key(settings, chat, model_directory)
    keys = {part: compute_digest(part.name, encoding_key) for part in parts}
    cache = PartCache(artifacts.cache / "spans")
    if missing_keys := {part: key for part, key in keys.items() if not cache.is_valid(key)}:
        _tokenize_parts(missing_keys, cache, settings, chat, model_directory, artifacts.images)
    entries = {part: cache.get_entry(key) for part, key in keys.items()}

    rejected_paths = [artifacts.ingest_rejected, *(entry / _REJECTED for entry in entries.values())]
    rejected = pa.concat_tables(map(read_table, rejected_paths))
    rejected = rejected.sort_by([("source", "ascending"), ("row", "ascending")])
    write_table(rejected, artifacts.rejected)
    entries = {part: entry for part, entry in entries.items() if _count_rows(entry / _SPANS)}
    valid_count = sum(_count_rows(entry / _SPANS) for entry in entries.values())
    _check_rejected_fraction(
        rejected, valid_count, settings.validation.max_rejected_share, artifacts.rejected
    )
    _check_ids_across_parts([entry / _TRACES for entry in entries.values()])

    with atomic_write(artifacts.traces) as traces_path, atomic_write(artifacts.spans) as spans_path:
        traces_path.mkdir()
        spans_path.mkdir()
        for part, entry in entries.items():
            # The name follows the content, and sorts like the ingested part's.
            content_digest = compute_digest([compute_file_digest(entry / name) for name in _ENTRY_FILES])
            name = f"{part.stem}-{content_digest[:16]}.parquet"
            link_file(entry / _TRACES, traces_path / name)
            link_file(entry / _SPANS, spans_path / name)
    write_generation_limit(artifacts, chat.thinking)
    cache.prune()


def _count_rows(part: Path) -> int:
    return len(read_table(part, ["id"]))


def _compute_encoding_key(settings: Settings, chat: ChatSettings, model_directory: Path) -> str:
    """Hash everything but the traces that decides the spans."""
    model_paths = [
        get_config_path(model_directory),
        get_generation_config_path(model_directory),
        *list_tokenizer_files(model_directory),
    ]
    return compute_digest(
        compute_code_version(
            "stepsift.tokenization.spans",
            "stepsift.validation.suite",
            libraries=("transformers", "tokenizers"),
        ),
        [compute_file_digest(path) for path in model_paths if path.exists()],
        chat.model_dump(),
        settings.steps.split,
        settings.model.max_tokens,
    )


def _tokenize_parts(
    keys: dict[Path, str],
    cache: PartCache,
    settings: Settings,
    chat: ChatSettings,
    model_directory: Path,
    image_directory: Path,
) -> None:
    """Write the cache entry of each part in `keys`, and commit it once it has passed the suite.

    The suite runs in a worker process, so that importing Great Expectations overlaps with importing transformers,
    and checking one part with tokenizing the next.
    """
    with (
        WorkerProcess(
            "stepsift.validation.suite:check_part", {"PYTHONWARNINGS": "ignore:resource_tracker"}
        ) as checker,
        track_progress("Validating", sum(map(_count_rows, keys))) as advance,
    ):
        from stepsift.tokenization.encoder import Encoder
        from stepsift.tokenization.spans import tokenize_traces

        encoder = Encoder(model_directory, settings.model.max_tokens, image_directory, chat)
        pending_keys = []
        for part, key in keys.items():
            entry = cache.get_entry(key)
            tokenized = tokenize_traces(read_table(part), encoder, settings.steps.split)
            remove_path(entry)
            write_table(tokenized.spans, entry / _SPANS)
            write_table(tokenized.rejected, entry / _REJECTED)
            if len(tokenized.rejected):
                write_table(tokenized.traces, entry / _TRACES)
            else:
                link_file(part, entry / _TRACES)
            checker.submit(entry / _TRACES, entry / _SPANS)
            pending_keys.append(key)
            if len(pending_keys) > 1:
                checker.receive()
                cache.commit(pending_keys.pop(0))
            advance(_count_rows(part))
        checker.receive()
        cache.commit(pending_keys.pop())


def _check_rejected_fraction(rejected: pa.Table, valid_count: int, limit: float, rejected_path: Path) -> None:
    read_count = valid_count + len(rejected)
    if read_count == 0:
        raise StepsiftError("The pool holds no traces. Check pool.paths.")
    if valid_count == 0:
        raise StepsiftError(
            f"No valid trace is left of the {read_count:,} read. {_describe_rejections(rejected, rejected_path)}"
        )
    invalid = rejected.filter(~pc.field("reason").isin(FILTERS))
    if len(invalid) / read_count > limit:
        raise StepsiftError(
            f"{len(invalid):,} of {read_count:,} traces are invalid, more than validation.max_rejected_share "
            f"({limit:g}) allows. Fix the pool or raise that setting. {_describe_rejections(invalid, rejected_path)}"
        )


def _describe_rejections(rejected: pa.Table, rejected_path: Path) -> str:
    counts = Counter(rejected["reason"].to_pylist()).most_common()
    return "\n".join(
        [
            f"Reasons: {', '.join(f'{reason} {count:,}' for reason, count in counts)}.",
            *(
                f"  {row['source']} row {row['row']}: {row['reason']}. {row['detail'] or ''}".rstrip()
                for row in rejected.slice(0, _MAX_LISTED_ROWS).to_pylist()
            ),
            f"All are listed in {rejected_path}.",
        ]
    )


def _check_ids_across_parts(parts: list[Path]) -> None:
    """The suite sees one part at a time, so it cannot find an id that two parts share."""
    traces = pa.concat_tables(read_table(part, ["id", "source", "row"]) for part in parts)
    counts = pc.value_counts(traces["id"])
    if len(counts) < len(traces):
        repeated_ids = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
        rows = traces.filter(pc.is_in(traces["id"], repeated_ids)).slice(0, _MAX_LISTED_ROWS).to_pylist()
        locations = ", ".join(f"{row['source']} row {row['row']}" for row in rows)
        raise StepsiftError(f"The traces fail the check that ids are unique, at these rows: {locations}")
