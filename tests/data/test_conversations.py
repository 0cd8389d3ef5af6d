import json

import pytest

from stepsift.data.export.subset import write_subset
from stepsift.data.markup import canonicalize_response
from tests.support import read_jsonl

QUESTION, RIGHT, WRONG = "What is 8 + 5?", "Add them.\n\nThe answer is 13.", "Add them.\n\nThe answer is 12."
USER, RETRY = {"role": "user", "content": QUESTION}, {"role": "user", "content": "Check that."}
REASONING = "Eight and two make ten, and then I"
OPEN_RESPONSE = f"<think>\n{REASONING}"


def build_reply(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def export_records(result, path, format):
    write_subset(result.artifacts, result["id"], path, format)
    return read_jsonl(path)


@pytest.mark.parametrize(
    "row",
    [
        {"question": QUESTION, "reasoning_content": REASONING, "response": None, "finish_reason": "length"},
        {"question": QUESTION, "reasoning": REASONING, "response": ""},
        {"question": QUESTION, "response": OPEN_RESPONSE},
        {"question": QUESTION, "response": f"<|im_start|>think\n{REASONING}"},
        {"question": QUESTION, "response": f"<|channel|>analysis<|message|>{REASONING}"},
        {"messages": [USER, build_reply(None, reasoning_content=REASONING)], "stop_reason": "max_tokens"},
        {
            "question": QUESTION,
            "responses": [{"message": {"reasoning": REASONING}, "finish_reason": "length"}],
        },
    ],
)
def test_truncated_reasoning_stays_open(ingest, row):
    result = ingest([row])
    assert (result["response"], result["truncated"]) == ([OPEN_RESPONSE], [True])


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"finish_reason": "length"}, True),
        ({"finish_reason": "stop", "stop_reason": 151645}, False),
        ({"finish_reason": "surprise"}, None),
        ({"meta_info": {"finish_reason": {"type": "length", "length": 9}}}, True),
        ({"Truncated": "False"}, False),
        ({}, None),
    ],
)
def test_finish_reasons(ingest, fields, expected):
    result = ingest([{"question": QUESTION, "reasoning": REASONING, "response": "So it is", **fields}])
    assert (result["response"], result["truncated"]) == (
        [f"{OPEN_RESPONSE}\n</think>\n\nSo it is"],
        [expected],
    )


def test_each_candidate_has_its_own_finish_reason(ingest):
    row = {"problem": QUESTION, "generations": ["a", "b", "c"], "finish_reasons": ["stop", "length", None]}
    assert ingest([row])["truncated"] == [False, True, None]
    choices = [
        {"message": build_reply(text), "finish_reason": reason}
        for text, reason in (("a", "length"), ("b", "stop"))
    ]
    row = {"question": QUESTION, "reply": {"choices": choices}}
    assert ingest([row], pool__response=["reply.choices.0.message.content"])["truncated"] == [True]
    assert ingest([row], pool__response=["reply.choices"])["truncated"] == [True, False]


def test_whitespace_and_a_teachers_system_prompt_do_not_make_another_question(ingest):
    variants = [
        ("", QUESTION),
        ("", f" {QUESTION}\n"),
        ("You are Ada 2.5.", QUESTION),
        ("Think first.", QUESTION),
    ]
    rows = [{"system": system, "question": question, "response": RIGHT} for system, question in variants]
    result = ingest([*rows, {"system": "", "question": "What is 8 + 6?", "response": RIGHT}])
    assert len(set(result["id"])) == 5
    assert [value == result["question_id"][0] for value in result["question_id"]] == [True] * 4 + [False]


def test_a_question_without_a_question_mark_is_not_a_generic_request(ingest):
    variants = [("Use 3 steps.", "Describe a caf\u00e9."), ("Ready?", "Describe a\u00a0cafe\u0301.")]
    rows = [{"system": system, "question": question, "response": RIGHT} for system, question in variants]
    assert len(set(ingest(rows)["question_id"])) == 1


def test_trace_ids_are_those_of_release_0_1_0(ingest):
    row = {"system": "Think first.", "question": f"{QUESTION}\n", "response": RIGHT, "key": 1}
    assert (
        ingest([row])["id"]
        == ingest([row], pool__question_id="key")["id"]
        == ["c3ba8d3031e8a9fee0058fe717880ead"]
    )


@pytest.mark.parametrize(
    ("system_prompts", "request_text"),
    [
        (["What is 2 + 3?", "What is 2 + 4?"], "Solve it."),
        ([f"A tale of {name}." for name in "abcdefghijkl"], "Who is it about?"),
    ],
)
def test_a_question_in_the_system_prompt_distinguishes_questions(ingest, system_prompts, request_text):
    rows = [{"system": text, "question": request_text, "response": RIGHT} for text in system_prompts]
    assert len(set(ingest(rows)["question_id"])) == len(rows)


def test_a_column_can_identify_questions(ingest):
    rows = [
        {"question": text, "response": RIGHT, "key": key}
        for text, key in (("a", 1), ("b", "1"), ("a ", 2), ("c", None))
    ]
    first, *others = ingest(rows, pool__question_id="key")["question_id"]
    assert [value == first for value in others] == [True, False, False]


@pytest.mark.parametrize(
    "flag", [{"weight": 0}, {"loss": False}, {"train": False}, {"loss_mask": 0}, {"masked": True}]
)
def test_a_turn_without_loss_is_never_the_response(ingest, flag):
    conversations = [
        [USER, build_reply(RIGHT), RETRY, build_reply(WRONG, **flag)],
        [USER, build_reply(WRONG, **flag)],
    ]
    result = ingest([{"messages": messages} for messages in conversations])
    assert (result["response"], result.prompts[0].messages) == ([RIGHT], [USER])
    assert result.reasons == [(2, "negative_example")]


@pytest.mark.parametrize(
    ("format", "column"), [("records", "messages"), ("trl", "messages"), ("sharegpt", "conversations")]
)
def test_exports_keep_loss_flags_which_do_not_change_the_id(ingest, tmp_path, format, column):
    expected_ids = ingest([{"messages": [USER, build_reply(WRONG), RETRY, build_reply(RIGHT)]}])["id"]
    result = ingest([{"messages": [USER, build_reply(WRONG, weight=0), RETRY, build_reply(RIGHT, weight=1)]}])
    (record,) = export_records(result, tmp_path / "subset.jsonl", format)
    assert ([turn.get("weight") for turn in record[column]], result["id"]) == (
        [None, 0, None, 1],
        expected_ids,
    )


def test_all_turns_that_carry_loss_can_be_traces(ingest, tmp_path):
    messages = [
        build_reply("Hello."),
        USER,
        build_reply("One."),
        RETRY,
        build_reply("Two.", weight=0),
        RETRY,
        build_reply(RIGHT),
    ]
    rows = [{"messages": messages, "answer": 13}]
    last_id = ingest(rows)["id"][0]
    result = ingest(rows, pool__turns="all")
    assert (result["response"], result["gold"], result["id"][-1]) == (["One.", RIGHT], [None, "13"], last_id)
    assert [len(prompt.messages) for prompt in result.prompts] == [2, 6]
    assert export_records(result, tmp_path / "subset.jsonl", "records") == rows


HISTORY = [{"role": "user", "content": "Hi."}, build_reply("Hello."), USER]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": HISTORY, "chosen": [build_reply(RIGHT)], "rejected": [build_reply(WRONG)]},
        {"messages": HISTORY, "chosen": RIGHT, "rejected": WRONG},
        {
            "prompt": QUESTION,
            "chosen": [*HISTORY, build_reply(RIGHT)],
            "rejected": [*HISTORY, build_reply(WRONG)],
        },
        {
            "conversations": [{"from": turn["role"], "value": turn["content"]} for turn in HISTORY],
            "chosen": {"from": "gpt", "value": RIGHT},
            "rejected": {"from": "gpt", "value": WRONG},
        },
        {
            name: f"\n\nHuman: Hi.\n\nAssistant: Hello.\n\nHuman: {QUESTION}\n\nAssistant: {text}"
            for name, text in (("chosen", RIGHT), ("rejected", WRONG))
        },
    ],
)
def test_the_response_of_a_preference_pair_is_the_chosen_one(ingest, tmp_path, row):
    result = ingest([row])
    assert (result["response"], result.prompts[0].messages) == ([RIGHT], HISTORY)
    assert export_records(result, tmp_path / "subset.jsonl", "records") == [row]


@pytest.mark.parametrize(
    "build_row",
    [
        lambda text, label: {"prompt": QUESTION, "completion": text, "label": label},
        lambda text, label: {"prompt": [USER], "completion": [build_reply(text)], "label": int(label)},
        lambda text, label: {"messages": [USER, build_reply(text)], "label": str(label)},
        lambda text, label: {"instruction": QUESTION, "output": text, "kto_tag": label},
    ],
)
def test_undesirable_kto_rows_are_rejected(ingest, build_row):
    rows = [build_row(RIGHT, True), build_row(WRONG, False)]
    assert ingest(rows).reasons == [(2, "negative_example")]
    assert not ingest(rows, pool__ignore=["label", "kto_tag"]).rejected


def test_the_gold_of_a_yes_or_no_question_is_not_a_preference_label(ingest):
    rows = [
        {"question": f"Is {n} odd?", "response": f"The answer is {text}.", "label": n == 1}
        for n, text in ((1, "yes"), (2, "no"))
    ]
    assert ingest(rows)["gold"] == ["True", "False"]


@pytest.mark.parametrize("column", ["video", "audios", "audio_path"])
def test_video_and_audio_are_rejected(ingest, column):
    rows = [
        {"question": QUESTION, "response": text, column: value}
        for text, value in ((RIGHT, None), (WRONG, ["a"]))
    ]
    assert ingest(rows).reasons == [(2, "unsupported_content")]


CALL = '{"name": "add", "arguments": {"a": 8}}'
TOOL_USE = {"type": "tool_use", "id": "1", "name": "add", "input": {"a": 8}}
TOOL_RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "13"}]}


@pytest.mark.parametrize(
    "turns",
    [
        [
            build_reply("Wait."),
            *[{"role": "tool_call", "content": CALL}] * 2,
            *[{"role": "tool_response", "content": "13"}] * 2,
        ],
        [
            build_reply([{"type": "text", "text": "Wait."}, TOOL_USE, TOOL_USE]),
            {"role": "user", "content": [TOOL_RESULT] * 2},
        ],
        [build_reply("Wait.", tool_calls=[CALL] * 2), *[{"role": "tool", "content": "13"}] * 2],
    ],
)
def test_tool_turns_in_every_dialect(ingest, turns):
    (prompt,) = ingest([{"messages": [USER, *turns, build_reply(RIGHT)]}]).prompts
    call_turn = build_reply("Wait." + f"\n<tool_call>\n{CALL}\n</tool_call>" * 2)
    assert prompt.messages == [USER, call_turn, *[{"role": "tool", "content": "13"}] * 2]


@pytest.mark.parametrize(
    "template",
    [
        "<think>\n<think>\n{}\n</think>\n</think>\n\n{}",
        "<|im_start|>think\n{}\n<|im_start|>answer\n{}",
        "[THINK]{}[/THINK]{}",
        "<seed:think>{}</seed:think>{}",
        "◁think▷{}◁/think▷{}",
        "<|channel>thought\n{}<channel|>{}",
        "<thinking>\n{}\n</thinking>\n{}",
        "{} </think> {}",
    ],
)
def test_every_reasoning_style_becomes_think_tags(ingest, template):
    result = ingest([{"question": QUESTION, "response": template.format("Add.", "It is 13.")}])
    assert result["response"] == ["<think>\nAdd.\n</think>\n\nIt is 13."]


def test_a_tag_that_the_prompt_asks_for_is_kept(ingest):
    row = {
        "system": "Use <reasoning> tags.",
        "question": QUESTION,
        "response": "<reasoning>Add.</reasoning>13",
    }
    assert ingest([row])["response"] == [row["response"]]


@pytest.mark.parametrize(
    "text",
    [
        " a \r\n\nb ",
        "a < b",
        "<think>truncated",
        "Close with `</think>`.",
        'It ends with "</think>" on its own.',
        "The model emits </think> before its reply.",
        "The last tag is </think>.",
        "Split on it:\n```\n</think>\n```\nThen parse.",
        "<think>\nWrite </think> at the end.\n</think>\n\nDone.",
    ],
)
def test_a_mention_of_the_closing_tag_is_not_rewritten(text):
    assert canonicalize_response(text) == text


def test_a_sharegpt_export_alternates_and_starts_with_the_user(ingest, tmp_path):
    tool_turns = [build_reply("Wait.", tool_calls=[CALL] * 2), *[{"role": "tool", "content": "13"}] * 2]
    result = ingest([{"messages": [build_reply("Hello."), USER, *tool_turns, build_reply(RIGHT)]}])
    (record,) = export_records(result, tmp_path / "subset.jsonl", "sharegpt")
    assert [turn["from"] for turn in record["conversations"]] == [
        "human",
        "gpt",
        "human",
        "gpt",
        "observation",
        "gpt",
    ]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize("format", ["trl", "sharegpt"])
def test_exports_keep_tool_calls_as_calls(ingest, tmp_path, format, suffix):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 8}}}
    other_call = {"type": "function", "function": {"name": "say", "arguments": {"a": "x", "b": [1]}}}
    messages = [USER, build_reply("", tool_calls=[call]), {"role": "tool", "content": "13"}]
    messages.append(build_reply("<think>\nTell.\n</think>", tool_calls=[other_call, call]))
    result = ingest([{"messages": messages}])
    write_subset(result.artifacts, result["id"], path := tmp_path / f"subset{suffix}", format)
    exported = ingest(path)
    record = json.loads(exported["record"][0])
    assert exported["id"] == result["id"]
    if format == "trl":
        assert record["messages"] == messages
    else:
        assert record["conversations"][1] == {"from": "function_call", "value": CALL.replace(" ", "")}
