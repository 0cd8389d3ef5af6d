import base64
import html
import io
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pandas as pd
import pytest
from PIL import Image
from typer.testing import CliRunner

from stepsift.analysis.drift import save_previous_ids
from stepsift.cli import app
from stepsift.reports.explain import build_explanation, print_explanation
from stepsift.reports.mathml import render_formulas
from stepsift.reports.report import build_report
from stepsift.reports.summary import render_summary_markdown
from stepsift.settings.file import override_settings
from stepsift.tasks.report import run_report
from stepsift.utils.storage import read_table, write_table
from tests.reports.support import MARKUP, generate_pool_rows, score_pool
from tests.tiny_vision import save_tiny_smolvlm

POOL_SECTIONS = ["verdict", "quality", "funnel", "coverage", "distributions", "columns", "pairs"]


def list_sections(page):
    return re.findall(r'<(?:header|section) id="(\w+)"', page)


def get_section(page, name):
    return re.search(rf'<section id="{name}">(.*?)</section>', page, re.DOTALL)[1]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_the_page_of_a_study(studied):
    settings, artifacts = studied
    files_before = read_files(artifacts.root)
    report = build_report(settings, artifacts)
    assert read_files(artifacts.root) == files_before
    page = report.html
    assert list_sections(page) == [*POOL_SECTIONS, "budget", "benchmarks", "diagnosis", "traces"]
    assert "<h1>The selected subset beats a random one</h1>" in page
    assert report.metrics["pool"]["eligible"] == 36 and report.metrics["quality"]["subset"]["flawed"] == 0
    assert sum(topic["selected_questions"] for topic in report.metrics["topics"]["largest"]) == 8
    assert "<script" not in page and "<math>" in page
    assert not re.search(r'(?:src|href)="(?!data:|#)', page)
    assert str(artifacts.root) not in page
    assert MARKUP in "".join(ElementTree.fromstring(report.plots["benchmarks"]).itertext())

    selection = pd.read_parquet(artifacts.selection).set_index("id")
    example_ids, pair_ids = (
        re.findall("<code>([0-9a-f]+)</code>", get_section(page, name)) for name in ("traces", "pairs")
    )
    assert example_ids == selection.index[[0, 1, 2, 6, 7, 8, 9, 39, 38, 37]].tolist()
    assert selection["selected"][pair_ids[-2:]].tolist() == [True, False]
    assert pd.read_parquet(artifacts.scores).set_index("id")["question_id"][pair_ids[-2:]].nunique() == 1

    run_report(settings, artifacts)
    assert artifacts.report.read_text() == page
    assert {path.stem: path.read_text() for path in artifacts.plots.iterdir()} == report.plots
    assert "| selected | 8 |" in render_summary_markdown(artifacts)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_shows_users_text_as_text(studied, tmp_path):
    settings, artifacts = studied
    run_report(settings, artifacts)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom enable-logging=stderr"
    flags += " no-sandbox" if os.geteuid() == 0 else ""
    command = [
        "chromium",
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    browser = subprocess.run(
        [*command, artifacts.report.as_uri()], capture_output=True, text=True, timeout=120
    )
    assert "<title>stepsift report</title>" in browser.stdout
    assert browser.stdout.count("<svg") == len(list(artifacts.plots.iterdir()))
    assert html.escape(MARKUP, quote=False) in browser.stdout
    assert "CONSOLE" not in browser.stderr


def test_a_score_directory_without_a_selection(scored):
    _, artifacts = scored
    result = CliRunner().invoke(app, ["report", str(artifacts.root), "--set", "select.method=grace"])
    assert "grace would keep 8 of 40 valid traces" in result.output
    assert list_sections(artifacts.report.read_text()) == [*POOL_SECTIONS, "diagnosis", "traces"]
    assert not artifacts.subset.exists()


def test_a_pool_without_a_forward_pass(tmp_path, tiny_model, capsys):
    settings, artifacts = score_pool(tmp_path, tiny_model, generate_pool_rows(), {"score.engine": "none"})
    report = build_report(settings, artifacts)
    assert report.plots.keys() == {"length_histogram", "score_histogram", "step_length", "topic_map"}
    assert report.metrics["pool"]["ineligible_by_reason"] == {"wrong_by_gold": 4}
    print_explanation(build_explanation(settings, artifacts, "pool.jsonl:2"))
    for text in (report.html, capsys.readouterr().out):
        assert "of its question" in text and not re.search(r"\b(nan|None)\b", text)


def test_a_selection_by_the_users_column_is_named_and_escaped(scored):
    settings, artifacts = scored
    values = {"select.by": "reward + length('<i>')", "select.where": "reward < 1"}
    report = build_report(override_settings(settings, values), artifacts)
    assert report.metrics["pool"]["ineligible_by_reason"] == {"filtered": 20}
    assert report.metrics["columns"]["reward"]["quartiles"]["subset"] == pytest.approx([0.8, 0.85, 0.9])
    assert (
        "<h1>reward + length(&#39;&lt;i&gt;&#39;) would keep 4 of" in report.html and "<i>" not in report.html
    )


def test_a_pool_of_one_trace_without_steps(tmp_path, tiny_model):
    settings, artifacts = score_pool(tmp_path, tiny_model, [{"question": "One?", "response": "1"}])
    for method in ("sift", "grace"):
        page = build_report(override_settings(settings, {"select.method": method}), artifacts).html
        assert not re.search(r"\b(nan|None)\b(?! of)", page)


@pytest.mark.slow
def test_images_are_shown(tmp_path):
    Image.new("RGB", (900, 300), "red").save(tmp_path / "red.png")
    rows = [{"question": "Colour?", "image": "red.png", "response": "Look.\nIt is red.\nA: red"}]
    settings, artifacts = score_pool(tmp_path, save_tiny_smolvlm(tmp_path / "model"), rows)
    explanation_path = tmp_path / "trace.html"
    arguments = ["explain", str(artifacts.root), "pool.jsonl:1", "--html", str(explanation_path)]
    output = CliRunner().invoke(app, arguments, env={"FORCE_COLOR": "1", "COLORTERM": "truecolor"}).output
    assert "38;2;255;0;0" in output
    assert str(next(artifacts.images.iterdir())) in output
    for page in (build_report(settings, artifacts).html, explanation_path.read_text()):
        (encoded,) = re.findall('src="data:image/jpeg;base64,([^"]+)"', page)
        image = Image.open(io.BytesIO(base64.b64decode(encoded)))
        assert image.size == (640, 213)
        assert image.getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=3)


def test_drift_has_a_section(scored):
    settings, artifacts = scored
    scores = read_table(artifacts.scores)
    write_table(scores[:30], artifacts.scores)
    save_previous_ids(artifacts)
    write_table(scores, artifacts.scores)
    run_report(settings, artifacts)
    assert "drift" in list_sections(artifacts.report.read_text())
    assert "added 10 traces and removed 0" in render_summary_markdown(artifacts)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"So $\frac{1}{2}$.", "<math><mfrac>"),
        (r"\(x^2\)", "<math><msup>"),
        ("$$x^2$$", '<math display="block"><msup>'),
        (r"\[\sqrt{2}\]", '<math display="block"><msqrt>'),
        (r"\boxed{7}", "<math><menclose"),
        (r"\begin{align*}a &= b\end{align*}", "<mtable"),
        (r"$a<b$ <i>", "<mo>&lt;</mo><mi>b</mi></math></span> &lt;i&gt;"),
    ],
)
def test_formulas_become_mathml(text, expected):
    assert expected in render_formulas(text)


@pytest.mark.parametrize(
    "text",
    [
        "It costs $5 and then $7.",
        "`$x^2$` and\n```sh\necho $a$b\n```",
        "$x = 5% of y$",
        r"$\href{javascript:run()}{x}$",
        r"$\unknown{x}$ and $x^{$",
        r"$\def\a#1{#1#1}\a{\a{x}}$",
        "$" + "{" * 50_000 + "x" + "}" * 50_000 + "$",
    ],
    ids=lambda text: text[:20],
)
def test_other_text_stays_as_it_was_written(text):
    assert html.unescape(render_formulas(text)) == text


@pytest.mark.parametrize(
    "command", ["text", "operatorname", "mathrm", "tag", "label", "color", "textcolor", "fbox"]
)
def test_a_formula_cannot_add_markup(command):
    for argument in ("<script>run()</script>", '" onclick="run()', "</math><img src=x>"):
        formula = rf"\begin{{align}}\{command}{{{argument}}}{{x}}\end{{align}}"
        for element in ElementTree.fromstring(f"<p>{render_formulas(formula)}</p>").iter():
            assert element.tag not in ("script", "img") and "onclick" not in element.attrib
