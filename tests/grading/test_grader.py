from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from stepsift.grading.golds import join_golds
from stepsift.grading.grader import Grade, Grader

CHOICES = "How long is it?\n(A) 3 cm\n(B) 12 cm\n(C) $\\frac{1}{2}$\n(D) none of these"


@pytest.mark.parametrize(
    ("gold", "text", "is_correct"),
    [
        (r"\frac{1}{2}", r"\boxed{0.5}", True),
        (r"3\sqrt{5}", r"\boxed{\sqrt{45}}", True),
        (r"3\sqrt{5}", r"\boxed{3}", False),
        (r"6\sqrt{2}", "So the answer is 6√2 cm.", True),
        (r"\sqrt{5}", "So the radius is sqrt(5) meters.", True),
        (r"\frac{\sqrt{3}}{2}", "The height is √3/2.", True),
        (r"\sqrt{x+1}", "The answer is sqrt(x + 1)", True),
        ("5", "So the radius is sqrt(5) meters.", False),
        ("3", "So the answer is three.", True),
        ("3", "So the answer is three hundred.", False),
        ("x+2y=0", r"\boxed{5x-y=0}", False),
        ("12, 35", r"\boxed{35}", False),
        (r"\frac{1}{3^{40}}", r"\boxed{\frac{1}{3^{41}}}", False),
        ("0.0000001", r"\boxed{0.0000002}", False),
        ("1e-07", r"\boxed{10^{-7}}", True),
        (r"2-\frac{3}{\mathrm{e}}", r"$2+\frac{3}{\mathrm{e}}$", False),
        ("8", r"Maybe \boxed{5}. That is wrong, so \boxed{8}", True),
        (r"2-\frac{3}{\mathrm{e}}", r"$2-3/e$", True),
        (r"\frac{1}{3^{40}}", r"\boxed{3^{-40}}", True),
        ("0", r"\boxed{0.0000001}", False),
        ("(1, 0.0000001)", r"\boxed{(1, 0.0000002)}", False),
        ("12, 35", r"\boxed{35, 12}", True),
        ("12, 35", r"So $x = \boxed{12}$ or $x = \boxed{35}$.", True),
        ("35", r"So $x = \boxed{12}$ or $x = \boxed{35}$.", False),
        (r"\frac{1}{3}", r"\boxed{0.333333}", True),
        ("025", r"\boxed{25}", True),
        ("27.0", r"\boxed{27}", True),
        (r"90^\circ", r"\boxed{90}", True),
        ("$2^{10}$", r"\boxed{1024}", True),
        (r"\begin{pmatrix} 1/2 \\ (2) \end{pmatrix}", r"\boxed{\begin{pmatrix}0.5\\2\end{pmatrix}}", True),
        (r"\text{Evelyn}", "The answer is Evelyn.", True),
        ("8", r"<think>Halve 16." + "\n\nDone.</think>" + r"\boxed{8}", True),
        ("5 km", "The answer is 5 cm.", False),
        ("5 km", "The answer is 5000 meters.", True),
        ("5 km", "The answer is 5.", True),
        ("5 kg", r"\boxed{5 \text{ hours}}", False),
        ("5", r"\boxed{5 \text{ million}}", False),
        ("5000000", "The answer is 5 million.", True),
        ("12500", r"So it costs \$12{,}500.", True),
        ("-5", "The change comes to −5.", True),
        ("5", "The balance comes to -$5.", False),
        ("0.6", "The answer is 60%.", True),
        ("7,5", "The answer is 7.5.", True),
        ("9 (pears)", r"\boxed{9}", True),
        ("7", "#### 3 4", False),
        ("2024-01-05", "The answer is 2024-05-01.", False),
        ("2:00", "The answer is 3:00.", False),
        ("9:15 p.m.", "The answer is 9:15 PM.", True),
        ("] ) >", "The answer is ])>", True),
        ("] ) >", "The answer is ) ] >", False),
        ("$0.50", "The answer is 50 cents.", True),
        ("0.5", "The answer is one half.", True),
        ("3", "The answer is three quarters.", True),
        ("yes", "The answer is True.", True),
        ("Paris", "The capital is Paris.", True),
        (r"(2, \infty)", r"\boxed{x > 2}", True),
        (r"[-1, 3)", r"\boxed{-1 \le x < 3}", True),
        (r"[2, \infty)", r"\boxed{x > 2}", False),
        ("x+2y=0", r"\boxed{2y + x = 0}", True),
        ("Mumbai ‖ Bombay", "The answer is Bombay.", True),
        ("Mumbai ‖ Bombay", "The answer is Delhi.", False),
        ("A, C", "The answer is C and A.", True),
        ("A, C", "The answer is A.", False),
        ("'a B'", "The answer is a B", True),
        ("'5  $'", "The answer is 5  $", True),
        ("'a B'", "The answer is 'a b'", False),
        ("['a', 'b']", 'The answer is ["a","b"].', True),
        ("8", r"<think>\boxed{8}? No.</think>It is 9.", False),
    ],
)
def test_equivalence(grader, gold, text, is_correct):
    assert grader.grade(gold, text).outcome == ("correct" if is_correct else "wrong")


@pytest.mark.parametrize(
    "text",
    [
        "#### 1,800",
        "A: 1800",
        "†Answer: 1800",
        "She sells 900 eggs at $2 each, so she makes $1,800.",
        "She makes **1800 dollars** in 2 days.",
        "The answer is 1800 dollars over 2 days.",
        "Final answer: After 2 days she has $1800",
        r"So we get \(900 \times 2 = 1800\).",
        "900 * 2 = <<900*2=1800>>1800",
        "答案是1800。",
        "**Answer:** She makes **\\$1,800.00** in 2 days.",
        "**Final Answer**\na₁ = 1800",
    ],
)
def test_the_format_of_an_answer_does_not_matter(grader, text):
    assert grader.grade("1800", text).outcome == "correct"
    assert grader.grade("2", text).outcome == "wrong"


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        (r"\boxed{B}", "B"),
        (r"\boxed{\text{(B)}}", "B"),
        ("†Answer: B. 12 cm", "B"),
        ("The answer is (b).", "B"),
        ("The answer is option B", "B"),
        ("A ruler shows that (A) is too short, so it must be (B).", "B"),
        ("The answer is 12 cm.", "B"),
        ("A ruler shows that it is 12.", "B"),
        ("B", "B"),
        (r"\boxed{\frac{1}{2}}", "C"),
        ("The answer is (A) or (B).", None),
        ("The answer is (B) or (A).", None),
        ("A ruler would help.", None),
    ],
)
def test_multiple_choice(grader, text, letter):
    for gold in "ABC":
        assert (grader.grade(gold, text, question=CHOICES).outcome == "correct") == (gold == letter)


def test_a_letter_stands_for_its_option_when_the_gold_is_text(grader):
    assert grader.grade("0.5", r"\boxed{C}", question=CHOICES).outcome == "correct"
    assert grader.grade("0.5", r"\boxed{A}", question=CHOICES).outcome == "wrong"


def test_a_truncated_generation_has_no_answer(grader):
    assert grader.grade("8", r"<think>Perhaps \boxed{8}, but", finished=False) == Grade("cut_off", None)


def test_a_text_without_an_answer(grader):
    assert grader.grade("8", "I do not know.") == Grade("no_answer", None)


@pytest.mark.parametrize("gold", ["", " ", None, r"\frac{", "$$", "???"])
def test_unparsable_gold_is_never_correct(grader, gold):
    assert grader.grade(gold, r"\boxed{1}").outcome == "bad_reference"
    assert grader.grade(gold, f"The answer is {gold}").outcome == "bad_reference"


@pytest.mark.slow
def test_a_hanging_answer_times_out_in_a_thread_and_leaves_nothing_running():
    children = set(psutil.Process().children())
    with Grader(timeout_seconds=0.5) as grader, ThreadPoolExecutor(2) as threads:
        texts = [r"\boxed{\sqrt{4}}", r"\boxed{7^{7^{7^{7}}}}", r"\boxed{\frac{4}{2}}"]
        grades = list(threads.map(lambda text: grader.grade("2", text).outcome, texts))
    assert grades == ["correct", "timeout", "correct"]
    assert set(psutil.Process().children()) <= children


def test_an_undecided_comparison_is_unknown(grader):
    assert grader.grade("Mumbai", "The answer is Mumbai, India.").outcome == "unknown"
    assert grader.grade("B", "The answer is A or B.", question=CHOICES).outcome == "unknown"


@pytest.mark.parametrize(
    ("golds", "expected"),
    [
        (["Mumbai", "Bombay"], "Mumbai ‖ Bombay"),
        (["60%", "0.6"], "60% ‖ 0.6"),
        (["12", "35"], "12, 35"),
        (["1,000", "2,000"], "1000, 2000"),
        (["A", "C"], "A, C"),
        (["7", "7"], "7"),
    ],
)
def test_a_list_of_golds_holds_aliases_or_parts(golds, expected):
    assert join_golds(golds) == expected
