"""Real chat templates. `python -m tests.tokenization.test_real_templates` prints the table of docs/models.md."""

import json
import re
import tempfile
from collections import defaultdict
from functools import cache
from itertools import pairwise
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from stepsift.errors import Rejection, StepsiftError
from stepsift.prompt import Prompt
from stepsift.settings.steps import ChatSettings
from stepsift.tokenization.encoder import Encoder
from stepsift.tokenization.segmentation import split_response
from tests.chat_templates import TEMPLATE_NAMES, read_template, save_byte_tokenizer

TOOL = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Zdefinition",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "A city."}},
            "required": ["city"],
        },
    },
}
CALL = f"<tool_call>\n{json.dumps({'name': 'look_up', 'arguments': {'city': 'Zargument'}})}\n</tool_call>"
PLAIN = "Zfirst\n\nZreply"
REASONED = "<think>\nZthought\n\nZsecond\n</think>\n\nZreply"
QUESTION = Prompt.from_question("Zquestion")


def build_prompt(*turns, tools=None):
    return Prompt([{"role": role, "content": content} for role, content in turns], tools)


# Each word that starts with Z must reach the model.
TRACES = {
    "plain": (QUESTION, PLAIN),
    "reasoning": (QUESTION, REASONED),
    "system": (build_prompt(("system", "Zsystem"), ("user", "Zquestion")), PLAIN),
    "multi-turn": (
        build_prompt(
            ("user", "Zearlier"), ("assistant", "<think>\nold\n</think>\n\nZanswer"), ("user", "Zquestion")
        ),
        REASONED,
    ),
    "tool call": (build_prompt(("user", "Zquestion"), tools=[TOOL]), CALL),
    "reasoned call": (
        build_prompt(("user", "Zquestion"), tools=[TOOL]),
        f"<think>\nZthought\n</think>\n\n{CALL}",
    ),
    "tool result": (
        build_prompt(("user", "Zquestion"), ("assistant", CALL), ("tool", "Zresult"), tools=[TOOL]),
        PLAIN,
    ),
}
REFUSALS = ("template_error", "template_drops_text", "thinking_disabled")


@pytest.fixture(scope="module")
def get_encoder(tmp_path_factory):
    @cache
    def get_directory(name):
        directory = tmp_path_factory.mktemp(name)
        save_byte_tokenizer(directory, read_template(name))
        return directory

    @cache
    def get_encoder(name, thinking):
        return Encoder(get_directory(name), chat=ChatSettings(thinking=thinking))

    return get_encoder


def decode_continuation(encoder, prompt, response):
    [encoded] = encoder.encode([prompt], [response])
    return encoder.tokenizer.decode(encoded.tokens[encoded.n_prompt :])


def check_template(directory, name):
    """Assert that no trace is altered in silence. Return the kinds of trace that are refused."""
    save_byte_tokenizer(directory, read_template(name))
    refused = []
    encoders = {
        thinking: Encoder(directory, chat=ChatSettings(thinking=thinking)) for thinking in (False, True)
    }
    for thinking, encoder in encoders.items():
        for kind, (prompt, response) in TRACES.items():
            has_reasoning = "<think>" in response
            if has_reasoning and not thinking:
                continue
            [encoded] = encoder.encode([prompt], [response], [split_response(response, "paragraph").ends])
            if isinstance(encoded, Rejection):
                assert encoded.reason in REFUSALS and encoded.detail, (name, kind)
                refused.append(kind)
                continue
            assert encoded.tokens[: encoded.n_prompt].tolist() == encoder.encode_prompt(prompt), (name, kind)
            assert encoded.tokens[-1] in encoder.stop_ids, (name, kind)
            generated = encoded.tokens[encoded.n_prompt : -1].tolist()
            assert not set(generated) & set(encoder.stop_ids), (name, kind)
            prompt_text, continuation = map(
                encoder.tokenizer.decode, (encoded.tokens[: encoded.n_prompt], generated)
            )
            for text, rendered in ((prompt.to_json(), prompt_text), (response, continuation)):
                assert [word for word in re.findall(r"Z[a-z]+", text) if word not in rendered] == [], (
                    name,
                    kind,
                )
            assert "Stepsift" not in prompt_text + continuation, (name, kind)
            if prompt is QUESTION:
                assert encoder.decode_response(generated).strip() == response, (name, kind)
                bounds = pairwise([0, *encoded.token_ends])
                segments = [encoder.tokenizer.decode(generated[start:end]) for start, end in bounds]
                assert [re.findall(r"Z[a-z]+", segment) for segment in segments] == [
                    [word] for word in re.findall(r"Z[a-z]+", response)
                ], (name, kind)
    # Any program that loads a trained model's tokenizer must build the prompt that it was trained after.
    encoders[False].save(directory / "saved")
    parts = [{"role": "user", "content": [{"type": "text", "text": "Zquestion"}]}]
    tokenizer = AutoTokenizer.from_pretrained(directory / "saved")
    if "strftime_now" not in tokenizer.chat_template:
        text = encoders[False].tokenizer.decode(encoders[False].encode_prompt(QUESTION))
        assert any(
            text == tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            for messages in (QUESTION.messages, parts)
        ), name
    has_switch = encoders[False].encode_prompt(QUESTION) != encoders[True].encode_prompt(QUESTION)
    return has_switch, tuple(kind for kind in TRACES if kind in refused)


def build_status_table(directory):
    names_by_status = defaultdict(list)
    for name in TEMPLATE_NAMES:
        names_by_status[check_template(directory / name, name)].append(name)
    rows = [
        f"| {', '.join(names)} | {'yes' if has_switch else 'no'} | {', '.join(refused) or 'none'} |"
        for (has_switch, refused), names in sorted(
            names_by_status.items(), key=lambda item: (len(item[0][1]), item)
        )
    ]
    return "\n".join(["| Templates | Thinking switch | Traces refused |", "|---|---|---|", *rows])


@pytest.mark.slow
def test_every_template_keeps_all_text_after_its_generation_prompt_or_refuses(tmp_path):
    table = build_status_table(tmp_path)
    assert table in (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "thinking", "response", "expected"),
    [
        ("qwen3_v2", False, "7", "7<|im_end|>"),
        ("qwen3_v2", True, "<think>\n3+4\n</think>\n\n7", "<think>\n3+4\n</think>\n\n7<|im_end|>"),
        ("qwen3_v2", True, "7", "<think>\n\n</think>\n\n7<|im_end|>"),
        ("qwen3_v2", True, "<think>\n3+4 and", "<think>\n3+4 and<|im_end|>"),
        (
            "qwen3_v2",
            True,
            "The tag </think> ends it.",
            "<think>\n\n</think>\n\nThe tag </think> ends it.<|im_end|>",
        ),
        ("deepseek_r1_distill", False, "7", "\n</think>\n\n7<｜end▁of▁sentence｜>"),
        ("deepseekv3_v5", True, "<think>\n3+4\n</think>\n\n7", "\n3+4\n</think>\n\n7<｜end▁of▁sentence｜>"),
        ("glm4_7", True, "<think>\n3+4\n</think>\n\n7", "3+4</think>7<|user|>"),
        (
            "glm4_7",
            True,
            f"<think>\n3+4\n</think>\n\n{CALL}",
            "3+4</think><tool_call>look_up<arg_key>city</arg_key><arg_value>Zargument</arg_value></tool_call>"
            "<|observation|>",
        ),
        (
            "gptoss",
            True,
            "<think>\n3+4\n</think>\n\n7",
            "<|channel|>analysis<|message|>3+4<|end|><|start|>assistant<|channel|>final<|message|>7<|return|>",
        ),
        ("gemma4", True, "<think>\n3+4\n</think>\n\n7", "<|channel>thought\n3+4\n<channel|>7<turn|>"),
        (
            "gemma4",
            True,
            CALL,
            '<|tool_call>call:look_up{city:<|"|>Zargument<|"|>}<tool_call|><|tool_response>',
        ),
        ("mistral_medium_3_5", True, "<think>\n3+4\n</think>\n\n7", "[THINK]3+4[/THINK]7</s>"),
        ("llama3_1", True, CALL, '{"name": "look_up", "parameters": {"city": "Zargument"}}<|eot_id|>'),
        ("llama3_1", True, "<think>\n3+4\n</think>\n\n7", "<think>\n3+4\n</think>\n\n7<|eot_id|>"),
    ],
)
def test_a_response_is_trained_in_the_native_markup(get_encoder, name, thinking, response, expected):
    assert decode_continuation(get_encoder(name, thinking), QUESTION, response) == expected


@pytest.mark.parametrize("kind", ["reasoning", "multi-turn", "reasoned call"])
def test_tokens_equal_the_templates_own_rendering_where_it_is_consistent(get_encoder, kind):
    encoder, (prompt, response) = get_encoder("qwen3_v2", True), TRACES[kind]
    messages = [*prompt.messages, {"role": "assistant", "content": response}]
    expected = encoder.tokenizer.apply_chat_template(messages, tools=prompt.tools, tokenize=False)
    assert encoder.tokenizer.decode(encoder.encode([prompt], [response])[0].tokens) + "\n" == expected


def test_the_system_prompt_reaches_training_with_mistral_nemo(get_encoder):
    encoder = get_encoder("mistral_nemo", False)
    [encoded] = encoder.encode([TRACES["system"][0]], ["7"])
    assert encoder.tokenizer.decode(encoded.tokens) == "<s>[INST]Zsystem\n\nZquestion[/INST]7</s>"


@pytest.mark.parametrize(
    ("name", "trace", "reason", "detail"),
    [
        ("qwen3_v2", TRACES["reasoning"], "thinking_disabled", "chat.thinking"),
        ("phi4", (Prompt(TRACES["tool result"][0].messages), "7"), "template_drops_text", "the role tool"),
        ("phi4", TRACES["tool call"], "template_drops_text", "the tool definitions"),
        (
            "llama3_1",
            (QUESTION, f"I will look.\n{CALL}"),
            "template_drops_text",
            "the text beside a tool call",
        ),
    ],
)
def test_what_a_template_cannot_express_is_rejected_with_the_reason(get_encoder, name, trace, reason, detail):
    [rejection] = get_encoder(name, False).encode(*([value] for value in trace))
    assert rejection.reason == reason
    assert detail in rejection.detail


def test_template_arguments_are_applied_and_saved(tmp_path):
    save_byte_tokenizer(tmp_path, read_template("gptoss"))
    encoder = Encoder(tmp_path, chat=ChatSettings(template_arguments={"reasoning_effort": "high"}))
    assert "Reasoning: high" in encoder.tokenizer.decode(encoder.encode_prompt(QUESTION))
    expected = encoder.encode_prompt(QUESTION)
    assert Encoder(tmp_path).encode_prompt(QUESTION) != expected
    encoder.save(tmp_path / "saved")
    (tmp_path / "config.json").copy_into(tmp_path / "saved")
    assert Encoder(tmp_path / "saved").encode_prompt(QUESTION) == expected


def test_an_argument_that_the_template_refuses_stops_with_its_message(tmp_path):
    save_byte_tokenizer(tmp_path, read_template("mistral_medium_3_5"))
    with pytest.raises(StepsiftError, match=r"reasoning_effort must be.*chat\.template_arguments"):
        Encoder(tmp_path, chat=ChatSettings(template_arguments={"reasoning_effort": "some"}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        print(build_status_table(Path(temporary_directory)))
