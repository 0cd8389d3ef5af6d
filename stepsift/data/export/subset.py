"""Exporting selected traces as the user's own records or in a trainer's format."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from stepsift.artifacts import Artifacts
from stepsift.data.arrow_types import convert_to_table
from stepsift.data.export.formats import TRAINER_FORMATS, read_dataset_info, register_dataset
from stepsift.data.export.images import ImageCopier
from stepsift.data.export.writing import (
    IMAGE_PART_JSON,
    SCORES_KEY,
    PartSelection,
    RecordSpool,
    align_scores,
    check_suffix,
    detect_features,
    locate_traces,
)
from stepsift.data.record_columns import list_record_columns, read_raw_values
from stepsift.data.records.candidates import get_candidate_values
from stepsift.data.records.splitting import FRAGMENT_KEY, RecordSplitter, merge_fragments
from stepsift.data.sources import SourceMetadata
from stepsift.data.values import dump_json, load_json
from stepsift.errors import StepsiftError, format_suggestion
from stepsift.prompt import Prompt
from stepsift.utils.storage import read_table

if TYPE_CHECKING:
    import pandas as pd

FORMATS = ("records", *TRAINER_FORMATS)
_TRACE_COLUMNS = ("teacher", "gold", "question_id")


def write_subset(
    artifacts: Artifacts,
    ids: Sequence[str],
    path: Path,
    format: str = "records",
    *,
    scores: pd.DataFrame | None = None,
) -> None:
    """Write the traces `ids` to `path` in that order, and copy their images beside it.

    Args:
        format: One of `FORMATS`. The suffix of `path` chooses JSON Lines, a JSON array or Parquet.
        scores: A table with an `id` column. Each record gains its trace's row under the key `stepsift`. If some
            record keeps several candidates, every record gains a list of rows instead.
    """
    if format not in FORMATS:
        raise StepsiftError(f"There is no format {format}.{format_suggestion(format, FORMATS)}")
    check_suffix(path)
    if format == "sharegpt":
        read_dataset_info(path)
    selections, images = locate_traces(artifacts, ids), ImageCopier(artifacts, path.parent)
    score_table = None if scores is None else align_scores(scores, ids)
    with RecordSpool(len(ids), path.parent) as spool:
        if format == "records":
            spool.write(path, _spool_records(artifacts, selections, spool, images, score_table))
            return
        features = detect_features(selections)
        for selection in selections:
            score_rows = score_table.take(selection.ranks).to_pylist() if score_table else None
            for index, trace in enumerate(selection.read("prompt", "response").to_pylist()):
                prompt = Prompt.from_json(trace["prompt"])
                record = TRAINER_FORMATS[format](
                    prompt, trace["response"], images.copy_prompt_images(prompt), features
                )
                if score_rows:
                    record[SCORES_KEY] = score_rows[index]
                spool.add(selection.ranks[index], dump_json(record))
        spool.write(path, json_lists=["messages"] if features.has_tool_calls and format == "trl" else [])
    if format == "sharegpt":
        register_dataset(path, features)


def read_subset_frame(artifacts: Artifacts, ids: Sequence[str]) -> pd.DataFrame:
    """Return the records that `write_subset` would write, with the pool's own image paths."""
    import pandas as pd

    with RecordSpool(len(ids), None) as spool:
        schema = _spool_records(artifacts, locate_traces(artifacts, ids), spool, None, None)
        records = list(map(json.loads, spool.iterate_lines()))
    table = None if schema is None else convert_to_table(records, schema)
    frame = pd.DataFrame(records if table is None else table.to_pylist(), dtype=object)
    # pandas would convert an integer column with nulls to floats, and Arrow lists to arrays.
    for name in frame:
        if table is not None and not pa.types.is_nested(table[name].type):
            frame[name] = table[name].to_pandas(integer_object_nulls=True)
        elif len(set(map(type, frame[name]))) == 1:
            frame[name] = frame[name].infer_objects()
    return frame


def read_column_values(artifacts: Artifacts, name: str) -> pd.Series:
    """Return a column of the records, or else of the traces, as text indexed by id."""
    import pandas as pd

    values = None if name in _TRACE_COLUMNS else read_raw_values(artifacts, [name]).get(name)
    if values is None:
        if name not in (*_TRACE_COLUMNS, "source"):
            valid_names = sorted({"source", *_TRACE_COLUMNS, *list_record_columns(artifacts)})
            raise StepsiftError(f"The pool has no column {name}. Its columns are: {', '.join(valid_names)}.")
        values = read_table(artifacts.traces, [name])[0].to_pylist()
    texts = [value if value is None or isinstance(value, str) else dump_json(value) for value in values]
    ids = read_table(artifacts.traces, ["id"]).to_pandas()["id"]
    return pd.Series(texts, index=pd.Index(ids), name=name, dtype="str")


def _spool_records(
    artifacts: Artifacts,
    selections: Sequence[PartSelection],
    spool: RecordSpool,
    images: ImageCopier | None,
    scores: pa.Table | None,
) -> pa.Schema | None:
    """Add each selected record once, at the rank of its best trace. Return the records' types, if known."""
    sources, used_sources = SourceMetadata(artifacts), set()
    has_score_lists = scores is not None and any(
        len(_group_by_record(selection.read("source", "row"))) < len(selection.ranks)
        for selection in selections
    )
    for selection in selections:  # All traces of a record are in one part.
        traces = selection.read("source", "row", "candidate", "prompt", "record")
        has_images = pc.match_substring(traces["prompt"], IMAGE_PART_JSON).to_pylist()
        candidates, texts = traces["candidate"].to_pylist(), traces["record"].to_pylist()
        score_rows = scores.take(selection.ranks).to_pylist() if scores else None
        for (source, _), indices in _group_by_record(traces).items():
            used_sources.add(source)
            last_index = max(indices, key=candidates.__getitem__)
            prompt = (
                Prompt.from_json(traces["prompt"][last_index].as_py()) if has_images[last_index] else None
            )
            stored_texts = {candidates[index]: texts[index] for index in indices}
            text = _build_record_text(sources, source, stored_texts, prompt, images)
            if score_rows:
                rows = [score_rows[index] for index in sorted(indices, key=candidates.__getitem__)]
                text = dump_json(json.loads(text) | {SCORES_KEY: rows if has_score_lists else rows[0]})
            spool.add(selection.ranks[indices[0]], text)
    schema = sources.unify_arrow_schemas(used_sources)
    if schema is None or scores is None:
        return schema
    score_type = pa.list_(pa.struct(scores.schema)) if has_score_lists else pa.struct(scores.schema)
    return pa.schema(
        [*(field for field in schema if field.name != SCORES_KEY), pa.field(SCORES_KEY, score_type)]
    )


def _group_by_record(traces: pa.Table) -> dict[tuple[str, int], list[int]]:
    indices: dict[tuple[str, int], list[int]] = {}
    for index, key in enumerate(zip(traces["source"].to_pylist(), traces["row"].to_pylist(), strict=True)):
        indices.setdefault(key, []).append(index)
    return indices


def _build_record_text(
    sources: SourceMetadata,
    source: str,
    stored_texts: dict[int, str],
    prompt: Prompt | None,
    images: ImageCopier | None,
) -> str:
    """Return the record's original text, unless it loses candidates or an image gets another path.

    `stored_texts` has the `record` of each selected candidate, in order of rank.
    """
    text = next(iter(stored_texts.values()))
    original = record = load_json(text)
    layout = sources.get_layout(source, record)
    if FRAGMENT_KEY in record:
        record = merge_fragments({index: json.loads(item) for index, item in stored_texts.items()})
    elif sum(len(get_candidate_values(record, response)) for response in layout.responses) > 1:
        record = RecordSplitter(json.loads(text), layout).select(list(stored_texts))
    if prompt and images:
        exact_record = json.loads(text) if record is original else record
        if (relocated := images.copy_record_images(exact_record, layout, prompt)) is not exact_record:
            record = relocated
    return text if record is original else dump_json(record)
