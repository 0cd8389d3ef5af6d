import re
from collections import Counter

import pytest

from stepsift.demo.generate import write_demo
from stepsift.demo.problems import OPERATIONS
from stepsift.demo.solutions import FLAWS, STYLES
from stepsift.errors import StepsiftError
from tests.support import read_jsonl


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    write_demo(directory)
    return read_jsonl(directory / "pool.jsonl"), read_jsonl(directory / "test.jsonl")


def are_calculations_correct(text):
    calculations = re.findall(r"(\d+) ([-+*/]) (\d+) = (\d+)", text)
    return len(calculations) >= 2 and all(
        OPERATIONS[sign](int(a), int(b)) == int(c) for a, sign, b, c in calculations
    )


def parse_answer(text):
    match = re.search(r"answer(?: is|:) (?:\$\\boxed\{)?(-?\d+)", text)
    return match and match[1]


def test_a_users_file_is_not_replaced(tmp_path):
    (tmp_path / "test.jsonl").write_text("mine")
    with pytest.raises(StepsiftError, match="would be replaced"):
        write_demo(tmp_path, questions=1)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_seed_decides_and_a_larger_pool_extends_a_smaller(demo, tmp_path):
    pool, test = demo
    write_demo(tmp_path, questions=10)
    assert (read_jsonl(tmp_path / "pool.jsonl"), read_jsonl(tmp_path / "test.jsonl")) == (pool[:40], test)
    write_demo(tmp_path / "other", seed=1, questions=10)
    assert read_jsonl(tmp_path / "other" / "pool.jsonl") != pool[:40]


def test_the_test_set_is_right_and_apart_from_the_pool(demo):
    pool, test = demo
    assert not {row["question"] for row in pool} & {row["question"] for row in test}
    assert all(parse_answer(row["solution"]) == row["answer"] for row in test)
    assert all(are_calculations_correct(row["solution"]) for row in test)


def test_labels_describe_the_responses(demo):
    pool, _ = demo
    sound = [row for row in pool if row["flaw"] == "none"]
    assert all(row["correct"] and are_calculations_correct(row["response"]) for row in sound)
    gold = {row["question"]: parse_answer(row["response"]) for row in sound}
    for row in pool:
        if row["question"] in gold:
            assert row["correct"] == (parse_answer(row["response"]) == gold[row["question"]])


def test_every_style_has_every_flaw(demo):
    pool, _ = demo
    counts = Counter((row["teacher"], row["flaw"]) for row in pool)
    assert all(counts[style, flaw] for style in STYLES for flaw in FLAWS)
    assert all(0.5 < counts[style, "none"] / (len(pool) / len(STYLES)) < 0.75 for style in STYLES)
