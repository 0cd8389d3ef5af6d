import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepsift.grading.extraction import extract_answer
from stepsift.grading.questions import Question
from stepsift.grading.statements import extract_stated_answer
from stepsift.grading.values import parse_value

EGGS = "Ann has 9 hens, and each lays 2 eggs. How many eggs does she get?"
GASES = "Which gas is lightest?\nA. argon\nB. hydrogen gas\nC. neon\nD. xenon"
PROGRAM = "What does this print?\n```python\nprint(f('ab'))\n```"


def extract_key(text, question=""):
    answer = extract_answer(text, Question(question))
    return answer.key if answer and answer.is_certain else None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2*9 = <<2*9=18>>18\n#### 1,800", "1800"),
        ("So 18.\nA: 18.00", "18"),
        ("Maybe \\boxed{5}. That is wrong, so \\boxed{\\frac{1}{2}}.", "0.5"),
        ("\\boxed{\\{1, 2\\}}", "\\{1,2\\}"),
        ("Step 2: done.\n†Answer: (C) 12", "C"),
        ("The answer is $18. That is all.", "18"),
        ("**Final Answer:**\n\n\\[ x = 3 \\]", "3"),
        ("**Final Answer**\n\n12", "12"),
        ("**Answer:** Janet makes **$18** every day.", "18"),
        ("\\boxed{7}. I think the answer is right.", "7"),
        ("The answer is 7. I checked that the answer is correct.", "7"),
        ("\\boxed{0.088}\nThe answer is (A).", "A"),
        ("\\boxed{7} is my final answer, I think.", "7"),
        ("\\boxed{7}\n\nTo check this, put \\boxed{} around it.", "7"),
        ("<answer>42</answer>", "42"),
        ('{"reasoning": "Add 3 and 4.", "answer": "7"}', "7"),
        ("<|begin_of_box|>7<|end_of_box|><|user|>", "7"),
        ("所以答案是１２。", "12"),
        ("Add them. Answer: 12", "12"),
        ("The answer to the puzzle is Apollo 11.", "apollo 11"),
        ("The answer is J. S. Bach.", "j s bach"),
        ("The answer is yes, because 7 is odd.", "yes"),
        ("#### Step 2: add them\nWe get 5", None),
        ("Perhaps \\boxed{8", None),
        ("The answer is", None),
        ("The war ended in 1945.", None),
    ],
)
def test_marked_answers(text, expected):
    assert extract_key(text) == expected


def test_a_stated_answer_is_returned_as_written():
    assert extract_stated_answer("So $\\boxed{ \\dfrac{1}{2} }$.") == "\\dfrac{1}{2}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("So she has 18 eggs.", "18"),
        ("So she has **18** eggs, not 11.", "18"),
        ("She gets 18 eggs from her 9 hens.", "18"),
        ("Thus she gets eighteen eggs from 9 hens.", "18"),
        ("Each one lays 2, and 9 x 2 = 18 eggs in all", "18"),
        ("Therefore, she gets 18 eggs. That is a lot of eggs!", "18"),
        ("Answer: Let me think about this.\nEach hen lays 2.\nSo she gets 18 eggs in the end.", "18"),
        ("So the number $n$ is $18$.", "18"),
        ("So her 9 hens are **enough**.", None),
        ("9 x 2 = 18.\n\nSo she has", None),
        ("She gets 18 eggs and sells 12.", None),
        ("I cannot help with that.", None),
    ],
)
def test_conclusions_in_prose(text, expected):
    assert extract_key(text, EGGS) == expected


def test_words_are_an_answer_only_where_the_question_asks_for_one():
    assert (
        extract_key("It lies on the Seine. So the capital is Paris.", "Which city is the capital?") == "paris"
    )
    assert extract_key("No, 91 is 7 times 13.", "Is 91 prime?") == "no"
    assert extract_key("So the empire fell in 476.", "Explain the fall of Rome.") is None
    assert extract_key("So $n^2 = 4k + 1$.", "Prove that 4 divides the square of an odd n minus 1.") is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The answer is B because it has one proton.", "B"),
        ("The answer is B (hydrogen gas).", "B"),
        ("The answer is B, not (A).", "B"),
        ("The answer is B, and A is wrong.", "B"),
        ("It has one proton. Answer: B", "B"),
        ("**Correct answer: B. hydrogen gas**", "B"),
        ("Choice B is correct.", "B"),
        ("I would choose (B) here.", "B"),
        ("B. hydrogen gas", "B"),
        ("A: heavy.\nB: light.\nC: heavy.\nD: heavy.\n\nSo the correct option is B.", "B"),
        ("The correct answer is B.\n\nThe rest:\nA: heavy.\nC: heavy.\nD: heavy.", "B"),
        ("\\boxed{B}\n\nThe rest:\nC: heavy.\nA: heavy.", "B"),
        ("So the lightest is hydrogen gas.", "B"),
        ("The answer is A and C.", "A,C"),
        ("Answer: C, A", "A,C"),
        ("The answer is (A) argon and (C) neon.", "A,C"),
        ("\\boxed{ACD}", "A,C,D"),
        ("故选B。", "B"),
        ("答案：A、C", "A,C"),
        ("所以正确的选项是B。", "B"),
        ("因此选项B正确。", "B"),
        ("La bonne réponse est B.", "B"),
        ("The answer is A or B.", None),
        ("Option C is not light.", None),
        ("A: heavy.\nB: light.\nC: heavy.\nD: heavy.", None),
        ("A gas is light if its atoms are.", None),
    ],
)
def test_options(text, expected):
    assert extract_key(text, GASES) == expected


def test_options_are_the_longest_lettered_run():
    assert Question("Go from A. Then B: stop. Which? A)5 B)6 C)7").options == {"A": "5", "B": "6", "C": "7"}
    assert Question("Which? (A) red (B) blue").options == {"A": "red", "B": "blue"}
    assert Question("哪个？A．红 B．蓝").options == {"A": "红", "B": "蓝"}
    assert Question("Triangle ABC has a right angle at A. Find BC.").options == {}


CODE_BLOCK = "```python\ndef f(n):\n    # the answer is 3\n    return n % 2\n```"


@pytest.mark.parametrize(
    "text",
    [
        CODE_BLOCK,
        f"<think>The answer is 5.</think>\n{CODE_BLOCK}\n\nThis takes 2 steps.",
        f"{CODE_BLOCK}\n\nIf the list is empty, the answer is 0.",
        "```python\ndef f(n):\n    return n % 2",
        "def f(n):\n    return n % 2",
    ],
)
def test_a_number_in_or_around_code_is_no_answer(text):
    answer = extract_answer(text, Question("Write a function that tests 2 numbers, such as 4 and 7."))
    assert (answer.type, answer.key) == ("code", None)


def test_code_may_be_a_step_towards_a_value():
    assert extract_key(f"{CODE_BLOCK}\nSo she gets 18 eggs.", EGGS) == "18"
    assert extract_key(f"{CODE_BLOCK}\nThe answer is 18.", EGGS) == "18"
    assert extract_key(f"\\boxed{{18}}\nCheck:\n{CODE_BLOCK}", EGGS) == "18"


def test_a_programs_output_keeps_its_case_and_spaces():
    spellings = ["The answer is 'a B'", 'The answer is "a B".', "The answer is a B", "So it prints `'a B'`."]
    spellings.append("The output is:\n```\na B\n```")
    assert {extract_key(text, PROGRAM) for text in spellings} == {"a B"}
    assert extract_key("The answer is 'a b'", PROGRAM) == "a b"
    assert extract_key("Answer: {'b':1, 2:[3]}", PROGRAM) == extract_key('Answer: {2: [3], "b": 1}', PROGRAM)
    assert extract_key("Answer: [1, 2]", PROGRAM) != extract_key("Answer: [2, 1]", PROGRAM)


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("<think>", "</think>"),
        ("[THINK]", "[/THINK]"),
        ("<seed:think>", "</seed:think>"),
        ("<|channel>thought\n", "<channel|>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("<|begin_of_thought|>", "<|end_of_thought|><|begin_of_solution|>"),
        ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>"),
        ("◁think▷", "◁/think▷"),
    ],
)
def test_only_the_final_reply_counts(opening, closing):
    assert extract_key(f"{opening} try \\boxed{{7}}. No.{closing}She gets 18 eggs.<|end|>", EGGS) == "18"
    assert extract_key(f"{opening} try \\boxed{{7}}. No.{closing}I am not sure.", EGGS) is None
    assert extract_key(f"{opening} try \\boxed{{7}}.", EGGS) is None


def test_harmony_without_its_special_tokens():
    assert extract_key("analysisTry \\boxed{7}. No.assistantfinalShe gets 18 eggs.", EGGS) == "18"


def test_an_invented_question_is_ignored():
    assert extract_key("9*2=18\n#### 18\n\nQuestion: What is 1+2?\nAnswer: 1+2=3\n#### 3") == "18"
    assert extract_key("Question 1: How many hens?\nAnswer: 9\nQuestion 2: And eggs?\nAnswer: 18") == "18"


@pytest.mark.parametrize(
    "spellings",
    [
        [
            "25",
            "025",
            "25.0",
            "\\$25",
            "25\\%",
            "25^\\circ",
            "25 \\text{ cm}",
            "x = 25",
            "+25.",
            "25 m/s",
            "25°C",
        ],
        ["25", "25!", "twenty-five", "about 25", "25 (pears)", "20 + 5 = 25", "25 cm^2", "25个", "2.5e1"],
        ["0.5", "1/2", "\\frac{1}{2}", "\\dfrac12", "$\\tfrac{1}{2}$", "½", ".50", "5 \\times 10^{-1}"],
        ["1.5", "1\\frac{1}{2}", "1 1/2", "1½", "3/2"],
        ["-5", "−5", "-$5", "$-5$", "negative five", "-\\frac{10}{2}"],
        ["12500", "12,500", "12{,}500", "12 500", "12,\\!500", "12.5 thousand", "1.25万"],
        ["B", "(B)", "\\text{(B)}", "B. 12"],
        ["(1,2)", "\\left( 1, 2 \\right)"],
        ["sao paulo", "São Paulo", "\\text{Sao Paulo}", "**the São Paulo**"],
    ],
)
def test_equal_answers_share_a_key(spellings):
    assert {spelling: parse_value(spelling).key for spelling in spellings} == dict.fromkeys(
        spellings, spellings[0]
    )


def test_different_answers_have_different_keys():
    answers = [
        "2",
        "20",
        "-2",
        "2 million",
        "2\\pi",
        "2x",
        "2²",
        "22",
        "2 or 3",
        "less than 2",
        "1,2",
        "12",
        "5",
    ]
    answers += ["1\\frac{1}{2}", "11/2", "0.0000001", "0.0000002", "1" * 40, "1" * 39 + "2", "5!", "2 thirds"]
    assert len({parse_value(answer).key for answer in answers}) == len(answers)


FRAGMENTS = [
    "\\boxed{",
    "}",
    "\\",
    "A:",
    "\n",
    "####",
    "1",
    "answer is ",
    "```",
    "$",
    "**",
    "(B)",
    "/0",
    "'",
    " ",
]


@given(
    st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3)).map("".join),
    st.sampled_from(["", EGGS, GASES, PROGRAM]),
)
def test_any_text_has_an_answer_or_none(text, question):
    answer = extract_answer(text, Question(question))
    assert answer is None or answer.type in ("number", "expression", "choice", "text", "code")


@pytest.mark.parametrize(
    "unit",
    [
        *FRAGMENTS,
        "\\(",
        "\\boxed{1}, ",
        "final answer ",
        "\n#### ",
        "ab ",
        "<|",
        "A. B. ",
        "1,",
        "选",
        "\n```\n",
    ],
)
def test_extraction_takes_linear_time(unit):
    text = unit * (100_000 // len(unit))
    start_time = time.process_time()
    for prefix, question in (("", EGGS), ("\\boxed{", GASES), ("Answer: ", PROGRAM), ("", text)):
        extract_answer(prefix + text, Question(question))
    assert time.process_time() - start_time < 1.5
