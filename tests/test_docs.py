"""The manual against the product."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from stepsift.demo.student import write_student
from stepsift.settings.file import iterate_fields
from stepsift.settings.reference import render_reference
from tests.support import SMOLLM, STEPSIFT, read_jsonl, write_jsonl

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


@pytest.fixture(scope="module")
def byte_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    write_student([], directory)
    return directory


def run_examples(page, model_directory, working_directory):
    """Run a page's `sh` and `python` blocks, with a tiny model in place of the pretrained one."""
    environment = os.environ | {"PATH": f"{Path(STEPSIFT).parent}{os.pathsep}{os.environ['PATH']}"}
    text = (ROOT / page).read_text(encoding="utf-8")
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
        if code.startswith("make "):
            # These run this very test, so only check that they are targets.
            targets = re.findall(r"^make (\S+)", code, re.MULTILINE)
            command, directory = ["make", "--dry-run", *targets], ROOT
        else:
            shell = ["bash", "-ec"] if language == "sh" else [sys.executable, "-c"]
            command, directory = [*shell, code.replace(SMOLLM, str(model_directory))], working_directory
        result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, code + result.stdout + result.stderr
        assert "Warning" not in result.stderr
        assert "leaked" not in result.stderr


@pytest.mark.slow
@pytest.mark.extended
def test_the_commands_of_the_guide_and_the_readme_run(byte_model, tmp_path):
    for page in ("docs/guide.md", "README.md"):
        run_examples(page, byte_model, tmp_path)
    assert len({row["question"] for row in read_jsonl(tmp_path / "best.jsonl")}) == 30
    roles = [turn["role"] for turn in read_jsonl(tmp_path / "train.jsonl")[0]["messages"]]
    assert roles == ["user", "assistant"]
    assert len(read_jsonl(tmp_path / "week-1" / "subset.jsonl")) == 30
    assert len(read_jsonl(tmp_path / "ws" / "artifacts" / "subset.jsonl")) == 33


@pytest.mark.slow
def test_the_recipes_run(byte_model, tmp_path):
    def build_response(number, answer):
        return f"<think>\nTwice {number} is {answer}.\n</think>\n\nIt is \\boxed{{{answer}}}."

    problems = [
        {
            "problem": f"Double {number}.",
            "answer": str(2 * number),
            "generations": [build_response(number, 2 * number + error) for error in (1, 0)],
            "correctness_math_verify": [False, True],
        }
        for number in range(5)
    ]
    write_jsonl(tmp_path / "openr1.jsonl", problems)
    rewarded = [
        {
            "question": f"Double {row // 4}.",
            "response": f"Try {row}. " + build_response(row // 4, row // 4 * 2),
        }
        | {"reward": row, "verified": row % 2 == 0, "difficulty": row % 5}
        for row in range(60)
    ]
    write_jsonl(tmp_path / "rewarded.jsonl", rewarded)
    run_examples("docs/recipes.md", byte_model, tmp_path)

    right = {problem["generations"][1] for problem in problems}
    assert {row["messages"][-1]["content"] for row in read_jsonl(tmp_path / "sft.jsonl")} == right
    assert {row["chosen"][0]["content"] for row in read_jsonl(tmp_path / "pairs.jsonl")} == right
    assert [row["reward"] for row in read_jsonl(tmp_path / "top.jsonl")] == [
        58,
        54,
        48,
        44,
        38,
        34,
        28,
        24,
        18,
        14,
    ]
    assert [row["reward"] % 4 for row in read_jsonl(tmp_path / "spread.jsonl")] == [3] * 10


def test_the_settings_page_is_what_the_code_writes():
    expected = render_reference() + "\n"
    assert (ROOT / "docs" / "settings.md").read_text(encoding="utf-8") == expected, "run `make docs`"


def test_pages_name_only_settings_files_and_headings_that_exist():
    keys = {key for key, _ in iterate_fields()}
    sections = "|".join({key.partition(".")[0] for key in keys})
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        names = set(re.findall(rf"(?:`|--set )((?:{sections})\.[a-z_]+)[`=:]", text))
        file_suffixes = (".parquet", ".jsonl", ".json", ".html", ".py")
        assert {name for name in names if not name.endswith(file_suffixes)} <= keys, page
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            path = page.parent / target if target else page
            assert path.exists(), f"{page} links to {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
                anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
                assert anchor in anchors, f"{page} links to {target}#{anchor}"
