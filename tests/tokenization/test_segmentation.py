import json
import time
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepsift.grading.markers import find_last_marker
from stepsift.tokenization.protected import find_protected_spans
from stepsift.tokenization.segmentation import split_response

MODES = ["auto", "paragraph", "line", "sentence", "marker"]
FRAGMENTS = [
    *[
        "\n",
        "\n\n",
        "\r\n",
        "\r",
        " ",
        "\u3000",
        "Word",
        "3.14",
        ". ",
        "。",
        "好",
        "İ",
        "😀",
        "Step 2: ",
        "1. ",
    ],
    *["<think>", "</think>", "```", "~~~", "`", "$", "$$", "$5", "\\[", "\\]", "\\(", "\\)", "\\", "{", "}"],
    *["\\begin{a}", "\\end{a}", "\\boxed{", "####", "A:", "The answer is"],
]
responses = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), min_size=1, max_size=40).map("".join)


def split_into_texts(text, mode, starts=None):
    return [text[start:end] for start, end in pairwise([0, *split_response(text, mode, starts).ends])]


CASES = {
    "paragraph": [
        ["a\nb\n\n", "c \n \t\n\n  ", "d\n"],
        ["\n\na\r\n\r\n", "b\r\r", "c"],
        ["<think>\n\na\n\n", "b\n\n</think>\n\n", "c"],
        ["a\n\n</think>\n", "b"],
        ["a\n", "<answer>\n\nb\n\n</answer>\n"],
        ["<think>\n\n</think>\n\na\n\n", "b"],
        ["a\n\n<|end_of_thought|>\n\n", "<|begin_of_solution|>\n\nb\n\n<|end_of_solution|>"],
        ["a\n\n", "```py\nx = 1\n\ny = '$$'\n```\n\n", "b\n\n", "$$c$$"],
        ["````\n```\n\nx\n```\n\n````\n\n", "~~~\n\n~~~\n\n", "b"],
        ["a\n\n", "```\nnever\n\nclosed"],
        ["Run ```py\nx\n\ny``` now\n\n", "b"],
        ["$$\na\n\nb\n$$\n\n", "\\[a \\\\[2pt]\n\nb\\]\n\n", "\\begin{align*}a\n\nb\\end{align*}\n\n", "c"],
        ["\\( never closed\n\n", "then \\(x\\)\n\n", "$$ nor this\n\n", "c"],
    ],
    "line": [
        ["a\n", "b\r\n", "c\r", "d\n\n  ", "e"],
        ["<think>\na\n", "b\n</think>\n", "c"],
        ["Pay $x\n", "or y$ now\n", "c"],
        ["a\n", "```html\n<div>\n</div>\n```\n", "c"],
        ["a\n", "The answer is 3\n", "no\n", "so \\boxed{4\n}\nDone.\nBye."],
        ["a\n", "#### 4\nmore"],
        ["a\n", "a: 4\nmore"],
        ["Plan A: go\n", "see #### 4\n", "end"],
        ["İİİİİİ\n", "FINAL ANSWER\n4"],
        ["a\n", "†answer: 4\nmore"],
        ["The answer is 4\nbecause\nof this"],
    ],
    "sentence": [
        ["Add 2. ", "Then stop! ", "Why? ", 'He said "no." ', "Fine\n", "End"],
        ["It is 3.14 or 1,000.5 m. ", "Mr. Li, e.g. him, has 5! = 120. ", "Try 1, 2, ... n."],
        ["It costs $5. ", "He pays $7. ", "So $x = 1. y$ holds. ", "Done."],
        ["It costs $5. ", "Then $x$ is due. ", "Done."],
        ["Pay 5$. ", "Then 6$. ", "Pay \\$a. ", "Then \\$b."],
        ["So $2x. y$ and $ a. b $ and \\(c. d\\) hold. ", "So $z=1.$ ", "Use `a. b` here."],
        ["1. Add them. ", "Good.\n", "Step 2. Halve it."],
        ["先算3.5加2。", "他说：“对！”", "好吗？ ", "真的!", "所以$a。b$成立。"],
    ],
    "aslec": [["Pi is 3.14. ", "Mr. ", "Li!\n\nNo? ", "The answer is $a. ", "b$.\nDone. "]],
    "marker": [
        ["Intro\n", "Step 1: a\nb\n\n", "**Step 2:** c\n", "### Step 3\nd\n", "4. e\n", "5) f\n", "(6) g"],
        ["1. a\n3.14 is pi, see Step 2: no\n18.\n(2) + 3\n", "2. b"],
        ["第一步：甲\n", "步骤2 乙\n", "3、丙"],
        ["a\n", "<think>\nStep 1: b\n```\n2. c\n```\n", "Step 2: d"],
    ],
}


@pytest.mark.parametrize(("mode", "expected"), [(mode, case) for mode in CASES for case in CASES[mode]])
def test_boundaries(mode, expected):
    assert split_into_texts("".join(expected), mode) == expected


@pytest.mark.parametrize(
    ("text", "mode"),
    [
        ("1. a\n\n2. b\n\n3. c", "paragraph"),
        ("1. a\nb\n2. c\n\n3. d", "marker"),
        ("a\nb\n\nc", "line"),
        ("A. B.\nC.", "sentence"),
        ("One", "sentence"),
        ("a\nb\n\nThe answer is 4\n\nc\n\nd", "line"),
        ("<think>\n\na\nb\n\n</think>\n\nc", "line"),
    ],
)
def test_auto_takes_the_first_mode_with_three_segments(text, mode):
    assert split_response(text, "auto") == split_response(text, mode)


def test_given_steps_are_kept_and_the_answer_rule_applies():
    steps = ["One. Two.\n\nThree.\n\n", "$$ open\n\n", "close $$ The answer is 4.\n\n", "Check."]
    starts = [len("".join(steps[:index])) for index in range(4)]
    assert split_into_texts("".join(steps), "sentence", starts) == [*steps[:2], steps[2] + steps[3]]
    assert split_response("".join(steps), "line", starts).mode == "given"


def assert_rules(text, mode):
    ends = split_response(text, mode).ends
    boundaries = ends[:-1]
    assert ends[-1] == len(text)
    assert all(start < end for start, end in pairwise([0, *ends]))
    assert not any(text[boundary].isspace() for boundary in boundaries)
    assert not any(
        start < boundary < end for start, end in find_protected_spans(text) for boundary in boundaries
    )
    assert not any(
        text[boundary - 1] in "0123456789." and text[boundary].isdigit() for boundary in boundaries
    )
    if boundaries:
        assert all(piece.strip() not in ("", "<think>", "</think>") for piece in split_into_texts(text, mode))
        assert find_last_marker(text) == -1 or boundaries[-1] <= find_last_marker(text)


@pytest.mark.parametrize("mode", MODES)
@given(text=responses.filter(bool) | st.text(min_size=1))
def test_segments_tile_any_text(text, mode):
    assert_rules(text, mode)


def test_real_long_traces(shared_data):
    lines = (shared_data / "longcot" / "math500.jsonl").read_bytes().splitlines()
    for line in lines[::40]:
        for mode in MODES:
            assert_rules(json.loads(line)["response"], mode)


@pytest.mark.parametrize(
    "unit",
    [
        *FRAGMENTS,
        "\\[ a. ",
        "$$$ ",
        "<a>",
        "<a>\n",
        "<a> ",
        "\n ",
        "a```. ",
        "$1,",
        ".)",
        "#",
        "1",
        "x~~~ ",
        "\\$$ ",
    ],
)
def test_adversarial_text_takes_linear_time(unit):
    run = unit * (50_000 // len(unit))
    text = f"a. b\n\n{run}x <a>\n. c{run}"
    started = time.process_time()
    split_response(text, "sentence")
    split_response(text, "marker")
    assert time.process_time() - started < 2
