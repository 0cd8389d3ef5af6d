import csv
import json

import pytest

from stepsift.data.benchmarks import read_benchmark
from stepsift.errors import StepsiftError
from tests.support import write_jsonl

METALS, DIGITS = ["wood", "zinc", "wool", "clay"], ["1", "2", "3", "4"]


def build_rows(golds, name="answer", **columns):
    return [
        {
            "question": f"Question {index}?",
            "response": "It follows.\n\nThe answer is 3.",
            name: gold,
            **columns,
        }
        for index, gold in enumerate(golds)
    ]


def write_csv(path, rows, delimiter=","):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    return path


@pytest.mark.parametrize(
    ("choices", "values", "expected"),
    [
        (METALS, [1, 2], "BC"),
        (METALS, [1, 4], "AD"),
        (METALS, [0, -1, 3], ["A", None, "D"]),
        (METALS, [1.0, None], ["B", None]),
        (METALS, ["B", "zinc"], ["B", "zinc"]),
        (DIGITS, [1, 0, 3], "BAD"),
        (["10", "20", "2"], [20, 2], ["20", "2"]),
        ({"text": METALS, "label": DIGITS}, ["2", "1"], "BA"),
        (METALS, [[0, 2], [1]], ["A, C", "B"]),
        (["None", "Some"], ["None"], ["None"]),
    ],
)
@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_option_references_are_decided_for_the_column(ingest, tmp_path, choices, values, expected, suffix):
    write = write_csv if suffix == ".csv" else write_jsonl
    assert ingest(write(tmp_path / f"pool{suffix}", build_rows(values, choices=choices)))["gold"] == list(
        expected
    )


def test_the_last_row_of_a_long_file_can_decide_the_first_index(ingest):
    assert ingest(build_rows([1] * 250 + [4], choices=METALS))["gold"] == ["A"] * 250 + ["D"]


def test_an_index_or_text_is_decided_by_type_or_else_refused(ingest, tmp_path):
    rows = build_rows([1, 2], choices=DIGITS)
    assert ingest(rows)["gold"] == ["B", "C"]
    with pytest.raises(StepsiftError, match=r"pool\.option_reference"):
        ingest(path := write_csv(tmp_path / "pool.csv", rows))
    assert ingest(path, pool__option_reference="index0")["gold"] == ["B", "C"]
    assert ingest(path, pool__option_reference="text")["gold"] == ["1", "2"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (
            ["proof", "notfound", "N/A", "None", "nan", "-", "7", "Unknown", "Na"],
            [None] * 6 + ["7", "Unknown", "Na"],
        ),
        (["None", "'abc'", "[1, 2]"], ["None", "'abc'", "[1, 2]"]),
        ([["Kolkata", "Calcutta"], ["25", "25%"]], ["Kolkata ‖ Calcutta", "25 ‖ 25%"]),
        ([{"value": "Kolkata", "aliases": ["Calcutta", "Kolkata"]}], ["Kolkata ‖ Calcutta"]),
        (["3,5"], ["3,5"]),
    ],
)
def test_placeholders_and_aliases(ingest, values, expected):
    assert ingest(build_rows(values))["gold"] == expected


def test_a_placeholder_is_not_replaced_by_the_end_of_the_solution(ingest):
    assert ingest(build_rows(["proof"], solution="Expand it.\n\nSo \\boxed{x > 0}."))["gold"] == [None]


def test_aliases_in_a_csv_file(ingest, tmp_path):
    path = write_csv(tmp_path / "pool.csv", build_rows([["Kolkata", "Calcutta"], ["Oslo"]]))
    assert ingest(path)["gold"] == ["Kolkata ‖ Calcutta", "Oslo"]


def test_decimal_commas_in_a_semicolon_separated_file(ingest, tmp_path):
    path = write_csv(tmp_path / "pool.csv", build_rows(["2,25", "1,250", "1.234,5", "12.000", "8"]), ";")
    assert ingest(path)["gold"] == ["2.25", "1.250", "1234.5", "12000", "8"]
    assert ingest(write_csv(path, build_rows(["2.5", "1,250"]), ";"))["gold"] == ["2.5", "1,250"]
    with pytest.raises(StepsiftError, match=r"pool\.decimal_comma"):
        ingest(write_csv(path, build_rows(["1,250"]), ";"))
    assert ingest(path, pool__decimal_comma=True)["gold"] == ["1.250"]


@pytest.mark.parametrize(
    ("own_name", "gold_name"), [("final_answer", "answer"), ("answer", "final_answer"), ("answer", "target")]
)
def test_a_models_own_answer_is_not_the_gold(ingest, own_name, gold_name):
    rows = [
        {"question": f"{index}?", "response": f"The answer is {answer}.", own_name: answer, gold_name: gold}
        for index, (answer, gold) in enumerate([("4", "4"), ("5", "4"), ("6", None)])
    ]
    assert ingest(rows)["gold"] == ["4", "4", None]


def test_a_record_without_the_gold_column_has_no_gold(ingest):
    rows = [
        *build_rows(["4"], final_answer="3"),
        {"question": "Why?", "response": "So 3.", "final_answer": "3"},
    ]
    assert ingest(rows)["gold"] == ["4", None]


def test_grouped_digits_show_a_decimal_comma_in_any_table(ingest, tmp_path):
    assert ingest(write_csv(tmp_path / "pool.tsv", build_rows(["2,5", "1.234,5"]), "\t"))["gold"] == [
        "2.5",
        "1234.5",
    ]


def test_two_golds_that_disagree_are_refused(ingest):
    rows = build_rows(["4", "5"], "gold", ground_truth="4")
    with pytest.raises(StepsiftError, match=r"could be in gold or ground_truth.*pool\.gold=gold"):
        ingest(rows)
    assert ingest(rows, pool__gold="ground_truth")["gold"] == ["4", "4"]
    assert ingest(build_rows(["\\frac{1}{2}"], "gold", ground_truth="0.5"))["gold"] == ["\\frac{1}{2}"]


@pytest.mark.parametrize(
    ("values", "columns", "expected"),
    [
        (["3", "8"], {}, ["3", "8"]),
        (["algebra", "geometry"], {}, [None] * 2),
        ([1, 0], {"choices": METALS}, [None] * 2),
    ],
)
def test_a_label_is_the_gold_only_if_it_holds_answers(ingest, values, columns, expected):
    assert ingest(build_rows(values, "label", **columns))["gold"] == expected


STEM = "Which is a metal?"
QUESTION = f"{STEM}\nA. wood\nB. zinc\nC. wool\nD. clay"
PUBLISHED_ROWS = {
    "MMLU": {"question": STEM, "subject": "chemistry", "choices": METALS, "answer": 1},
    "MMLU-Pro": {
        "question_id": 3,
        "question": STEM,
        "options": METALS,
        "answer": "B",
        "answer_index": 1,
        "cot_content": "",
    },
    "ARC": {
        "id": "a",
        "question": STEM,
        "choices": {"text": METALS, "label": list("ABCD")},
        "answerKey": "B",
    },
    "ARC, original": {
        "question": {
            "stem": STEM,
            "choices": [{"text": text, "label": label} for text, label in zip(METALS, DIGITS, strict=True)],
        },
        "answerKey": "2",
    },
    "AGIEval": {
        "passage": None,
        "question": STEM,
        "options": [f"({letter}){text}" for letter, text in zip("ABCD", METALS, strict=True)],
        "label": "B",
        "answer": None,
        "other": {"solution": "Only zinc conducts electricity well."},
    },
    "letter columns": {"Question": STEM, **dict(zip("ABCD", METALS, strict=True)), "Answer": "B"},
    "MedMCQA": {"question": STEM, **dict(zip(("opa", "opb", "opc", "opd"), METALS, strict=True)), "cop": 1},
    "numbered columns": {
        "question": STEM,
        **{f"option{n}": text for n, text in enumerate(METALS, 1)},
        "answer": "B",
    },
    "MathQA": {"Problem": STEM, "options": "a ) wood , b ) zinc , c ) wool , d ) clay", "correct": "b"},
    "options on lines": {
        "question": STEM,
        "options": "(A) wood\n(B) zinc\n(C) wool\n(D) clay",
        "answer": "B",
    },
    "delimited options": {"question": STEM, "choices": "wood | zinc | wool | clay", "answer": "B"},
    "options by letter": {
        "question": STEM,
        "options": dict(zip("ABCD", METALS, strict=True)),
        "answer_idx": "B",
    },
    "options in the question too": {
        "question": QUESTION,
        **dict(zip("ABCD", METALS, strict=True)),
        "answer": "B",
    },
}


@pytest.mark.parametrize("name", PUBLISHED_ROWS)
def test_multiple_choice_benchmarks(tmp_path, name):
    (problem,) = read_benchmark(write_jsonl(tmp_path / "test.jsonl", [PUBLISHED_ROWS[name]]), tmp_path)
    assert (problem.prompt.question, problem.gold) == (QUESTION, "B")
    assert problem.record == json.loads(json.dumps(PUBLISHED_ROWS[name]))


def test_mmlu_without_a_header(tmp_path):
    (path := tmp_path / "chemistry_test.csv").write_text(f"{STEM},wood,zinc,wool,clay,B\n2 + 2?,1,2,3,4,D\n")
    assert [(item.prompt.question, item.gold) for item in read_benchmark(path, tmp_path)] == [
        (QUESTION, "B"),
        ("2 + 2?\nA. 1\nB. 2\nC. 3\nD. 4", "D"),
    ]


def test_gpqa_options_are_shuffled_reproducibly(tmp_path):
    rows = [
        {"Pre-Revision Question": "Old?", "Question": f"Which is {number}?", "Correct Answer": f"{number}\n"}
        | {f"Incorrect Answer {offset}": number + offset for offset in (1, 2, 3)}
        | {"Explanation": "The others are all too large.", "Writer's Difficulty Estimate": "hard " * 80}
        for number in range(30)
    ]
    problems = read_benchmark(write_csv(tmp_path / "gpqa.csv", rows), tmp_path)
    for number, problem in enumerate(problems):
        lines = problem.prompt.question.splitlines()
        assert len(lines) == 5
        assert f"{problem.gold}. {number}" in lines
    assert {problem.gold for problem in problems} == set("ABCD")
    assert read_benchmark(write_csv(tmp_path / "gpqa.csv", rows[::-1]), tmp_path) == problems[::-1]


def test_svamp_and_asdiv(tmp_path):
    body, question = "A farm has 4 pens with 6 goats in each.", "How many goats are there?"
    svamp = {"ID": "chal-1", "Body": body, "Question": question, "Equation": "( 4.0 * 6.0 )", "Answer": 24.0}
    (tmp_path / "SVAMP.json").write_text(json.dumps([svamp], indent=4))
    (tmp_path / "ASDiv.xml").write_text(
        f'<?xml version="1.0" encoding="UTF-8" ?>\n<Corpus><ProblemSet><Problem ID="1" Grade="2"><Body>{body}</Body>'
        f"<Question>{question}</Question><Solution-Type>Multiplication</Solution-Type>"
        "<Answer>24 (goats)</Answer><Formula>4*6=24</Formula></Problem></ProblemSet></Corpus>"
    )
    for name, gold in (("SVAMP.json", "24"), ("ASDiv.xml", "24 (goats)")):
        (problem,) = read_benchmark(tmp_path / name, tmp_path)
        assert (problem.prompt.question, problem.gold) == (f"{body}\n{question}", gold)


@pytest.mark.parametrize("total_row", ["Total,12", "TOTAL:,", "Sum,=SUM(B2:B3)"])
def test_a_total_row_is_not_a_question(tmp_path, total_row):
    (path := tmp_path / "test.csv").write_text(
        f"question,answer\n2 + 3?,5\nTotal of 3 and 4?,7\n{total_row}\n"
    )
    assert [problem.gold for problem in read_benchmark(path, tmp_path)] == ["5", "7"]
