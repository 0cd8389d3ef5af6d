import pytest
from typer.testing import CliRunner

from stepsift.cli import app
from tests.support import write_jsonl


@pytest.mark.slow
def test_inspect_shows_layout_steps_counts_and_rejections(tmp_path, tiny_model):
    steps = "[bold]First.\n\nThen \x1b[2J more.\n\nThe answer is 7."
    responses = [steps, steps, None, "word " * 200, "never read"]
    pool = write_jsonl(tmp_path / "pool.jsonl", [{"problem": "3 + 4?", "output": text} for text in responses])
    options = ["--model", str(tiny_model), "--rows", "4", "--set", "model.max_tokens=100"]
    result = CliRunner().invoke(app, ["inspect", str(pool), *options], catch_exceptions=False)
    for expected in (
        "question = problem; response = output",
        "step 1  [bold]First.",
        "step 2  Then \\x1b[2J more.",
        "answer  The answer is 7.",
        "4 traces: 1 valid, 3 would be rejected.",
        "duplicate: 1",
        "no_response: 1",
        "too_long: 1",
        "Steps: median 2",
    ):
        assert expected in result.output
    assert list(tmp_path.iterdir()) == [pool]
