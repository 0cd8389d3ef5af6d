import pyarrow as pa
import pytest

from stepsift.methods.defects import find_text_defects

WORK = "There are 6 trays of 7 buns. That makes 6 * 7 = 42.\n"
STEP = "Count the buns that are left on the tray."


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (WORK + "So 30 buns are left.", None),
        (WORK + "So the baker has 30 buns", None),
        (WORK + "42 - 12 = 30", None),
        (WORK + "The answer is a", None),
        (WORK + "Remember:\n- count every single tray", None),
        ("Paris", None),
        ("The perimeter is " + "8 cm + " * 7 + "8 cm = 64 cm.", None),
        ("".join(f"Tray {n} has {n} buns, so we add {n}.\n" for n in range(9)), None),
        ("I cannot factor this directly, so I use the formula. The answer is 4.", None),
        ("Use ```x = 1``` here.", None),
        (WORK + "So the baker has", "truncated"),
        (WORK + "42 - 12 =", "truncated"),
        (WORK + "Next we subtract the 12 buns that were so", "truncated"),
        (WORK + "Next we subtr", "truncated"),
        (WORK + "The answer is", "truncated"),
        (WORK + "It is \\boxed{\\frac{1}{2", "truncated"),
        (WORK + "We take (42 - 1", "truncated"),
        (f"<think>\n{WORK}It is \\boxed{{30}}.", "truncated"),
        (f"<think>\n{WORK}</think>", "truncated"),
        ("```python\nx = 1\n", "truncated"),
        (WORK + f"{STEP}\n" * 3 + "A: 30", "looping"),
        (WORK + "".join(f"Step {n}: {STEP}\n" for n in range(4)) + "A: 30", "looping"),
        (WORK + "no " * 100 + ".", "looping"),
        ("我们来算一下。" + "让我再检查一下。" * 6, "looping"),
        ("I'm sorry, but I can't help with that.", "refusal"),
        ("<think>\nThey ask for a proof.\n</think>\nI am unable to provide that.", "refusal"),
        ("抱歉，我无法回答这个问题。", "refusal"),
    ],
)
def test_only_certain_defects_are_reported(response, expected):
    (defects,) = find_text_defects(pa.table({"response": [response]})).to_pylist()
    assert [name for name, is_present in defects.items() if is_present] == ([expected] if expected else [])


def test_the_source_can_report_truncation():
    traces = pa.table({"response": [WORK] * 3, "truncated": [True, False, None]})
    assert find_text_defects(traces)["truncated"].to_pylist() == [True, False, False]
