import bz2
import csv
import gzip
import hashlib
import io
import json
import lzma
from compression import zstd
from http.server import BaseHTTPRequestHandler

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from stepsift.data.export.subset import write_subset
from stepsift.data.readers import json_rows
from stepsift.data.readers.files import expand_paths, list_sources
from stepsift.errors import StepsiftError
from stepsift.utils.exports import record_export
from tests.support import run_against_hub, write_jsonl

ROWS = [
    {"question": f'Café {n}; "why", then?', "response": f"One, two.\n\nIt is {n}.", "answer": f"0{n}"}
    for n in range(4)
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def format_table(delimiter=",", header=tuple(ROWS[0]), above=(), between=()):
    text = io.StringIO()
    body = [cells for row in ROWS for cells in (row.values(), *between)]
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([*above, header, *body])
    return text.getvalue()


SAVED_FORMS = {
    "bom and crlf.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "lines.json": LINES,
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=2),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "plain.csv": format_table(),
    "plain.tsv": format_table("\t"),
    "excel.CSV": "\ufeff" + format_table(";").replace("\n", "\r\n"),
    "index.tsv": format_table("\t", header=["", *ROWS[0]]).replace('\n"Caf', '\n0\t"Caf'),
    "hint.csv": "sep=;\n" + format_table(";"),
    "header case.csv": format_table(header=[" Question", "RESPONSE", "Answer "]),
    "title.csv": format_table(above=[["Questions, by topic", "", ""], ["Exported", "2024-01-02", ""], []]),
    "blank rows.csv": format_table(between=[[], ["", "", ""]]),
}


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_files_as_people_save_them_give_the_clean_result(ingest, tmp_path, name):
    (tmp_path / name).write_bytes(SAVED_FORMS[name].encode())
    result = ingest(tmp_path / name)
    assert (result["id"], result["gold"], result.rejected) == (
        ingest(ROWS)["id"],
        ["00", "01", "02", "03"],
        [],
    )


@pytest.mark.parametrize(("suffix", "codec"), [(".gz", gzip), (".zst", zstd), (".bz2", bz2), (".xz", lzma)])
@pytest.mark.parametrize("name", ["lines.json", "array.json", "plain.csv"])
def test_compressed_files(ingest, tmp_path, name, suffix, codec):
    path = tmp_path / (name + suffix)
    data = SAVED_FORMS[name].encode()
    path.write_bytes(codec.compress(data[:100]) + codec.compress(data[100:]))  # As parallel compressors write
    assert ingest(path)["id"] == ingest(ROWS)["id"]
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(StepsiftError, match="cannot be read"):
        ingest(path)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_refused_until_named(ingest, tmp_path, encoding):
    (path := tmp_path / "pool.csv").write_bytes(format_table().encode(encoding))
    with pytest.raises(StepsiftError, match=r"pool\.encoding"):
        ingest(path)
    assert ingest(path, pool__encoding=encoding)["id"] == ingest(ROWS)["id"]


def test_tables_with_loose_quoting(ingest, tmp_path):
    (path := tmp_path / "pool.tsv").write_text('question\tresponse\n"Hi" means?\tA greeting.\na\tb\tc\n')
    result = ingest(path)
    assert (result.prompts[0].question, result.reasons) == ('"Hi" means?', [(2, "malformed_line")])
    (path := tmp_path / "pool.csv").write_text('question, response\nWhy?, "A, b"\n')
    assert ingest(path)["response"] == ["A, b"]
    path.write_text('question,response\na,"open\nb,c\n')
    with pytest.raises(StepsiftError, match="quote opened on line 2"):
        ingest(path)


@pytest.mark.parametrize(
    ("body", "responses"),
    [
        (
            "a?\tAdd them.\nIt is 1.\t1\nb?\tAdd them.\n\nThen stop.\nDone.\t2\n",
            ["Add them.\nIt is 1.", "Add them.\n\nThen stop.\nDone."],
        ),
        ('"a?\tIt is 1.\t1\nb?\tIt is 2.\t2\nc is 3"\tIt is 3.\t3\n', ["It is 1.", "It is 2.", "It is 3."]),
        ('a?\t"It is 1.\t1\nb?\tIt is 2.\t2\n', ['"It is 1.', "It is 2."]),
        ("a?\tIt is 1.\nb?\tIt is 2.\t2\nc?\tIt is 3.\n", ["It is 1.", "It is 2.", "It is 3."]),
    ],
)
def test_unquoted_tsv_rows_are_neither_split_nor_merged(ingest, tmp_path, body, responses):
    (path := tmp_path / "pool.tsv").write_text(f"question\tresponse\tanswer\n{body}")
    result = ingest(path)
    assert (result["response"], result.rejected) == (responses, [])


@pytest.mark.parametrize(
    "text",
    [
        "question\tresponse\na?\tAdd them.\nIt is 1.\nb?\tIt is 2.\n",
        "question\tresponse\na?\tAdd them.\nIt is 1.\n",
        "question\tanswer\tresponse\nTom has pens.\nHow many?\t1\tIt is 1.\n",
        "question\tresponse\tanswer\na?\tAdd all of them.\nb?\tAdd all of them too.\n",
    ],
)
def test_an_ambiguous_line_break_in_unquoted_tsv_is_refused(ingest, tmp_path, text):
    (path := tmp_path / "pool.tsv").write_text(text)
    with pytest.raises(StepsiftError, match=r"line \d has fewer .* unquoted line break"):
        ingest(path)


@pytest.mark.parametrize(
    "convert", [list, np.array, lambda items: np.array(items, object), lambda items: list(np.array(items))]
)
def test_lists_as_pandas_writes_them_to_csv(ingest, tmp_path, convert):
    texts = ['It\'s "one".\n\nSo 1. ' * 9, "Two \\frac{1}{2}"]
    messages = [
        {"role": "user", "content": "Why?"},
        {"role": "assistant", "content": texts[0], "tool_calls": np.array([], object)},
    ]
    path = tmp_path / "pool.csv"
    pd.DataFrame([{"question": "Why?", "choices": convert([10, 20]), "generations": convert(texts)}]).to_csv(
        path
    )
    result = ingest(path)
    assert (result["response"], result.questions[0]) == (texts, "Why?\nA. 10\nB. 20")
    pd.DataFrame([{"messages": convert(messages)}]).to_csv(path)
    assert ingest(path)["response"] == texts[:1]


@pytest.mark.parametrize("new_writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_arrow_files_in_a_saved_dataset(ingest, tmp_path, new_writer, caplog):
    (directory := tmp_path / "dataset" / "train").mkdir(parents=True)
    for name, rows in (("data-00000-of-00001.arrow", ROWS), ("cache-1a2b.arrow", [{"input_ids": [1]}])):
        table = pa.Table.from_pylist(rows)
        with new_writer(directory / name, table.schema) as writer:
            writer.write_table(table, max_chunksize=3)
    (directory / "state.json").write_text("{}")
    assert (ingest(directory.parent)["id"], caplog.text) == (ingest(ROWS)["id"], "")


def test_parquet_with_json_cells(ingest, tmp_path):
    messages = [
        {"role": "user", "content": "Why?"},
        {"role": "assistant", "content": "So.", "reasoning": "Hm."},
    ]
    cells = [[json.dumps(message, separators=(",", ":")) for message in messages]]
    pq.write_table(
        pa.table({"messages": pa.array(cells).cast(pa.list_(pa.json_()))}), path := tmp_path / "pool.parquet"
    )
    result = ingest(path)
    assert result["response"] == ["<think>\nHm.\n</think>\n\nSo."]
    for suffix in (".parquet", ".jsonl"):
        write_subset(result.artifacts, result["id"], tmp_path / f"subset{suffix}")
    assert pq.read_table(tmp_path / "subset.parquet").equals(pq.read_table(path))
    assert json.loads((tmp_path / "subset.jsonl").read_text()) == {"messages": messages}


@pytest.mark.parametrize("chunk_size", [5, 16, 1000])
def test_a_wrapped_array_may_exceed_the_limit_of_a_row(ingest, tmp_path, monkeypatch, chunk_size):
    monkeypatch.setattr(json_rows, "CHUNK_SIZE", chunk_size)
    monkeypatch.setattr(json_rows, "MAX_ROW_CHARACTERS", 150)
    (path := tmp_path / "pool.json").write_text(
        json.dumps({"version": 1234.5e10, "data": ROWS, "splits": ["a"]})
    )
    assert len(ingest(path).traces) == 4


def test_every_file_in_a_directory_is_read_or_reported(ingest, tmp_path, caplog):
    write_jsonl(tmp_path / "pool" / "a.jsonl", ROWS[:2])
    write_jsonl(tmp_path / "elsewhere" / "b.jsonl", ROWS[2:])
    (tmp_path / "pool" / "link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere" / "cycle").symlink_to(tmp_path / "pool")
    for name in ("c.xlsx", "README.md", "figure.png"):
        (tmp_path / "pool" / name).write_bytes(b"PK\x03\x04")
    result = ingest(tmp_path / "pool")
    assert (len(result.traces), result.rejected) == (4, [])
    assert caplog.messages == [
        f"Not reading files of unsupported formats in {tmp_path}/pool: {tmp_path}/pool/c.xlsx."
    ]
    with pytest.raises(StepsiftError, match="Excel workbook"):
        ingest(tmp_path / "pool" / "c.xlsx")


def test_an_export_is_a_pool_file_only_if_named_alone_or_edited(tmp_path):
    pool, export = (str(write_jsonl(tmp_path / name, ROWS)) for name in ("all.jsonl", "best.jsonl"))
    record_export(tmp_path / "best.jsonl")
    for paths in ([str(tmp_path)], [f"{tmp_path}/*.jsonl"], [pool, export]):
        assert list_sources(paths) == [pool]
    assert list_sources([export]) == [export]
    write_jsonl(tmp_path / "best.jsonl", ROWS[:1])
    assert list_sources([str(tmp_path)]) == [pool, export]


def test_a_header_of_the_users_own_names(ingest, tmp_path):
    (path := tmp_path / "pool.csv").write_text(",Frage,Antwort,ok\n0,Why?,So.,correct\n")
    assert ingest(path, pool__question=["Frage"], pool__response=["Antwort"])["response"] == ["So."]


def test_directories_and_globs_may_mix_formats(ingest, tmp_path):
    directory = tmp_path / "data [v2]"
    write_jsonl(directory / "deep" / "a.jsonl", ROWS[:2])
    pq.write_table(pa.Table.from_pylist(ROWS[2:]), directory / "b.parquet")
    for name in ("README.md", "dataset_info.json", ".hidden.json"):
        (directory / name).write_text("{}")
    assert len(ingest(directory, directory / "b.parquet").traces) == 4
    assert (
        ingest(tmp_path / "data*" / "**" / "*.jsonl")["source"] == [str(directory / "deep" / "a.jsonl")] * 2
    )
    with pytest.raises(StepsiftError, match="does not exist"):
        ingest(tmp_path / "nothing.jsonl")


def test_bad_lines_are_rejected_with_their_numbers(ingest, tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_ROW_CHARACTERS", 300_000)
    lines = [
        b'{"question": "a", "response": "b"}',
        b"",
        b'{"question": "a", "resp',
        b"[1, 2]",
        b'{"question": "caf\xe9", "response": "b"}',
        b'{"question": "a", "response": "\\ud83d"}',
        b'{"question": "a", "response": "b", "x": ' + b"[" * 70 + b"]" * 70 + b"}",
        b"[" * 200_000,
        b'{"question": "' + b"a" * 700_000 + b'"}',
        b'{"question": "a", "response": {"b": 1}}',
        b'{"question": " ", "response": "b"}',
        b'{"other": 1}',
        b'{"question": "a", "response": "c"}',
    ]
    (path := tmp_path / "pool.jsonl").write_bytes(b"\n".join(lines))
    result = ingest(path)
    assert result["row"] == [1, 13]
    reasons = ["malformed_line"] * 3 + ["invalid_text"] + ["nested_too_deep"] * 2 + ["row_too_large"]
    assert result.reasons == list(enumerate([*reasons, "no_response", "no_question", "unknown_layout"], 3))


def test_arrays_are_read_across_blocks_and_refused_when_truncated(ingest, tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "CHUNK_SIZE", 16)
    (path := tmp_path / "pool.json").write_text(text := json.dumps(ROWS, indent=1))
    assert len(ingest(path).traces) == 4
    for end, message in ((-2, "never closed"), (-12, "line 20 is not JSON")):
        path.write_text(text[:end])
        with pytest.raises(StepsiftError, match=message):
            ingest(path)


COMMIT = "ab" * 20


def build_hub_handler(files, requests):
    """Return a handler for the routes that a download from the dataset team/pool uses."""

    class HubHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            body, error_code = None, "RepoNotFound"
            if "team/pool/tree/" in self.path:
                entries = [
                    {"type": "file", "path": name, "size": len(data), "oid": "c" * 40}
                    for name, data in files.items()
                ]
                body = json.dumps(entries).encode()
            elif self.path.startswith("/api/datasets/team/pool"):
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": "team/pool", "sha": COMMIT, "siblings": siblings}).encode()
            elif "team/pool" in self.path:
                body, error_code = files.get(self.path.partition(f"{COMMIT}/")[2]), "EntryNotFound"
            self.send_response(404 if body is None else 200)
            self.send_header("X-Error-Code", error_code)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body or b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    return HubHandler


@pytest.mark.slow
def test_hub_datasets_are_pinned_and_downloaded_only_as_needed(tmp_path):
    Image.new("RGB", (8, 8)).save(image := io.BytesIO(), "PNG")
    rows = [
        row | {"image": name}
        for row, name in zip(ROWS, ("a.png", "images/b.png", "missing.png"), strict=False)
    ]
    files = {
        "data/train.jsonl": "\n".join(map(json.dumps, rows)).encode(),
        "data/test.jsonl": b"{}",
        "README.md": b".",
    }
    files |= dict.fromkeys(("data/a.png", "images/b.png"), image.getvalue())
    script = f"""
from pathlib import Path
from stepsift.data.parsing import parse_pool
from stepsift.data.readers.files import list_sources, pin_revision
from stepsift.errors import StepsiftError
from stepsift.settings.pool import PoolSettings
from stepsift.utils.storage import read_table
print(pin_revision("hf://team/pool"))
print(*list_sources(["hf://datasets/team/pool@refs/convert/parquet/data"]))
(file,) = parse_pool(PoolSettings(paths=["hf://datasets/team/pool@main/data/train*"]), Path({str(tmp_path)!r}))
print(file.metadata["source"], read_table(file.parts[0])["row"].to_pylist(), read_table(file.rejected)["reason"][0])
try:
    pin_revision("hf://datasets/team/other")
except StepsiftError as error:
    print(error)
"""
    requests, uri = [], f"hf://datasets/team/pool@{COMMIT}"
    result = run_against_hub(build_hub_handler(files, requests), script, tmp_path)
    assert result.stdout.splitlines() == [
        uri,
        f"{uri}/data/test.jsonl {uri}/data/train.jsonl",
        f"{uri}/data/train.jsonl [1, 2] missing_image",
        "hf://datasets/team/other is not on the Hugging Face Hub. If it is private, set HF_TOKEN.",
    ], result.stderr
    assert "/api/datasets/team/pool/revision/refs%2Fconvert%2Fparquet" in requests
    assert not [path for path in requests if path.endswith("test.jsonl")]


@pytest.mark.parametrize("pattern", ["", "*", "**/*.jsonl", "*/*", "**"])
def test_directories_and_globs_skip_results_and_nothing_else(pattern, tmp_path):
    markers = {"scores": ".cache/locks", "workspace": ".stepsift", "teacher": "logs"}
    for name, marker in markers.items():
        (tmp_path / name / marker).mkdir(parents=True)
        (tmp_path / name / "params.yaml").touch()
        write_jsonl(tmp_path / name / "rows.jsonl", ROWS)
    assert [file.path for file in expand_paths([str(tmp_path / pattern)])] == [
        tmp_path / "teacher" / "rows.jsonl"
    ]
    assert len(expand_paths([str(tmp_path / "workspace" / "*.jsonl")])) == 1
    with pytest.raises(StepsiftError, match="holds stepsift's results"):
        expand_paths([str(tmp_path / "scores")])
