import re
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepsift.data.benchmarks import HELD_OUT_FILE, hold_out_questions, read_benchmark
from stepsift.data.filters.decontamination import ContaminationIndex
from stepsift.data.filters.matching import MIN_NGRAM_FRACTION, NGRAM_LENGTH
from stepsift.data.filters.normalization import iterate_ngrams
from stepsift.demo.generate import write_demo
from stepsift.prompt import Prompt
from tests.support import read_jsonl, settings_with, write_jsonl

STORY = "Mara has 1,200 apples and sells three bags of 15 at the market every morning. How many are left after 4 days?"
INSTRUCTION = "Solve the following problem step by step, check your work, and put the final answer in a box. "
GEOMETRY = "A circle is inscribed in a square of side 14. Find the area between the two."
DIAGRAM = (
    "\n[asy]\ndraw((0,0)--(14,0)--(14,14)--(0,14)--cycle); draw(circle((7,7),7)); label('14',(7,0));\n[/asy]"
)
STEM = "Which gas makes up most of the air that we breathe?"
CHOICE = f"{STEM}\nA. oxygen\nB. nitrogen\nC. argon\nD. carbon dioxide"
GENERIC_STEM = "Which of the following statements is true?"


def build_index(questions, **options):
    return ContaminationIndex(list(map(Prompt.from_question, questions)), **options)


def find_copy(questions, question, **options):
    return build_index(questions, **options).find_copied_question(Prompt.from_question(question))


VERBATIM_COPIES = [
    (STORY, STORY.upper().replace(" ", " \n")),
    (STORY, STORY.replace(" ", "").replace("three", " three ")),
    (STORY, f"Problem 7. {INSTRUCTION}{STORY} Use 2 decimals."),
    ("What is 2 + 2?", "Question 5: what is 2+2? Show 3 steps."),
    ("小明有三个苹果，又买了5个，一共有几个苹果？", "请回答：小明有三个苹果, 又买了５个, 一共有几个苹果?"),
    (GEOMETRY + DIAGRAM, GEOMETRY),
    (GEOMETRY, GEOMETRY + DIAGRAM),
    (GEOMETRY + DIAGRAM, f"{GEOMETRY}\n![figure 1](https://example.org/12.png)"),
    ("Solve $\\frac{x}{3} \\leq \\frac12$.", "Solve \\(\\dfrac{x}{3} \\le \\tfrac{1}{2}\\)."),
    ("Solve $\\frac{x+1}{3} \\geq 2 \\cdot \\pi$.", "Solve (x+1)/3 ≥ 2 × π."),
    ("Find $\\sum_{n=3}^{20} n^{2}$.", "Find $\\displaystyle\\sum\\limits^{20}_{n=3} n²$."),
    ("Round $12,\\!500 \\sin 30^\\circ$.", "Round 12500 sin 30°."),
    (CHOICE, STEM),
    (STEM, CHOICE),
    (
        "Find a) the mass, b) the speed of the cart.\n(A) a) 1, b) 2\n(B) a) 3, b) 4",
        "Find a) the mass, b) the speed of the cart.",
    ),
    ("Is $f(g(f(g(x))))$ odd, given that $\\sin$ is?", "Is f(g(f(g(x)))) odd, given that sin is?"),
    (CHOICE, f"{STEM}\n(a) argon\n(b) carbon dioxide\n(c) oxygen\n(d) nitrogen\nAnswer with a letter."),
    (CHOICE, f"{STEM} 1) oxygen 2) nitrogen 3) argon 4) carbon dioxide"),
    (CHOICE, f"{STEM}\n- oxygen\n- nitrogen\n- argon\n- carbon dioxide"),
    (CHOICE, f"{CHOICE}\nE. neon\nF. helium"),
    ("Enzymes are\nA. fats\nB. proteins", "Enzymes are\n1. proteins\n2. fats"),
    ("( [ { } ] < <", "Complete the sequence: ( [ { } ] < <"),
]
REWORDED_COPIES = [
    (STORY, STORY.replace("Mara", "Tom").replace("1,200", "1200")),
    (STORY, STORY.replace("three", "3")),
    (
        "In triangle PQR the sides are PQ = 13, QR = 14 and RP = 15. Find the radius of its inscribed circle.",
        "A triangle has sides PQ = 13, QR = 14 and RP = 15. What is the radius of the incircle?",
    ),
]


@pytest.mark.parametrize(("original", "copy"), VERBATIM_COPIES)
@pytest.mark.parametrize("verbatim", [False, True])
def test_verbatim_copies_are_found(original, copy, verbatim):
    assert find_copy(["Unrelated", original], copy, verbatim=verbatim) == 1


@pytest.mark.parametrize(("original", "copy"), REWORDED_COPIES)
def test_reworded_copies_of_a_benchmark_question_are_found(original, copy):
    assert find_copy(["Unrelated", original], copy) == 1


@pytest.mark.parametrize(
    ("original", "other"),
    [
        (STORY, STORY.replace("15", "16")),
        (STORY, STORY.replace("three", "five")),
        (STORY, STORY.replace("15", "4").replace("4 days", "15 days")),
        ("What is 2 + 2?", "What is 2 + 2 * 3?"),
        ("What is 2 + 2?", "What is 2 * 2?"),
        ("What is (1 + 2) * 3?", "What is 1 + 2 * 3?"),
        ("Add 1, 23", "Add 12, 3"),
        ("Why?", "Why is the sky blue?"),
        ("How many pens are there?", "A box holds 6 pens. How many pens are there?"),
        (f"{GENERIC_STEM}\nA. Ice floats.\nB. Iron floats.", f"{GENERIC_STEM}\nA. Bats fly.\nB. Cats fly."),
        ("Find the shaded area." + DIAGRAM, "Find the shaded area." + DIAGRAM.replace("14", "16")),
        ("( [ { } ] < <", "( [ { } ] < < {"),
        ("( [ { } ] < <", "( { [ ] } < <"),
    ],
)
@pytest.mark.parametrize("verbatim", [False, True])
def test_other_problems_are_not_copies(original, other, verbatim):
    assert find_copy([original], other, verbatim=verbatim) is None


def test_an_instruction_of_the_whole_benchmark_is_no_evidence():
    questions = [f"{INSTRUCTION * 2}Name the capital of {country}." for country in ("Peru", "Chad", "Laos")]
    benchmark = [*questions, INSTRUCTION * 2 + STORY]
    assert find_copy(benchmark, f"{INSTRUCTION * 2}Name the capital of Mali.") is None
    assert find_copy(benchmark, f"Be brief. {STORY}") == 3


def test_an_instruction_of_a_few_questions_is_no_evidence():
    benchmark = [
        f"{INSTRUCTION * 2}\nif A then B; A; so B",
        f"{INSTRUCTION * 2}\nA or B; so A",
        STORY,
        STEM,
        GEOMETRY,
    ]
    assert find_copy(benchmark, f"{INSTRUCTION * 2}\nif C then D; D; so C") is None
    assert find_copy(benchmark, f"Be brief. {benchmark[1]}") == 1


def test_a_question_in_the_system_turn_is_found_on_either_side():
    def build_prompt(system_text):
        return Prompt([{"role": "system", "content": system_text}, {"role": "user", "content": "Solve it."}])

    assert build_index([STORY]).find_copied_question(build_prompt(INSTRUCTION + STORY)) == 0
    index = ContaminationIndex([build_prompt(STORY)], verbatim=True)
    assert [index.find_copied_question(build_prompt(text)) for text in (STORY, GEOMETRY)] == [0, None]


token_lists = st.lists(st.sampled_from("abcdef"), min_size=12, max_size=30)


@given(token_lists, token_lists, st.integers(0, 8))
def test_the_index_finds_what_a_direct_comparison_finds(original, other, start):
    question = original[start:] + other
    ngrams = set(iterate_ngrams(original, NGRAM_LENGTH))
    is_copy = len(ngrams & set(iterate_ngrams(question, NGRAM_LENGTH))) >= MIN_NGRAM_FRACTION * len(ngrams)
    assert (find_copy([" ".join(original)], " ".join(question)) == 0) == is_copy


def hold_out_and_ingest(ingest, pool_path, tmp_path, **overrides):
    """Return the held-out problems and the result of ingesting the pool against them."""
    artifacts, path = ingest(pool_path, **overrides).artifacts, tmp_path / HELD_OUT_FILE
    values = {key.replace("__", "."): value for key, value in overrides.items()}
    hold_out_questions(settings_with({"pool.paths": [str(pool_path)], **values}), artifacts, path)
    return read_benchmark(path, tmp_path), ingest(pool_path, evaluate__benchmarks=[str(path)], **overrides)


def build_swap_question(random):
    names = ["Ann", "Ben", "Cy", "Di"]
    swaps = " ".join("Then {} and {} swap hats.".format(*random.sample(names, 2)) for _ in range(4))
    return f"Ann, Ben, Cy and Di each wear a hat of their own. {swaps} Whose hat has {random.choice(names)}?"


@pytest.mark.parametrize(
    "build_question",
    [build_swap_question, lambda random: " ".join(random.choices("()[]{}<>", k=random.randint(3, 12)))],
)
def test_a_hold_out_removes_only_its_own_questions_from_a_templated_pool(
    ingest, tmp_path, caplog, build_question
):
    random = Random(0)
    questions = sorted({build_question(random) for _ in range(150)})[:100]
    path = write_jsonl(tmp_path / "pool.jsonl", [{"question": text, "response": "So."} for text in questions])
    problems, result = hold_out_and_ingest(ingest, path, tmp_path)
    assert {questions[row - 1] for row, _ in result.reasons} == {item.prompt.question for item in problems}
    assert "Left out 10 of 100 traces (10.0%) that answer held-out questions" in caplog.text


def test_a_hold_out_removes_every_wording_with_the_same_question_id(ingest, tmp_path):
    rows = [
        {"question": question, "response": "So.", "group": number}
        for number in range(10)
        for question in (f"What is twice {number}?", f"Double the number {number}.")
    ]
    path = write_jsonl(tmp_path / "pool.jsonl", rows)
    _, result = hold_out_and_ingest(ingest, path, tmp_path, pool__question_id="group")
    assert len({rows[row - 1]["group"] for row, _ in result.reasons}) == 1
    assert [reason for _, reason in result.reasons] == ["held_out"] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "dyck_languages",
        "logical_deduction",
        "multistep_arithmetic",
        "tracking_shuffled_objects",
        "word_sorting",
    ],
)
def test_a_hold_out_of_real_templated_questions(ingest, shared_data, tmp_path, name):
    path = shared_data / "steplabels" / "bigbench_mistake" / f"{name}.jsonl"
    problems, result = hold_out_and_ingest(ingest, path, tmp_path)
    held_out, rows = {problem.prompt.question for problem in problems}, read_jsonl(path)
    expected = [number for number, row in enumerate(rows, 1) if row["input"] in held_out]
    print(f"{name}: {len(problems)} questions held out, {len(expected)} of {len(rows)} traces")
    assert [row for row, reason in result.reasons if reason == "held_out"] == expected


def respell_latex(text):
    text = re.sub(r"\\([lg]e|ne)q?\b", lambda match: f"\\{match[1]}" + "q" * (len(match[0]) == 3), text)
    text = re.sub(r"\\frac\{(\d)\}\{(\d)\}", r"\\frac\1\2", text).replace("\\frac", "\\dfrac")
    text = re.sub(r"\^(\w)", r"^{\1}", re.sub(r"\\(?:left|right)\b", "", text))
    text = re.sub(r"(_\{[^{}]*\})(\^\{[^{}]*\})", r"\2\1", text).replace("\\cdot ", "\\times ")
    return re.sub(r"(?<!\\)\$(.+?)(?<!\\)\$", r"\\( \1 \\)", text)


def convert_to_unicode(text):
    text = re.sub(r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}", r"(\1)/(\2)", text)
    text = re.sub(r"\^\{?\\circ\}?", "°", re.sub(r"\^(?:2|\{2\})(?!\d)", "²", text))
    symbols = {"leq?": "≤", "geq?": "≥", "neq?": "≠", "pi": "π", "theta": "θ", "times": "×", "cdot": "·"}
    for command, symbol in (symbols | {"sqrt": "√", "angle": "∠", "triangle": "△", "infty": "∞"}).items():
        text = re.sub(rf"\\{command}(?![a-z])", symbol, text)
    return text.replace("$", "")


def add_options(text, labels="ABCD", order=(0, 1, 2, 3)):
    return text + "".join(
        f"\n{label}. {len(text) + 7 * index}" for label, index in zip(labels, order, strict=True)
    )


CHANGES = {
    "diagram removed": (str, lambda text: re.sub(r"(?s)\[asy\].*?\[/asy\]", "", text)),
    "LaTeX respelled": (str, respell_latex),
    "Unicode": (str, convert_to_unicode),
    "instruction added": (str, lambda text: f"{INSTRUCTION}\n\n{text}\n\nUse at most 2 lines."),
    "options added": (str, add_options),
    "options dropped": (add_options, str),
    "options reordered": (add_options, lambda text: add_options(text, order=(2, 0, 3, 1))),
    "options numbered": (add_options, lambda text: add_options(text, "1234")),
    "system turn": (str, str),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_changed_copies_of_real_benchmarks_are_found(shared_data, change):
    paths = [shared_data / "benchmarks" / f"{name}.jsonl" for name in ("math500", "aime24", "aime25")]
    questions = [row["problem"] for path in paths for row in read_jsonl(path)]
    change_original, change_copy = CHANGES[change]
    index = build_index(map(change_original, questions))
    prompts = [Prompt.from_question(change_copy(question)) for question in questions]
    if change == "system turn":
        request = {"role": "user", "content": "Solve it."}
        prompts = [Prompt([{"role": "system", "content": question}, request]) for question in questions]
    missed = [
        prompt.messages[0]["content"] for prompt in prompts if index.find_copied_question(prompt) is None
    ]
    print(f"{change}: {len(questions) - len(missed)} of {len(questions)} found", missed[:5])
    assert len(missed) <= 0.02 * len(questions)


@pytest.mark.slow
def test_gsm8k_training_questions_are_not_copies(shared_data):
    paths = [shared_data / "gsm8k" / "test.jsonl", *(shared_data / "benchmarks").iterdir()]
    index = build_index(row.get("problem") or row["question"] for path in paths for row in read_jsonl(path))
    questions = [row["question"] for row in read_jsonl(shared_data / "gsm8k" / "train.jsonl")]
    copies = [
        text for text in questions if index.find_copied_question(Prompt.from_question(text)) is not None
    ]
    print(f"{len(copies)} of {len(questions)} rejected", copies)
    assert len(copies) < 0.001 * len(questions)


def test_the_demo_pool_does_not_overlap_its_test_set(ingest, tmp_path):
    write_demo(tmp_path / "demo")
    result = ingest(
        tmp_path / "demo" / "pool.jsonl", evaluate__benchmarks=[str(tmp_path / "demo" / "test.jsonl")]
    )
    assert not result.rejected
