import json

import pytest

from stepsift.errors import StepsiftError
from stepsift.utils.storage import read_table

QUESTION, REASONING, REPLY = "What is 3 + 4?", "Add them.\n\n3 + 4 = 7.", "The answer is 7."
TRACE = f"<think>\n{REASONING}\n</think>\n\n{REPLY}"
USER = {"role": "user", "content": QUESTION}
SAME_TRACE = {
    "question and response": {"question": QUESTION, "response": TRACE},
    "tight tags": {"Problem": QUESTION, "Completion": f"<think>{REASONING}</think>{REPLY}"},
    "no opening tag": {"prompt": QUESTION, "completion": f"{REASONING}\n</think>\n{REPLY}"},
    "alpaca": {"instruction": QUESTION, "input": "", "output": TRACE},
    "solution": {"problem": QUESTION, "solution": TRACE, "answer": "7"},
    "messages": {"messages": [USER, {"role": "assistant", "content": TRACE}]},
    "messages as text": {"messages": json.dumps([USER, {"role": "assistant", "content": TRACE}])},
    "trailing question": {"messages": [USER, {"role": "assistant", "content": TRACE}, USER]},
    "reasoning_content": {
        "messages": [USER, {"role": "assistant", "content": REPLY, "reasoning_content": REASONING}]
    },
    "typed parts": {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": QUESTION}]},
            {
                "role": "assistant",
                "content": [{"type": "thinking", "thinking": REASONING}, {"type": "text", "value": REPLY}],
            },
        ]
    },
    "channels": {
        "messages": [
            USER,
            {"role": "assistant", "channel": "analysis", "content": REASONING},
            {"role": "assistant", "channel": "final", "content": REPLY},
        ]
    },
    "sharegpt": {"conversations": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": TRACE}]},
    "trl": {"prompt": [USER], "completion": [{"role": "assistant", "content": TRACE}]},
    "prompt beside its response": {"messages": [USER], "response": TRACE},
    "generations": {"problem": QUESTION, "generations": [TRACE]},
    "nested generations": {"problem": QUESTION, "responses": [{"text": TRACE, "score": 1}]},
    "s1k": {"question": QUESTION, "thinking_trajectories": [REASONING], "attempt": REPLY, "solution": "7"},
    "reasoning column": {"Question": QUESTION, "Complex_CoT": REASONING, "Response": REPLY},
    "reasoning as a switch": {"input": [USER], "output": TRACE, "reasoning": "on"},
    "a judge's reasoning": {
        "question": QUESTION,
        "response": TRACE,
        "judge_reasoning": "Fine by me.",
        "judge_answer": "ok",
    },
    "rendered prompt": {"instruction": "What is", "prompt": QUESTION, "output": TRACE},
    "openthoughts": {
        "question": QUESTION,
        "response": f"<|begin_of_thought|>\n\n{REASONING}\n\n<|end_of_thought|>\n\n"
        f"<|begin_of_solution|>\n\n{REPLY}\n\n<|end_of_solution|>",
    },
    "harmony": {
        "text": f"<|start|>user<|message|>{QUESTION}<|end|><|start|>assistant<|channel|>analysis<|message|>{REASONING}"
        "<|end|>"
        f"<|start|>assistant<|channel|>final<|message|>{REPLY}<|return|>"
    },
    "harmony response": {
        "question": QUESTION,
        "response": f"<|channel|>analysis<|message|>{REASONING}<|end|>"
        f"<|start|>assistant<|channel|>final<|message|>{REPLY}",
    },
    "chatml": {"text": f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n{TRACE}<|im_end|>\n"},
}


@pytest.mark.parametrize("layout", SAME_TRACE)
def test_every_layout_gives_the_same_trace(ingest, layout):
    expected = ingest([SAME_TRACE["question and response"]])["id"]
    result = ingest([SAME_TRACE[layout]])
    assert not result.reasons
    assert (result["response"], result.prompts[0].messages, result["id"]) == ([TRACE], [USER], expected)


def test_one_file_may_mix_layouts(ingest):
    result = ingest(list(SAME_TRACE.values()))
    assert len(result.traces) == 1
    assert {reason for _, reason in result.reasons} == {"duplicate"}


def test_steps_are_joined_and_their_starts_kept(ingest):
    result = ingest([{"problem": QUESTION, "steps": ["One.\nStill one.", "", "Two."], "generator": "m"}])
    assert (result["response"], result["step_starts"], result["teacher"]) == (
        ["One.\nStill one.\n\nTwo."],
        [[0, 17]],
        ["m"],
    )


def test_tool_calls_become_text_and_the_last_assistant_turn_is_the_response(ingest):
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a": 3}'}}
    turns = [
        USER,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "7"},
    ]
    result = ingest(
        [{"messages": [*turns, {"role": "assistant", "content": REPLY}], "tools": '[{"name": "add"}]'}]
    )
    prompt = result.prompts[0]
    assert (
        prompt.messages[1]["content"] == '<tool_call>\n{"name": "add", "arguments": {"a": 3}}\n</tool_call>'
    )
    assert (result["response"], prompt.tools) == (
        [REPLY],
        [{"type": "function", "function": {"name": "add"}}],
    )


def test_alpaca_system_history_and_input(ingest):
    row = {"system": "S", "history": [["q", "a"]], "instruction": "Add.", "input": "3, 4", "output": "7"}
    assert [turn["content"] for turn in ingest([row]).prompts[0].messages] == ["S", "q", "a", "Add.\n3, 4"]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"Body": "Tom has three pens.", "Question": "How many?"}, "Tom has three pens.\nHow many?"),
        ({"context": ["It is red.", "It is round."], "question": "What?"}, "It is red.\nIt is round.\nWhat?"),
        ({"question": "Sort these.", "input": "3 1 2"}, "Sort these.\n3 1 2"),
        ({"problem": "Fix it.", "starter_code": "def f(): ..."}, "Fix it.\ndef f(): ..."),
        ({"question": QUESTION, "input": f"Q: {QUESTION}\nA:"}, QUESTION),
        ({"question": QUESTION, "prompt": f"Think it through. {QUESTION}"}, QUESTION),
        ({"question": QUESTION, "article": "doc-17", "a": 3, "b": 4}, QUESTION),
        ({"question": QUESTION, "options": {"temperature": 0.7}}, QUESTION),
        (
            {"question": QUESTION, "options": "A) 1,000 B) 7.5 C) f(a) - b"},
            f"{QUESTION}\nA. 1,000\nB. 7.5\nC. f(a) - b",
        ),
        ({"question": QUESTION, "options": "six or seven"}, f"{QUESTION}\nsix or seven"),
    ],
)
def test_the_parts_of_a_question_are_joined(ingest, columns, expected):
    assert ingest([columns | {"response": REPLY}]).questions == [expected]


@pytest.mark.parametrize(
    "columns", [{"problem": "A train leaves the station at noon."}, {"context": {"title": ["a"]}}]
)
def test_a_column_that_may_be_part_of_the_question_is_refused(ingest, columns):
    (name,), rows = columns, [{"question": "When does it arrive?", "response": REPLY, **columns}]
    with pytest.raises(
        StepsiftError, match=rf"{name} may be part of the question.*pool\.question=question,{name}"
    ):
        ingest(rows)
    assert ingest(rows, pool__ignore=[name]).questions == ["When does it arrive?"]
    assert ingest(rows, pool__question=["question", name]).questions[0].count("\n") == 1


@pytest.mark.parametrize(
    ("response", "expected", "step_starts"),
    [
        (REPLY, f"One.\n\nTwo.\n\n{REPLY}", [0, 6, 12]),
        ("One. Two.", "One.\n\nTwo.", [0, 6]),
        (f"One. Two. {REPLY}", f"One. Two. {REPLY}", [0, 5]),
    ],
)
def test_a_response_beside_its_steps_is_kept(ingest, response, expected, step_starts):
    result = ingest([{"question": QUESTION, "steps": ["One.", "Two."], "response": response}])
    assert (result["response"], result["step_starts"]) == ([expected], [step_starts])


def test_steps_keep_their_reasoning_in_think_tags(ingest):
    expected = ["<think>\nAdd.\n</think>\n\nSeven."]
    assert ingest([{"question": QUESTION, "steps": ["Add.\n</think>", "Seven."]}])["response"] == expected
    rows = [{"question": QUESTION, "plan": "Add.", "lines": ["Seven."]}]
    assert ingest(rows, pool__steps="lines", pool__reasoning="plan")["response"] == expected


def test_a_response_is_never_its_own_gold(ingest):
    solution = "Add 3 and 4.\n#### 7"
    assert ingest([{"question": QUESTION, "answer": solution}])["gold"] == [None]
    assert ingest([{"question": QUESTION, "response": solution, "solution": solution}])["gold"] == [None]
    assert ingest([{"question": QUESTION, "response": "It is 8.", "answer": solution}])["gold"] == ["7"]


@pytest.mark.parametrize(
    ("value", "gold"), [(27.0, "27"), (0, "0"), ("025", "025"), (3**50, str(3**50)), ([1, 2], "1, 2")]
)
def test_gold_values(ingest, value, gold):
    assert ingest([{"question": QUESTION, "response": REPLY, "answer": value}])["gold"] == [gold]


def test_the_reference_does_not_replace_a_missing_response(ingest):
    incomplete = {"question": QUESTION, "answer": "Add 3 and 4.\n#### 7"}
    assert ingest([incomplete, {**incomplete, "response": REPLY}]).reasons == [(1, "no_response")]


def test_settings_map_nested_columns(ingest):
    row = {
        "in": {"q": QUESTION},
        "gpt-4.1": {"text": "a"},
        "out": [{"text": "b"}, {"text": "c"}],
        "meta": {"key": 7},
    }
    result = ingest(
        [row], pool__question=["in.q"], pool__response=["gpt-4.1.text", "out.text"], pool__gold="meta.key"
    )
    assert result["response"] == ["a", "b", "c"]
    assert (result["teacher"], result["gold"]) == (["gpt-4.1", "out", "out"], ["7"] * 3)


@pytest.mark.parametrize(
    ("row", "values", "message"),
    [
        ({"question": QUESTION, "answer": "7"}, {}, "columns are: question, answer.*pool.response"),
        ({"x": QUESTION, "response": REPLY}, {}, "columns are: x, response.*pool.question"),
        ({"question": QUESTION, "response": REPLY, "output": TRACE}, {}, "could be in response or output"),
        (
            {"question": QUESTION, "response": REPLY},
            {"pool__gold": "anser"},
            "pool.gold names the column 'anser'",
        ),
    ],
)
def test_unclear_files_are_refused_with_the_setting_to_add(ingest, row, values, message):
    with pytest.raises(StepsiftError, match=message):
        ingest([row], **values)


TRACE_COUNTS = {
    "alpaca_identity.json": 20,
    "alpaca_null_output.json": 9,
    "aqua_rationale.jsonl": 20,
    "gsm8k_socratic.jsonl": 20,
    "harmony_raw.txt": 1,
    "made_alpaca_think.json": 8,
    "made_llamafactory_mllm.json": 8,
    "made_openthoughts.jsonl": 8,
    "nemo_generation.jsonl": 5,
    "openai_messages.jsonl": 20,
    "prompt_completion.jsonl": 17,
    "reasoning_content_zh.jsonl": 11,
    "response_list.jsonl": 39,
    "sharegpt_tools.json": 7,
    "thought_solution_tags.jsonl": 3,
    "typed_parts_reasoning.jsonl": 8,
}
REFUSAL_MESSAGES = {
    "mgsm_no_header.tsv": "no header",
    "model_named_column.json": "pool.response=deepseek-reasoner",
    "text_only.jsonl": "columns are: text",
    "verl_gsm8k.jsonl": "extra_info.answer",
    "verl_gsm8k.parquet": "extra_info.answer",
    "verl_prompt_only.parquet": "hold a response",
}


@pytest.mark.parametrize("name", TRACE_COUNTS)
def test_real_files_are_read(ingest, shared_data, name):
    assert len(ingest(shared_data / "layouts" / name).traces) == TRACE_COUNTS[name]


@pytest.mark.parametrize("name", REFUSAL_MESSAGES)
def test_real_files_without_clear_responses_are_refused(ingest, shared_data, name):
    with pytest.raises(StepsiftError, match=REFUSAL_MESSAGES[name]):
        ingest(shared_data / "layouts" / name)


def test_real_traces_get_the_same_ids_in_every_layout(ingest, shared_data):
    directory = shared_data / "layouts"
    names = ["multiline.tsv", "reasoning_content.jsonl", "s1k.jsonl", "s1k_1_1.jsonl", "sharegpt_think.json"]
    expected = ingest(directory / "made_harmony.jsonl")
    for name in [*names, "trl_prompt_completion.jsonl"]:
        assert ingest(directory / f"made_{name}")["id"] == expected["id"]
    assert set(expected["id"]) < set(ingest(directory / "made_openr1.parquet")["id"])
    assert ingest(directory / "made_openthoughts.jsonl")["response"] == expected["response"]
    configured = ingest(
        directory / "model_named_column.json", pool__response=["deepseek-reasoner (question)"]
    )
    assert (configured["id"][0], configured["gold"][0]) == (expected["id"][0], "540")


def test_gsm8k_model_solutions(ingest, shared_data):
    result = ingest(shared_data / "gsm8k" / "model_solutions.jsonl")
    assert len(result.traces) + len(result.rejected) == 3600
    assert result["teacher"][:4] == [
        "6b_finetuning",
        "6b_verification",
        "175b_finetuning",
        "175b_verification",
    ]
    assert result["gold"][:4] == ["18"] * 4


def test_a_candidate_object_without_a_known_text_key_names_its_keys(ingest):
    rows = [{"question": "Why?", "generations": [{key: TRACE}]} for key in ("text", "body")]
    rejected = read_table(ingest(rows).artifacts.ingest_rejected)
    assert "['body']" in rejected["detail"][0].as_py()
