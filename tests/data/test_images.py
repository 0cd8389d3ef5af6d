import base64
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from stepsift.data.benchmarks import HELD_OUT_FILE, hold_out_questions, read_benchmark
from stepsift.data.export.subset import write_subset
from stepsift.data.messages import get_message_text
from stepsift.errors import StepsiftError
from stepsift.tasks.ingest import get_pool_state
from tests.support import read_jsonl, settings_with, write_jsonl


def write_image(path, color, size=(8, 8)):
    path.parent.mkdir(exist_ok=True)
    Image.new("RGB", size, color).save(path)
    return path.read_bytes()


def build_row(images, question="<image>Color?"):
    return {"question": question, "response": "Red.", "images": images}


def build_conversation(*parts):
    content = [*parts, {"type": "text", "text": "Color?"}]
    return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "Red."}]}


def test_every_way_to_give_an_image_gives_the_same_trace(ingest, tmp_path):
    data = write_image(tmp_path / "a.png", "red")
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    records = [
        build_row("a.png"),
        build_row(["a.png"]),
        build_row([str(tmp_path / "a.png")], "Color?"),
        {"image_url": "a.png", "instruction": "<image1>Color?", "output": "Red."},
        build_conversation({"type": "image_url", "image_url": {"url": "a.png"}}),
        build_conversation({"type": "image_url", "image_url": {"url": url}}),
        build_conversation({"type": "image"}) | {"images": ["a.png"]},
    ]
    (expected,) = ingest(records[:1])["id"]
    assert [ingest([record])["id"] for record in records] == [[expected]] * len(records)
    for cell in (data, [{"bytes": data, "path": "missing.png"}]):
        pq.write_table(pa.Table.from_pylist([build_row(cell)]), path := tmp_path / "pool.parquet")
        for suffix in ("jsonl", "parquet"):
            write_subset(ingest(path).artifacts, [expected], subset := tmp_path / "out" / f"subset.{suffix}")
            assert ingest(subset)["id"] == [expected]


def test_placeholders_set_the_order(ingest, tmp_path):
    red, blue = write_image(tmp_path / "red.png", "red"), write_image(tmp_path / "blue.png", "blue")
    result = ingest(
        [
            build_row(["red.png", "blue.png"], "Is <image2> like <image1> or <image3>?"),
            build_row([], "No <image>."),
        ]
    )
    first, second = result.prompts
    assert get_message_text(first.messages[0], "@") == "Is @ like @ or <image3>?"
    assert [(result.artifacts.images / name).read_bytes() for name in first.images] == [blue, red]
    assert second.messages[0]["content"] == "No <image>."


def test_bad_images_reject_their_traces(ingest, tmp_path):
    write_image(tmp_path / "good.png", "red")
    write_image(tmp_path / "large.png", "red", (40, 40))
    (tmp_path / "truncated.jpg").write_bytes(write_image(tmp_path / "truncated.jpg", "red", (30, 30))[:-12])
    (tmp_path / "text.png").write_text("no image")
    rows = [
        *map(build_row, ["good.png", "missing.png", "truncated.jpg", "text.png", "large.png", "a\0b", "."]),
        build_row("good.png", "<image><image>"),
    ]
    reasons = ["missing_image", "corrupt_image", "corrupt_image", "oversized_image", *["missing_image"] * 3]
    assert ingest(rows, pool__max_image_pixels=1000).reasons == list(enumerate(reasons, 2))


def test_paths_may_start_from_a_setting(ingest, tmp_path):
    write_image(tmp_path / "pictures" / "a.png", "red")
    assert not ingest([build_row("a.png")], pool__image_root=str(tmp_path / "pictures")).rejected


def test_urls_are_fetched_only_when_asked(ingest, tmp_path):
    write_image(tmp_path / "a.png", "red")
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *arguments):
            requests.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        rows = [
            build_row(f"http://127.0.0.1:{server.server_port}/{name}") for name in ("a.png", "missing.png")
        ]
        assert (ingest(rows).reasons, requests) == ([(1, "image_url"), (2, "image_url")], [])
        fetched = ingest(rows, pool__fetch_urls=True)
        server.shutdown()
    assert (fetched["id"], fetched.reasons) == (ingest([build_row("a.png")])["id"], [(2, "missing_image")])


def test_an_images_bytes_are_part_of_the_id_and_the_state(ingest, tmp_path):
    write_image(tmp_path / "a.png", "red")
    write_image(tmp_path / "b.png", "blue")
    rows = [build_row("a.png"), build_row("b.png"), build_row("late.png")]
    before = ingest(rows)
    settings = settings_with({"pool.paths": [str(tmp_path / "pool.jsonl")]})
    state = get_pool_state(settings, before.artifacts)
    write_image(tmp_path / "b.png", "green")
    assert get_pool_state(settings, before.artifacts) != state
    assert [old == new for old, new in zip(before["id"], ingest(rows)["id"], strict=True)] == [True, False]
    write_image(tmp_path / "late.png", "white")
    assert not ingest(rows).rejected


def test_the_same_words_with_another_image_are_no_overlap(ingest, tmp_path):
    write_image(tmp_path / "a.png", "red")
    write_image(tmp_path / "b.png", "blue")
    question = "Which color does the square have? <image>"
    benchmark = write_jsonl(tmp_path / "test.jsonl", [build_row("a.png", question)])
    rows = [
        build_row("a.png", f"Look closely. {question}"),
        build_row("b.png", question),
        build_row(None, question),
    ]
    assert ingest(rows, evaluate__benchmarks=[str(benchmark)]).reasons == [(1, "benchmark_overlap")]


@pytest.mark.parametrize("format", ["records", "trl", "sharegpt"])
@pytest.mark.parametrize("directory", ["elsewhere/deep", "results"])
def test_an_exported_subset_finds_its_images(ingest, tmp_path, format, directory):
    write_image(tmp_path / "data" / "a.png", "red")
    write_image(tmp_path / "b.png", "blue")
    result = ingest(
        write_jsonl(
            tmp_path / "data" / "pool.jsonl",
            [build_row("a.png"), build_row(["../b.png"]), build_row([], "Why?")],
        )
    )
    stored = sorted(result.artifacts.images.iterdir())
    write_subset(result.artifacts, result["id"], subset := tmp_path / directory / "subset.jsonl", format)
    assert sorted(result.artifacts.images.iterdir()) == stored
    if (format, directory) == ("records", "elsewhere/deep"):
        assert read_jsonl(subset)[0] == build_row("a.png")
    assert ingest(subset)["id"] == result["id"]


def test_an_export_replaces_no_other_image(ingest, tmp_path):
    write_image(tmp_path / "a.png", "red")
    other = write_image(tmp_path / "out" / "a.png", "blue")
    result = ingest([build_row("a.png")])
    write_subset(result.artifacts, result["id"], subset := tmp_path / "out" / "subset.jsonl")
    assert ((tmp_path / "out" / "a.png").read_bytes(), ingest(subset)["id"]) == (other, result["id"])


def test_an_export_is_refused_if_its_fallback_path_is_taken(ingest, tmp_path):
    write_image(tmp_path / "a.png", "red")
    result = ingest([build_row("a.png")])
    (path := tmp_path / "images" / result.prompts[0].images[0]).parent.mkdir()
    path.write_text("notes")
    with pytest.raises(StepsiftError, match="another file"):
        write_subset(result.artifacts, result["id"], tmp_path / "subset.jsonl", "trl")
    assert (path.read_text(), (tmp_path / "subset.jsonl").exists()) == ("notes", False)


def test_held_out_questions_keep_their_images(ingest, tmp_path):
    for color in ("red", "blue"):
        write_image(tmp_path / f"{color}.png", color)
    result = ingest([build_row(f"{color}.png", "Is <image1> as in <image2>?") for color in ("red", "blue")])
    target = tmp_path / "workspace" / HELD_OUT_FILE
    hold_out_questions(
        settings_with({"pool.paths": [str(tmp_path / "pool.jsonl")]}), result.artifacts, target
    )
    (problem,) = read_benchmark(target, tmp_path / "stored")
    assert problem.id in result["question_id"]
    assert (tmp_path / "stored" / problem.prompt.images[0]).exists()


@pytest.mark.slow
def test_real_image_pools(ingest, shared_data, tmp_path):
    result = ingest(shared_data / "multimodal" / "mmathcot_layout.jsonl")
    assert [len(prompt.images) for prompt in result.prompts] == [1] * 400
    problems = read_benchmark(shared_data / "multimodal" / "pool.jsonl", tmp_path / "stored")
    assert (len(problems), problems[0].gold) == (400, "60")
