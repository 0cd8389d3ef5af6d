import pyarrow as pa
import pytest

from stepsift.settings.steps import ChatSettings
from stepsift.tokenization.responses import parse_response, resolve_thinking

CALL = '<tool_call>\n{"name": "write", "arguments": {"text": "</tool_call>"}}\n</tool_call>'
PARSED_CALL = {"name": "write", "arguments": {"text": "</tool_call>"}}


@pytest.mark.parametrize(
    ("text", "reasoning", "reply", "calls"),
    [
        (" 7 ", None, "7", []),
        ("<think>\n3+4\n</think>\n\n7", "3+4", "7", []),
        ("<think>\n3+4 and", "3+4 and", None, []),
        ("It ends with </think> here.", None, "It ends with </think> here.", []),
        (f"<think>\n{CALL}\n</think>\n\nSure.\n{CALL}\n{CALL}", CALL, "Sure.", [PARSED_CALL] * 2),
        (f"{CALL} is the format.", None, f"{CALL} is the format.", []),
        ("<tool_call>\n{broken\n</tool_call>", None, "<tool_call>\n{broken\n</tool_call>", []),
        (
            '<tool_call>{"name": "f", "id": 1}</tool_call>',
            None,
            '<tool_call>{"name": "f", "id": 1}</tool_call>',
            [],
        ),
    ],
)
def test_only_well_formed_markup_is_parsed(text, reasoning, reply, calls):
    parsed = parse_response(text)
    assert [span and text[span] for span in parsed[:2]] == [reasoning, reply]
    assert parsed.tool_calls == calls


@pytest.mark.parametrize(
    ("setting", "responses", "expected"),
    [
        (None, ["7", "Use <think> tags.", "<think>\n\n</think>7"], False),
        (None, ["7", "<think>\n3+4\n</think>\n\n7"], True),
        (False, ["<think>\n3+4\n</think>\n\n7"], False),
        (True, ["7"], True),
    ],
)
def test_thinking_follows_the_traces_unless_it_is_set(setting, responses, expected):
    tables = [pa.table({"response": [response]}) for response in responses]
    assert resolve_thinking(ChatSettings(thinking=setting), tables).thinking is expected
