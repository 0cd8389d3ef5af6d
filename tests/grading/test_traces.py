import json

import pyarrow as pa
import pytest

from stepsift.grading.traces import GRADES, grade_traces
from stepsift.prompt import Prompt
from tests.support import read_jsonl


def build_traces(responses, gold=None, question="How much is it?"):
    count = len(responses)
    prompts = [Prompt.from_question(question).to_json()] * count
    return pa.table({"prompt": prompts, "response": responses, "gold": pa.array([gold] * count, pa.string())})


def test_equivalent_answers_share_a_key(grader):
    groups = [
        ["0.5", "1/2", r"\frac{1}{2}", r"\frac{\sqrt{4}}{4}", "2^{-1}"],
        [r"3\sqrt{5}", r"\sqrt{45}", "6.7082039"],
        ["(x+1)^2", "x^2 + 2x + 1", "y = 1 + x(x+2)"],
        ["(y+1)^2"],
        [r"\lfloor \sqrt{n-1} \rfloor"],
        [r"\lfloor \frac{2n-1}{5} \rfloor"],
        ["x > 2", r"(2, \infty)"],
        [r"[2, \infty)"],
        ["12, 35", r"\{35, 12\}"],
        ["(1, 2, 3)", r"\left(1,2,\frac{6}{2}\right)"],
        ["(3, 2, 1)"],
        ["1 + i", "i + 1"],
        ["7"],
        ["-7"],
    ]
    keys = [
        set(
            grade_traces(build_traces([f"\\boxed{{{text}}}" for text in group]), grader)[
                "answer_key"
            ].to_pylist()
        )
        for group in groups
    ]
    assert [len(group_keys) for group_keys in keys] == [1] * len(groups)
    assert len(set.union(*keys) - {None}) == len(groups)


def test_units_split_a_vote_only_where_they_conflict(grader):
    def count_keys(*answers):
        return len(
            set(grade_traces(build_traces([f"Answer: {text}" for text in answers]), grader)["answer_key"])
        )

    assert count_keys("5 km", "5", "5 kilometres") == 1
    assert count_keys("5 km", "5 cm", "5 kilometres") == 2


def test_each_row_has_an_answer_and_its_type(grader):
    responses = [
        "So she has 18 eggs.",
        r"\boxed{2x}",
        "Answer: (B)",
        "Answer: Paris",
        "```\nprint(1)\n```",
        "Hm",
    ]
    grades = grade_traces(build_traces(responses), grader)
    assert grades["answer"].to_pylist() == ["18", "2x", "(B)", "Paris", "print(1)", None]
    assert grades["answer_type"].to_pylist() == ["number", "expression", "choice", "text", "code", None]
    assert grades["answer_key"].is_null().to_pylist() == [False] * 4 + [True] * 2
    assert grade_traces(build_traces([]), grader).schema == GRADES


@pytest.mark.parametrize(
    ("gold", "response", "expected"),
    [
        (r"3\sqrt{5}", r"So \boxed{\sqrt{45}}", True),
        (r"3\sqrt{5}", r"So \boxed{3}", False),
        ("7", "I give up.", False),
        ("8", "So they need 8 meals for the 12 of them.", None),
        (r"\text{east}", "She turns right.\n\nSo she ends facing east.", None),
        ("8", "Answer: They need 8 meals for 12 people.", None),
        ("8", "Count them: 7, 8, 9,", None),
        ("8", r"\boxed{8 + 1}", False),
        ("8", "That makes 8 meals. So they need 9.", False),
        ("8", "With 8 meals left, the answer is 12.", False),
        (r"\text{east}", "She starts facing east. She ends facing **west**.", False),
        ("8", "```python\nprint(2 * 4)\n```", None),
        (
            "Plants turn light, water and carbon dioxide into the sugar on which they live.",
            "Answer: sugar",
            None,
        ),
        (None, r"\boxed{7}", None),
    ],
)
def test_a_trace_is_wrong_only_if_no_reading_matches_the_gold(grader, gold, response, expected):
    assert grade_traces(build_traces([response], gold), grader)["matches_gold"].to_pylist() == [expected]


def test_an_options_value_votes_for_its_letter(grader):
    traces = build_traces(
        ["Answer: B", r"\boxed{\sqrt{8}}", "Answer: 3"], question=r"Which? A. 5 B. $2\sqrt{2}$"
    )
    assert grade_traces(traces, grader)["answer_key"].to_pylist() == ["B", "B", "3"]


def test_an_options_text_matches_its_letter(grader):
    traces = build_traces(["The answer is 7.", "The answer is 5."], "B", "Which? A. 5 B. 7")
    assert grade_traces(traces, grader)["matches_gold"].to_pylist() == [True, False]


@pytest.mark.parametrize(
    "case", ["choice-option-review", "choice-then-words", "number-spelling", "run-on-question"]
)
def test_reported_cases(grader, shared_data, case):
    for row in read_jsonl(shared_data.parent / "cases" / case / "pool.jsonl"):
        grades = grade_traces(build_traces([row["response"]], row["answer"], row["question"]), grader)
        assert grades["matches_gold"].to_pylist() == [row["right"]], json.dumps(row)
