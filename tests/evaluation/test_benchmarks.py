import pytest

from stepsift import StepsiftError
from stepsift.evaluation.benchmarks import get_benchmark_names, load_benchmarks
from stepsift.evaluation.checks import check_evaluation
from stepsift.grading.grader import Grader
from tests.evaluation.support import ROWS, prepare_evaluation
from tests.support import settings_with, write_jsonl


def test_a_sample_of_questions_does_not_depend_on_their_order(tmp_path):
    def sample_questions(rows):
        settings, _ = prepare_evaluation(tmp_path, "unused", rows, max_questions=2)
        return {problem.prompt.question for problem in load_benchmarks(settings, tmp_path)[0].problems}

    assert len(sample_questions(ROWS)) == 2
    assert sample_questions(ROWS) == sample_questions(ROWS[::-1])


def test_benchmarks_get_distinct_names():
    paths = ["gsm8k/test.jsonl", "math/test.jsonl.gz", "other/math/test.jsonl", "aime24.jsonl.xz"]
    assert list(get_benchmark_names(paths).values()) == ["gsm8k-test", "math-test", "math-test-3", "aime24"]


@pytest.mark.parametrize(
    "fields",
    [{}, {"answer": "Plants turn light, water and carbon dioxide into the sugar on which they live."}],
)
def test_a_benchmark_that_cannot_be_graded_is_refused(tmp_path, fields):
    write_jsonl(tmp_path / "test.jsonl", [{"question": f"Explain topic {n}.", **fields} for n in range(3)])
    with pytest.raises(StepsiftError, match=r"only 0 of its 3 .*evaluate\.grader"):
        check_evaluation(settings_with({"evaluate.benchmarks": ["test.jsonl"]}), tmp_path, root=tmp_path)

    (tmp_path / "grader.py").write_text("def grade(generation): return True")
    values = {"evaluate.benchmarks": ["test.jsonl"], "evaluate.grader": "grader.py:grade"}
    check_evaluation(settings_with(values), tmp_path, root=tmp_path)


def test_a_hold_out_that_cannot_be_graded_is_only_reported(tmp_path, caplog):
    write_jsonl(tmp_path / "heldout.jsonl", [{"question": "Write a poem.", "response": "Roses are red."}])
    check_evaluation(settings_with({"evaluate.benchmarks": ["heldout.jsonl"]}), tmp_path, root=tmp_path)
    assert "only its reference loss" in caplog.text


def test_a_few_missing_golds_are_accepted(tmp_path):
    settings, _ = prepare_evaluation(tmp_path, "unused", [*ROWS, {"question": "Why?", "answer": ""}])
    check_evaluation(settings, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "question_count", "ungradable_count"),
    [
        ("gsm8k/test.jsonl", 1319, 0),
        ("benchmarks/math500.jsonl", 500, 0),
        ("benchmarks/aime24.jsonl", 30, 0),
        ("benchmarks/aime25.jsonl", 30, 0),
        ("benchmarks/amc23.jsonl", 40, 0),
        ("benchmarks/olympiadbench.jsonl", 675, 2),
    ],
)
def test_published_benchmarks_accept_their_own_answers(
    tmp_path, shared_data, path, question_count, ungradable_count
):
    (benchmark,) = load_benchmarks(
        settings_with({"evaluate.benchmarks": [str(shared_data / path)]}), tmp_path
    )
    with Grader() as grader:
        outcomes = [
            grader.grade(problem.gold, f"\\boxed{{{problem.gold}}}", question=problem.prompt.question).outcome
            for problem in benchmark.problems
        ]
    assert outcomes.count("correct") == question_count - ungradable_count
    assert outcomes.count("bad_reference") == ungradable_count
