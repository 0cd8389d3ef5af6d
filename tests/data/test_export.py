import datetime as dt
import json
import re
import shutil
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from stepsift.data import parsing, traces
from stepsift.data.export.preferences import write_preference_pairs
from stepsift.data.export.subset import read_column_values, read_subset_frame, write_subset
from stepsift.data.readers.frames import is_in_memory_pool, save_frame
from stepsift.errors import StepsiftError
from tests.support import read_jsonl


def export_traces(result, indices, target, format="records"):
    write_subset(result.artifacts, [result["id"][index] for index in indices], target, format)
    return target


def test_json_lines_come_out_byte_for_byte_and_best_first(ingest, tmp_path, monkeypatch):
    monkeypatch.setattr(parsing, "MAX_PART_TRACES", 1)
    lines = [
        '{"z": 1.10, "question": "a", "response": "x</think>y", "n": 123456789012345678901234567890}',
        '{"question":"b","response":"\\u00e9\u2028é","nan":NaN,"half":"\\ud83d"}',
        '{"question": "c", "response": "z"}',
    ]
    (path := tmp_path / "pool.jsonl").write_bytes("\r\n".join(lines).encode())
    assert (
        export_traces(ingest(path), [1, 0], tmp_path / "out.jsonl").read_bytes()
        == f"{lines[1]}\n{lines[0]}\n".encode()
    )


def test_a_json_array_keeps_values_that_fast_parsers_change(ingest, tmp_path):
    rows = [
        {"question": "a", "response": "b", "n": 3**60, "x": [float("inf"), 1.0, 1, None], "half": "\ud83d"}
    ]
    (path := tmp_path / "pool.json").write_text(json.dumps(rows, indent=1))
    assert repr(json.loads(export_traces(ingest(path), [0], tmp_path / "out.json").read_bytes())) == repr(
        rows
    )


def test_parquet_types_survive(ingest, tmp_path):
    moment = dt.datetime(2024, 1, 2, 3, 4, 5, 6)
    columns = {
        "question": ["a", "b"],
        "response": pa.array(["x", "y"]).dictionary_encode(),
        "count": pa.array([2**62 + 1, None]),
        "small": pa.array([0.1, 2.0], pa.float32()),
        "when": pa.array([moment, None], pa.timestamp("ns", "Europe/Paris")),
        "day": [moment.date(), None],
        "time": [moment.time(), None],
        "took": [dt.timedelta(seconds=1.5), None],
        "price": [Decimal("1.50"), None],
        "blob": [b"\xff\x00", b""],
        "nested": [{"at": [moment], "raw": b"\x01"}, None],
        "map": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())),
        "nothing": [None, None],
    }
    pq.write_table(pa.table(columns), path := tmp_path / "pool.parquet")
    result = ingest(path)
    assert pq.read_table(export_traces(result, [0, 1], tmp_path / "out.parquet")).equals(pq.read_table(path))
    (row,) = read_jsonl(export_traces(result, [0], tmp_path / "out.jsonl"))
    assert (row["count"], row["price"], row["day"], row["blob"]) == (2**62 + 1, "1.50", "2024-01-02", "/wA=")


def test_records_that_parquet_cannot_hold_are_refused(ingest, tmp_path):
    result = ingest(
        [{"question": "a", "response": "b", "x": 1}, {"question": "a", "response": "c", "x": "one"}]
    )
    with pytest.raises(StepsiftError, match=r"Write the subset as \.jsonl"):
        export_traces(result, [0, 1], tmp_path / "out.parquet")
    assert not (tmp_path / "out.parquet").exists()


def test_a_list_of_candidates_keeps_the_chosen_with_their_parallel_entries(ingest, tmp_path):
    def build_record(generations, right, mirrored):
        turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": mirrored}]
        return {
            "problem": "q",
            "generations": generations,
            "right": right,
            "tags": [1, 2, 3],
            "messages": turns,
        }

    result = ingest([build_record(["a", "b", "c"], [False, True, None], "a")])
    assert read_jsonl(export_traces(result, [2, 1], tmp_path / "out.jsonl")) == [
        build_record(["b", "c"], [True, None], "c")
    ]


@pytest.mark.parametrize("layout", ["lists", "serialized lists", "objects", "teachers"])
@pytest.mark.parametrize("indices", [[7], [31, 2, 19], [0, 39]])
def test_fragments_of_a_large_record_export_as_the_whole_record_would(
    ingest, tmp_path, monkeypatch, layout, indices
):
    texts, rewards = [f"Response {index}" for index in range(40)], list(range(40))
    mirror = [{"role": "user", "content": "q"}, {"role": "assistant", "content": texts[5]}]
    columns, names = {
        "lists": ({"generations": texts, "meta": {"rewards": rewards, "level": 1}, "messages": mirror}, []),
        "serialized lists": ({"generations": json.dumps(texts), "rewards": json.dumps(rewards)}, []),
        "objects": ({"out": [{"text": text, "size": len(text)} for text in texts]}, ["out.text"]),
        "teachers": (
            {"small": texts[:20], "large": texts[20:39], "human": texts[39]},
            ["small", "large", "human"],
        ),
    }[layout]
    rows, path = [{"question": "q", **columns}], tmp_path / "subset.jsonl"
    result = ingest(rows, pool__response=names)
    assert all(record.count("Response") <= 2 for record in result["record"])
    actual = read_jsonl(export_traces(result, indices, path))
    assert sorted(set(re.findall(r"Response (\d+)", json.dumps(actual))), key=int) == list(
        map(str, sorted(indices))
    )
    monkeypatch.setattr(traces, "MAX_UNSPLIT_CANDIDATES", 40)
    shutil.rmtree(result.artifacts.cache)
    assert actual == read_jsonl(export_traces(ingest(rows, pool__response=names), indices, path))


def test_columns_of_other_teachers_are_removed(ingest, tmp_path):
    row = {
        "question": "q",
        "small": {"solution": "One.\nA: 1", "ok": 0},
        "big": {"solution": "Two.\nA: 2", "ok": 1},
    }
    assert read_jsonl(export_traces(ingest([row]), [1], tmp_path / "out.jsonl")) == [
        {"question": "q", "big": row["big"]}
    ]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize("format", ["trl", "sharegpt"])
def test_trainer_formats_read_back_as_the_same_traces(ingest, tmp_path, format, suffix):
    rows = [
        {"question": "a", "response": "<think>b</think>c", "system": "Be brief.", "tools": [{"name": "add"}]},
        {"question": "d", "response": "e"},
    ]
    result = ingest(rows)
    assert ingest(export_traces(result, [0, 1], tmp_path / f"out{suffix}", format))["id"] == result["id"]


def test_sharegpt_is_added_to_dataset_info(ingest, tmp_path):
    (info := tmp_path / "dataset_info.json").write_text('{"mine": {"file_name": "mine.json"}}')
    export_traces(ingest([{"question": "a", "response": "b"}]), [0], tmp_path / "best.jsonl", "sharegpt")
    columns = {"messages": "conversations", "system": "system"}
    assert json.loads(info.read_text()) == {
        "mine": {"file_name": "mine.json"},
        "best": {"file_name": "best.jsonl", "formatting": "sharegpt", "columns": columns},
    }


@pytest.mark.parametrize("text", ['{"best": {"file_name": "mine.json"}}', '{"citation": ""}', "[]", "notes"])
def test_a_conflicting_dataset_info_is_refused_before_anything_is_written(ingest, tmp_path, text):
    (path := tmp_path / "dataset_info.json").write_text(text)
    with pytest.raises(StepsiftError, match=r"dataset_info\.json"):
        export_traces(ingest([{"question": "a", "response": "b"}]), [0], tmp_path / "best.jsonl", "sharegpt")
    assert (path.read_text(), (tmp_path / "best.jsonl").exists()) == (text, False)


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize("format", ["records", "trl"])
def test_scores_beside_each_record(ingest, tmp_path, format, suffix):
    pq.write_table(
        pa.table({"question": ["a", "b"], "generations": [["x", "y"], ["z"]]}), tmp_path / "pool.parquet"
    )
    result = ingest(tmp_path / "pool.parquet")
    scores = pd.DataFrame({"id": result["id"], "sift": [0.5, np.nan, 2.0]})
    rows = [
        {"id": trace_id, "sift": value}
        for trace_id, value in zip(result["id"], [0.5, None, 2.0], strict=True)
    ]

    def export_scores(indices):
        path = tmp_path / f"subset{suffix}"
        write_subset(
            result.artifacts, [result["id"][index] for index in indices], path, format, scores=scores
        )
        records = read_jsonl(path) if suffix == ".jsonl" else pq.read_table(path).to_pylist()
        return [record["stepsift"] for record in records]

    assert export_scores([2, 1]) == [rows[2], rows[1]]
    assert export_scores([2, 1, 0]) == ([rows[2:], rows[:2]] if format == "records" else rows[::-1])


def test_preference_pairs(ingest, tmp_path):
    result = ingest(
        [{"question": "a", "generations": ["x", "y", "z"]}, {"question": "b", "generations": ["x"]}]
    )
    ids, path = result["id"], tmp_path / "pairs.jsonl"
    scores = pd.DataFrame({"id": ids, "sift": [1, 2, 3, 4]})
    write_preference_pairs(result.artifacts, [(ids[2], ids[0]), (ids[1], ids[0])], path, scores=scores)
    assert read_jsonl(path) == [
        {
            "prompt": [{"role": "user", "content": "a"}],
            "chosen": [{"role": "assistant", "content": "xyz"[index]}],
            "rejected": [{"role": "assistant", "content": "x"}],
            "stepsift": {
                "chosen": {"id": ids[index], "sift": index + 1},
                "rejected": {"id": ids[0], "sift": 1},
            },
        }
        for index in (2, 1)
    ]
    with pytest.raises(StepsiftError, match="different questions"):
        write_preference_pairs(result.artifacts, [(ids[0], ids[3])], path)


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_an_empty_subset_is_still_a_file(ingest, tmp_path, name):
    assert export_traces(ingest([{"question": "a", "response": "b"}]), [], tmp_path / name).exists()


def test_column_values_by_id(ingest, tmp_path):
    result = ingest(
        [{"question": "a", "response": "b", "meta": {"level": 2}}, {"question": "a", "response": "c"}]
    )
    assert read_column_values(result.artifacts, "meta.level").fillna("none")[result["id"]].tolist() == [
        "2",
        "none",
    ]
    assert set(read_column_values(result.artifacts, "source")) == {str(tmp_path / "pool.jsonl")}
    with pytest.raises(StepsiftError, match=r"no column topic.*meta"):
        read_column_values(result.artifacts, "topic")


@pytest.mark.parametrize(
    "extra",
    [
        {"when": pd.to_datetime(["2024-01-02", None]), "n": [1, 2], "x": [np.nan, 1.0], "tags": [["a"], []]},
        {"mixed": [1, "one"], "n": [1, 2]},
        {"meta": [{"a": 1}, {"b": 2.5}], "x": [0.5, 1.0]},
    ],
)
def test_a_frame_comes_back_as_it_went_in(ingest, tmp_path, extra):
    frame = pd.DataFrame({"question": ["a", "b"], "response": ["x", "y"], **extra})
    result = ingest(save_frame(frame, tmp_path))
    pd.testing.assert_frame_equal(read_subset_frame(result.artifacts, result["id"]), frame)


@pytest.mark.parametrize("kind", ["list", "frame", pytest.param("dataset", marks=pytest.mark.slow)])
def test_in_memory_pools_keep_their_order_and_images(ingest, tmp_path, kind):
    rows = [
        {"question": "Color?", "response": color, "image": Image.new("RGB", (4, 4), color)}
        for color in ("red", "blue")
    ]
    pool = pd.DataFrame(rows) if kind == "frame" else rows
    if kind == "dataset":
        import datasets

        pool = datasets.Dataset.from_list([rows[1], rows[1], rows[0]]).select([2, 0])
        with pytest.raises(StepsiftError, match=r"splits \(train\)"):
            is_in_memory_pool(datasets.DatasetDict(train=pool))
    assert (is_in_memory_pool(pool), is_in_memory_pool(["pool.jsonl"]), is_in_memory_pool("pool.jsonl")) == (
        True,
        False,
        False,
    )
    result = ingest(save_frame(pool, tmp_path))
    assert (result["row"], result["response"]) == ([1, 2], ["red", "blue"])
    with Image.open(result.artifacts.images / result.prompts[1].images[0]) as image:
        assert image.getpixel((0, 0)) == (0, 0, 255)
