"""The quality_gate stage: check each new or changed pool file against the pool's history.

It runs before ingest, so a failure leaves every output of the last good run in place.
"""

import logging
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePath

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from stepsift import schemas
from stepsift.artifacts import Artifacts
from stepsift.data.parsing import ParsedFile, parse_pool
from stepsift.errors import StepsiftError
from stepsift.methods.defects import find_text_defects
from stepsift.settings import Settings
from stepsift.settings.quality import QualitySettings
from stepsift.utils.storage import atomic_write, read_json, read_table, write_json
from stepsift.validation.batches import HISTORY_FILE, QUARANTINE_FILE, Batch, Proportion, read_batches

logger = logging.getLogger(__name__)

_MAX_SAMPLE_SIZE = 2_000
_HISTORY_WINDOW = 20
_DIGEST_PREFIX_LENGTH = 8
_DEFECT_COLUMNS = {"truncated": "truncated", "looping": "looping", "refusals": "refusal"}


def run_quality_gate(settings: Settings, artifacts: Artifacts) -> None:
    """Add the new batches to the history, and list the files that ingest must leave out.

    Raises:
        StepsiftError: A batch fails a check, and `settings.quality` neither accepts nor quarantines it.
    """
    quality = settings.quality
    admitted = [batch for batch in read_batches(artifacts.quality) if batch.status != "quarantined"]
    quarantined: list[Batch] = []
    new_files = []
    admitted_digests = {batch.digest for batch in admitted}
    for file in parse_pool(settings.pool, artifacts.cache):
        if _is_listed(file.metadata["source"], file.metadata["digest"], quality.quarantine):
            quarantined.append(_measure_batch(file, None, artifacts))
        elif file.metadata["digest"] not in admitted_digests:
            new_files.append(file)
    if not admitted and artifacts.sources.exists():  # The pool was ingested before this stage existed.
        ingested_digests = {file["digest"] for file in read_json(artifacts.sources)["files"]}
        baseline = [file for file in new_files if file.metadata["digest"] in ingested_digests]
        admitted = [_measure_batch(file, None, artifacts) for file in baseline]
        new_files = [file for file in new_files if file not in baseline]

    # The files of one refresh are not each other's history, so their order does not matter.
    history, latest_by_source = admitted[-_HISTORY_WINDOW:], {batch.source: batch for batch in admitted}
    failed: list[Batch] = []
    for file in new_files:
        earlier_version = latest_by_source.get(file.metadata["source"])
        batch = _measure_batch(file, earlier_version, artifacts)
        if history:
            from stepsift.validation.batch_suite import check_batch

            batch.status, batch.failures = "passed", check_batch(batch, history, quality)
        if not batch.failures:
            admitted.append(batch)
        elif quality.on_failure == "accept" or _is_listed(batch.source, batch.digest, quality.accept):
            batch.status = "accepted"
            admitted.append(batch)
            logger.warning(" ".join([f"Accepted {batch.source} despite failed checks.", *batch.failures]))
        elif quality.on_failure == "quarantine" and earlier_version is None:
            quarantined.append(batch)
        else:  # Quarantining a changed file would also remove its earlier rows from the pool.
            failed.append(batch)
    if failed:
        raise StepsiftError(_describe_failures(failed, quality))

    for batch in quarantined:
        batch.status = "quarantined"
        logger.warning(
            " ".join([f"{batch.source} is quarantined, and left out of the pool.", *batch.failures])
        )
    with atomic_write(artifacts.quality) as directory:
        write_json(
            {"batches": [batch.model_dump() for batch in admitted + quarantined]}, directory / HISTORY_FILE
        )
        write_json({"sources": [batch.source for batch in quarantined]}, directory / QUARANTINE_FILE)


def _is_listed(source: str, digest: str, patterns: Sequence[str]) -> bool:
    names = (PurePath(source), PurePath(f"{source}@{digest[:_DIGEST_PREFIX_LENGTH]}"))
    return any(
        pattern in (str(name), name.name) or name.match(pattern)
        for pattern in filter(None, patterns)
        for name in names
    )


def _measure_batch(file: ParsedFile, earlier_version: Batch | None, artifacts: Artifacts) -> Batch:
    """Measure a whole file or, given the batch of its earlier version, only its new rows."""
    empty = schemas.TRACES.empty_table()
    ids = pa.concat_tables([empty.select(["id"]), *(read_table(part, ["id"]) for part in file.parts)])["id"]
    file_rejected_count = len(read_table(file.rejected, ["row"]))
    new_ids, rejected_count = ids, file_rejected_count
    if earlier_version is not None:
        new_ids = ids.filter(pc.invert(pc.is_in(ids, _read_ingested_ids(artifacts))))
        # A rejected row has no id, so the earlier ones are assumed to remain as far as the parsed ones do.
        kept_fraction = min(1, (len(ids) - len(new_ids)) / max(earlier_version.file_parsed_count, 1))
        rejected_count = max(0, rejected_count - round(kept_fraction * earlier_version.file_rejected_count))

    # Ids are hashes, so the smallest are a random sample.
    is_sampled = pc.field("id").isin(new_ids.sort()[:_MAX_SAMPLE_SIZE])
    columns = ["id", "response", "truncated"]
    parts = (read_table(part, columns).filter(is_sampled) for part in file.parts)
    sample = pa.concat_tables([empty.select(columns), *parts])[:_MAX_SAMPLE_SIZE]
    responses, defects = sample["response"].to_pylist(), find_text_defects(sample)
    byte_counts = np.zeros(256, np.int64)
    for response in responses:
        byte_counts += np.bincount(np.frombuffer(response.encode(), np.uint8), minlength=256)
    return Batch(
        source=file.metadata["source"],
        digest=file.metadata["digest"],
        file_parsed_count=len(ids),
        file_rejected_count=file_rejected_count,
        shares={
            "rejected": Proportion(count=rejected_count, total=len(new_ids) + rejected_count),
            **{
                name: Proportion(count=pc.sum(defects[column], min_count=0).as_py(), total=len(sample))
                for name, column in _DEFECT_COLUMNS.items()
            },
        },
        sample_size=len(sample),
        median_length=float(np.median(list(map(len, responses)))) if responses else None,
        byte_frequencies=(byte_counts / max(int(byte_counts.sum()), 1)).round(4).tolist(),
    )


def _read_ingested_ids(artifacts: Artifacts) -> pa.Array:
    """Read the ids that the last ingest saw. Without its outputs, every row counts as new."""
    with suppress(StepsiftError):
        tables = [read_table(path, ["id"]) for path in (artifacts.ingested, artifacts.ingest_rejected)]
        return pa.concat_tables(tables)["id"].combine_chunks()
    return pa.array([], pa.string())


def _describe_failures(batches: Sequence[Batch], quality: QualitySettings) -> str:
    names = [f"{PurePath(batch.source).name}@{batch.digest[:_DIGEST_PREFIX_LENGTH]}" for batch in batches]

    def format_option(key: str, current: Sequence[str]) -> str:
        return f"--set {shlex.quote(f'quality.{key}={orjson.dumps([*current, *names]).decode()}')}"

    lines = []
    for batch in batches:
        lines.append(f"{batch.source} is unlike the pool's earlier batches:")
        lines += [f"  {failure}" for failure in batch.failures]
    return "\n".join(
        [
            *lines,
            "Nothing was ingested, and the last subset is unchanged. Fix the file, or run again with one of:",
            f"  {format_option('accept', [])}  (use it anyway)",
            f"  {format_option('quarantine', quality.quarantine)}  (leave the whole file out)",
        ]
    )
