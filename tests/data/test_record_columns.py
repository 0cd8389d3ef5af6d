import pyarrow as pa
import pytest

from stepsift.data.record_columns import list_record_columns, read_record_columns
from stepsift.errors import StepsiftError


def read_columns(result, *names):
    table = read_record_columns(result.artifacts, names)
    assert sorted(table["id"].to_pylist()) == sorted(result["id"])
    return table.drop_columns("id")


def test_columns_keep_their_types_and_may_be_nested_or_missing(ingest):
    result = ingest(
        [
            {"question": "a", "response": "b", "id": 7, "reward": 1, "meta": {"ok": True}, "level": "easy"},
            {"question": "a", "response": "c", "id": 8, "reward": 0.5, "meta": {"ok": None}, "level": 3},
            {"question": "a", "response": "d", "reward": float("nan")},
        ]
    )
    assert read_columns(result, "reward", "meta.ok", "level", "id").to_pydict() == {
        "reward": [1.0, 0.5, None],
        "meta.ok": [True, None, None],
        "level": ["easy", "3", None],
        "record.id": [7, 8, None],
    }
    assert list_record_columns(result.artifacts) == [
        "id",
        "level",
        "meta",
        "meta.ok",
        "question",
        "response",
        "reward",
    ]
    table = read_record_columns(result.artifacts, ["response", "level"], result["id"][2:])
    assert table.to_pylist() == [{"id": result["id"][2], "response": "d", "level": None}]
    with pytest.raises(StepsiftError, match=r"no column rewad\. Did you mean reward\?"):
        read_columns(result, "rewad")


@pytest.mark.parametrize(("delimiter", "reward"), [(",", "0.25"), (";", "0,25")])
def test_csv_text_becomes_numbers_and_booleans(ingest, tmp_path, delimiter, reward):
    rows = [
        "question|response|level|reward|verified|code",
        f"a|b|3|{reward}|True|007",
        "a|c|N/A|2|FALSE|12",
        "a|d| 10|||5",
    ]
    (path := tmp_path / "pool.csv").write_text("\n".join(rows).replace("|", delimiter))
    table = read_columns(ingest(path), "level", "reward", "verified", "code")
    assert table.schema.types == [pa.int64(), pa.float64(), pa.bool_(), pa.string()]
    assert list(table.to_pydict().values()) == [
        [3, None, 10],
        [0.25, 2, None],
        [True, False, None],
        ["007", "12", "5"],
    ]


@pytest.mark.parametrize("count", [2, 40])
def test_each_candidate_gets_its_own_item(ingest, count):
    texts, rewards = [f"Response {index}" for index in range(count)], list(range(count))
    result = ingest([{"problem": "a", "generations": texts, "rewards": rewards, "tags": ["x", "y"]}])
    assert read_columns(result, "rewards", "tags").to_pydict() == {
        "rewards": rewards,
        "tags": [["x", "y"]] * count,
    }
    result = ingest([{"problem": "a", "responses": [{"text": text, "score": len(text)} for text in texts]}])
    assert read_columns(result, "responses.score")[0].to_pylist() == list(map(len, texts))
