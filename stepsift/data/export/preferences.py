"""Exporting pairs of traces in the preference format of TRL's DPO trainer."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import orjson

from stepsift.artifacts import Artifacts
from stepsift.data.export.formats import build_trl_extras, build_trl_messages
from stepsift.data.export.images import ImageCopier
from stepsift.data.export.writing import (
    SCORES_KEY,
    RecordSpool,
    align_scores,
    check_suffix,
    detect_features,
    locate_traces,
)
from stepsift.data.values import dump_json
from stepsift.errors import StepsiftError
from stepsift.prompt import Prompt

if TYPE_CHECKING:
    import pandas as pd


def write_preference_pairs(
    artifacts: Artifacts, pairs: Sequence[tuple[str, str]], path: Path, *, scores: pd.DataFrame | None = None
) -> None:
    """Write a record with `prompt`, `chosen` and `rejected` for each pair, and copy its images beside `path`.

    Args:
        pairs: The ids of a chosen and a rejected trace of one question. The prompt is the chosen trace's.
        scores: A table with an `id` column. Each record gains the rows of its two traces under the key `stepsift`.
    """
    check_suffix(path)
    ranks = {
        trace_id: rank for rank, trace_id in enumerate(dict.fromkeys(item for pair in pairs for item in pair))
    }
    selections = locate_traces(artifacts, list(ranks))
    features, images = detect_features(selections), ImageCopier(artifacts, path.parent)
    score_table = None if scores is None else align_scores(scores, list(ranks))
    with RecordSpool(len(ranks), path.parent) as traces, RecordSpool(len(pairs), path.parent) as records:
        for selection in selections:
            table = selection.read("question_id", "prompt", "response")
            score_rows = score_table.take(selection.ranks).to_pylist() if score_table else [None] * len(table)
            for rank, trace, row in zip(selection.ranks, table.to_pylist(), score_rows, strict=True):
                traces.add(rank, orjson.dumps(trace | {"scores": row}, default=str).decode())
        for index, pair in enumerate(pairs):
            chosen, rejected = (orjson.loads(traces.read_line(ranks[trace_id])) for trace_id in pair)
            if chosen["question_id"] != rejected["question_id"]:
                raise StepsiftError(f"The traces {pair[0]} and {pair[1]} answer different questions.")
            prompt = Prompt.from_json(chosen["prompt"])
            record = {
                "prompt": build_trl_messages(prompt.messages, features),
                "chosen": build_trl_messages(
                    [{"role": "assistant", "content": chosen["response"]}], features
                ),
                "rejected": build_trl_messages(
                    [{"role": "assistant", "content": rejected["response"]}], features
                ),
            } | build_trl_extras(prompt, images.copy_prompt_images(prompt), features)
            if score_table:
                record |= {SCORES_KEY: {"chosen": chosen["scores"], "rejected": rejected["scores"]}}
            records.add(index, dump_json(record))
        records.write(path, json_lists=["prompt", "chosen", "rejected"] if features.has_tool_calls else [])
