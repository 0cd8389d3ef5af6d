import pytest

from stepsift.data.benchmarks import HELD_OUT_FILE, hold_out_questions, read_benchmark
from stepsift.errors import StepsiftError
from stepsift.grading.grader import Grader
from tests.support import settings_with, write_jsonl


@pytest.mark.parametrize(
    ("name", "question_count", "first_gold", "solution_count"),
    [
        ("benchmarks/aime24.jsonl", 30, "204", 30),
        ("benchmarks/aime25.jsonl", 30, "468", 0),
        ("benchmarks/amc23.jsonl", 40, "27", 0),
        ("benchmarks/math500.jsonl", 500, "\\left( 3, \\frac{\\pi}{2} \\right)", 500),
        ("benchmarks/olympiadbench.jsonl", 675, "2", 675),
        ("gsm8k/test.jsonl", 1319, "18", 1319),
        ("gsm8k/model_solutions.jsonl", 900, "18", 900),
        ("layouts/verl_prompt_only.parquet", 20, "142", 0),
        ("layouts/aqua_rationale.jsonl", 20, "A", 20),
    ],
)
def test_published_benchmarks(shared_data, tmp_path, name, question_count, first_gold, solution_count):
    problems = read_benchmark(shared_data / name, tmp_path)
    assert (len(problems), problems[0].gold) == (question_count, first_gold)
    assert all(problem.gold for problem in problems)
    assert sum(problem.solution is not None for problem in problems) == solution_count


def test_a_pool_gives_one_problem_a_question_with_a_correct_solution(tmp_path):
    rows = [{"question": "3 + 4?", "response": f"The answer is {n}.", "answer": "7"} for n in (8, 7)]
    (problem,) = read_benchmark(write_jsonl(tmp_path / "test.jsonl", rows), tmp_path)
    assert (problem.gold, problem.solution) == ("7", "The answer is 7.")


def test_choices_are_shown_and_an_index_becomes_a_letter(tmp_path):
    row = {"question": "Colour?", "choices": ["red", "blue"], "answer": 1}
    (problem,) = read_benchmark(write_jsonl(tmp_path / "test.jsonl", [row]), tmp_path)
    assert (problem.prompt.question, problem.gold) == ("Colour?\nA. red\nB. blue", "B")


def test_a_benchmark_may_use_the_pools_column_names(tmp_path):
    pool = settings_with({"pool.question": ["q"], "pool.gold": "key"}).pool
    (problem,) = read_benchmark(
        write_jsonl(tmp_path / "test.jsonl", [{"q": "Why?", "key": 3}]), tmp_path, pool
    )
    assert (problem.prompt.question, problem.gold) == ("Why?", "3")


def test_an_unreadable_row_is_an_error(tmp_path):
    (path := tmp_path / "test.jsonl").write_text('{"question": "a", "answer": 1}\n{"question"\n')
    with pytest.raises(StepsiftError, match="Row 2 of the benchmark"):
        read_benchmark(path, tmp_path)


def test_held_out_questions_and_later_copies_are_rejected(ingest, tmp_path):
    rows = [{"question": f"What is {n} + 1?", "answer": f"Add one to it.\n#### {n + 1}"} for n in range(30)]
    artifacts, output_path = ingest(rows).artifacts, tmp_path / HELD_OUT_FILE
    settings = settings_with({"pool.paths": [str(tmp_path / "pool.jsonl")]})
    assert hold_out_questions(settings, artifacts, output_path) == 3
    original_bytes, problems = output_path.read_bytes(), read_benchmark(output_path, tmp_path)
    assert all(problem.solution.endswith(f"#### {problem.gold}") for problem in problems)
    write_jsonl(tmp_path / "pool.jsonl", rows[::-1])
    hold_out_questions(settings, artifacts, output_path)
    assert output_path.read_bytes() == original_bytes

    later_copy = {"question": problems[0].prompt.question, "answer": "Count on by one.\n#### 0"}
    result = ingest(
        [*rows, later_copy], evaluate__benchmarks=[str(output_path)], clean__benchmark_overlap=False
    )
    assert [reason for _, reason in result.reasons] == ["held_out"] * 4
    assert not {problem.id for problem in problems} & set(result["question_id"])


@pytest.mark.parametrize(
    ("responses", "expected"),
    [
        (["The answer is 2.", "The answer is 2!", "So it is 0.5.", "Answer: 1/2", r"\boxed{\frac12}"], "0.5"),
        (["Halve it. So it is 18 eggs.", "I do not know."], "18"),
        (["The answer is 2.", "The answer is 3."], None),
        (["```python\nprint(1)\n```"], None),
    ],
)
def test_a_missing_gold_comes_from_a_vote(tmp_path, responses, expected):
    rows = [{"question": "How much is it?", "response": response} for response in responses]
    (problem,) = read_benchmark(write_jsonl(tmp_path / "test.jsonl", rows), tmp_path)
    assert problem.gold == expected


QUESTION = "How many legs has a spider?"
PUBLISHED_LAYOUTS = {
    "mmlu": {"question": QUESTION, "subject": "biology", "choices": ["1", "2", "8", "3"], "answer": 2},
    "mmlu_pro": {
        "question_id": 70,
        "question": QUESTION,
        "options": ["2", "4", "6", "10", "8"],
        "answer": "E",
        "answer_index": 4,
        "cot_content": "",
        "category": "biology",
        "src": "ori_mmlu",
    },
    "arc": {
        "id": "Mercury_1",
        "question": QUESTION,
        "choices": {"text": ["6", "8", "4"], "label": ["1", "2", "3"]},
        "answerKey": "2",
    },
    "gpqa": {
        "Question": QUESTION,
        "Correct Answer": "8",
        **{f"Incorrect Answer {index}": str(2 * index) for index in (1, 2, 3)},
        "Explanation": "A spider is an arachnid, and all of those have four pairs of legs.",
    },
    "agieval": {
        "passage": "A spider is an arachnid.",
        "question": QUESTION,
        "options": ["(A)6", "(B)8", "(C)4"],
        "label": "B",
        "answer": None,
        "other": {"solution": ""},
    },
    "svamp": {
        "ID": "chal-1",
        "Body": "A spider has 4 pairs of legs.",
        "Question": QUESTION,
        "Equation": "( 4.0 * 2.0 )",
        "Answer": 8.0,
        "Type": "Multiplication",
    },
    "asdiv": {
        "body": "A spider has 4 pairs of legs.",
        "question": QUESTION,
        "solution_type": "Multiplication",
        "answer": "8 (legs)",
        "formula": "4*2=8",
    },
}


@pytest.mark.parametrize("name", PUBLISHED_LAYOUTS)
def test_published_layouts_are_graded(tmp_path, name):
    row = PUBLISHED_LAYOUTS[name]
    (problem,) = read_benchmark(write_jsonl(tmp_path / "test.jsonl", [row]), tmp_path)
    question = problem.prompt.question
    assert all(row.get(column, "") in question for column in ("passage", "Body", "body"))
    letters = {line[3:]: line[0] for line in question.splitlines() if line[1:3] == ". "}
    assert bool(letters) == (name not in ("svamp", "asdiv"))
    with Grader() as grader:
        for value in letters or ("8", "6"):
            for answer in (value, letters.get(value, value)):
                grade = grader.grade(problem.gold, f"The answer is {answer}.", question=question)
                assert grade.outcome == ("correct" if value == "8" else "wrong")
