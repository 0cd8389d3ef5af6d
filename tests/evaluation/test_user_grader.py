import pytest

from stepsift import StepsiftError
from stepsift.evaluation.checks import check_evaluation, digest_user_code
from stepsift.evaluation.user_grader import Generation
from stepsift.utils.storage import compute_digest
from tests.evaluation.support import ROWS, evaluate_model
from tests.support import settings_with


def write_grader(directory, body):
    path = directory / f"grader_{compute_digest(body)}.py"
    path.write_text(f"def grade(generation):\n    {body}\n")
    return f"{path}:grade"


def test_the_function_decides_each_outcome_from_the_row(tmp_path, trained_model):
    endings = ["2", "5", None, "9"]
    rows = [{"question": row["question"], "ending": end} for row, end in zip(ROWS, endings, strict=True)]
    body = "return (ending := generation.record['ending']) and generation.reply.endswith(ending)"
    generations, results = evaluate_model(tmp_path, trained_model, rows, grader=write_grader(tmp_path, body))
    assert generations["outcome"].tolist() == ["correct", "wrong", "unknown", "correct"]
    assert results["sums"]["accuracy"] == 0.5

    _, other_results = evaluate_model(
        tmp_path, trained_model, rows, grader=write_grader(tmp_path, "return 1")
    )
    assert other_results["sums"]["accuracy"] == 1
    assert other_results["sums"]["digest"] != results["sums"]["digest"]


@pytest.mark.parametrize(
    ("body", "message"),
    [("return 1 / 0", r"raised ZeroDivisionError.*What is 1 \+ 1"), ("return 0.4", "returned 0.4")],
)
def test_a_failing_function_keeps_the_generations(tmp_path, trained_model, capsys, body, message):
    with pytest.raises(StepsiftError, match=message):
        evaluate_model(tmp_path, trained_model, grader=write_grader(tmp_path, body))
    evaluate_model(tmp_path, trained_model, grader=write_grader(tmp_path, "return False"))
    assert "Resuming from 4 saved" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["absent.py:grade", "math:absent", "absent_module:grade", "math:pi", "grade"]
)
def test_a_function_that_does_not_load_is_refused(tmp_path, name):
    with pytest.raises(StepsiftError, match=r"evaluate\.grader"):
        check_evaluation(settings_with({"evaluate.grader": name}), tmp_path, root=tmp_path)


def test_the_digest_follows_the_grader_and_the_harness_script(tmp_path):
    values = {"evaluate.grader": "grader.py:grade", "evaluate.harness_command": "sh run.sh {model} {output}"}
    digests = set()
    for name, text in (
        ("grader.py", "1"),
        ("grader.py", "2"),
        ("run.sh", "1"),
        ("run.sh", "2"),
        ("other.py", "1"),
    ):
        (tmp_path / name).write_text(text)
        digests.add(digest_user_code(settings_with(values), tmp_path))
    assert len(digests) == 4


def test_a_generation_gives_the_code_of_its_final_reply():
    text = "<think>\n```python\ndraft()\n```\n</think>Here:\n```python\n    return 1\n```\nDone."
    assert Generation("code", "", None, None, text).code == "    return 1"
    assert Generation("code", "", None, None, "I cannot.").code is None
