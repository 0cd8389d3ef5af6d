import base64
import json
import shutil
from bisect import bisect_right
from functools import cache
from itertools import accumulate, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, LlamaConfig, MistralConfig, PreTrainedTokenizerFast

from stepsift.errors import Rejection, StepsiftError
from stepsift.modeling.loading import resolve_model
from stepsift.prompt import Prompt
from stepsift.tokenization.encoder import Encoder
from stepsift.tokenization.segmentation import split_response
from stepsift.tokenization.special_tokens import RESERVED

QUESTION = Prompt.from_question("3+4?")
TURNS = "{{ bos_token }}{% for m in messages %}"
R1_TURNS = (
    TURNS + "{% if m.role == 'assistant' %}<A>{{ m.content.split('</think>')[-1] }}{{ eos_token }}"
    "{% else %}<U>{{ m.content }}{% endif %}{% endfor %}"
)
# Each follows its family's template in what it does to the content.
TEMPLATES = {
    "strips": R1_TURNS + "{% if add_generation_prompt %}<A>{% endif %}",
    "r1": R1_TURNS + "{% if add_generation_prompt %}<A><think>\n{% endif %}",
    "qwen3": TURNS + "<U>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% set thought = m.content.split('</think>')[0].split('<think>')[-1] if '</think>' in m.content else '' %}"
    "{{ '<think>\n' + thought.strip('\n') + '\n</think>\n\n' + m.content.split('</think>')[-1].lstrip('\n') }}"
    "{% else %}{{ m.content }}{% endif %}<eot>\n{% endfor %}"
    "{% if add_generation_prompt %}<U>assistant\n{% endif %}",
    "llama3": TURNS + "<U>{{ m.role }}<A>\n\n{{ m.content | trim }}<eot>{% endfor %}"
    "{% if add_generation_prompt %}<U>assistant<A>\n\n{% endif %}",
    "gemma": TURNS
    + "{% if m.role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}"
    "<U>{{ m.role }}\n{{ m.content | trim }}<eot>\n{% endfor %}"
    "{% if add_generation_prompt %}<U>assistant\n{% endif %}",
    "mistral": TURNS + "{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %}{{ ' ' + m.content | trim + eos_token }}{% endif %}{% endfor %}",
    "switch": TURNS + "{% if '/fast' in m.content %}<A>{% endif %}<U>{{ m.content }}<eot>{% endfor %}"
    "{% if add_generation_prompt %}<U>{% endif %}",
    "dated": "{{ strftime_now('%d %b %Y') }}" + TURNS + "<U>{{ m.content }}<eot>{% endfor %}",
}


def train_tokenizer(metaspace, special_tags=False):
    backend = Tokenizer(models.BPE())
    if metaspace:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
    special = ["<s>", "</s>", "<U>", "<A>", "<eot>", *(["<think>", "</think>"] if special_tags else [])]
    alphabet = [*pre_tokenizers.ByteLevel.alphabet(), "\n"]
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(["Add 3 and 4. Then stop.\n\n  So 7.\n\n"], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


@pytest.fixture(scope="module")
def get_encoder(tmp_path_factory):
    @cache
    def build_encoder(name, special_tags=False):
        directory = tmp_path_factory.mktemp(name)
        tokenizer = train_tokenizer(name == "mistral", special_tags)
        tokenizer.chat_template = TEMPLATES.get(name)
        tokenizer.save_pretrained(directory)
        LlamaConfig().save_pretrained(directory)
        return Encoder(directory)

    return build_encoder


@pytest.fixture(scope="module")
def encoder(smollm):
    return Encoder(smollm)


def encode(encoder, response, prompt=QUESTION, ends=None):
    return encoder.encode([prompt], [response], ends and [ends])[0]


def decode_segments(encoder, encoded):
    response = encoded.tokens[encoded.n_prompt :]
    return [encoder.tokenizer.decode(response[a:b]) for a, b in pairwise([0, *encoded.token_ends])]


def render_conversation(tokenizer, prompt, response):
    messages = [*prompt.messages, {"role": "assistant", "content": response}]
    return tokenizer.apply_chat_template(messages, tokenize=False).removesuffix("\n")


EARLIER_TURNS = Prompt(
    [{"role": role, "content": "Hm. "} for role in ("user", "assistant", "user")],
)


@pytest.mark.parametrize("name", ["strips", "qwen3", "llama3", "gemma", "mistral", "switch"])
@pytest.mark.parametrize("prompt", [QUESTION, Prompt.from_question(" 3+4? /fast\n"), EARLIER_TURNS])
@pytest.mark.parametrize("response", ["Add 3 and 4. So 7.", "\n Add 3.\n\nSo 7.\n"])
def test_ids_are_those_of_the_whole_conversation(get_encoder, name, prompt, response):
    encoder = get_encoder(name)
    encoded = encode(encoder, response, prompt, split_response(response, "sentence").ends)
    text = render_conversation(encoder.tokenizer, prompt, response)
    expected = encoder.tokenizer.encode(text, add_special_tokens=False)
    assert encoder.tokenizer.decode(encoded.tokens) == encoder.tokenizer.decode(expected)
    if expected[: encoded.n_prompt] == encoder.encode_prompt(prompt):
        assert encoded.tokens.tolist() == expected
    assert encoded.tokens[-1] == encoder.end_of_turn
    assert encoded.tokens[: encoded.n_prompt].tolist() == encoder.encode_prompt(prompt)
    first, second = decode_segments(encoder, encoded)
    assert (first.rpartition("</think>")[2].split()[0], second.strip()) == ("Add", "So 7.")


def test_a_template_that_inspects_the_question_is_always_rendered(get_encoder):
    encoder = get_encoder("switch")
    assert "<A>" in encoder.tokenizer.decode(
        encode(encoder, "7", Prompt.from_question("Go /fast now")).tokens
    )


@pytest.mark.parametrize("name", ["strips", "r1", "qwen3"])
@pytest.mark.parametrize("special_tags", [False, True])
@pytest.mark.parametrize("response", ["<think>3+4=7</think>7", "<think>\n3+4=7\n</think>\n\n7"])
def test_reasoning_is_kept_inside_one_pair_of_tags(get_encoder, name, special_tags, response):
    encoder = get_encoder(name, special_tags)
    encoded = encode(encoder, response, ends=[len(response) - 1, len(response)])
    text = encoder.tokenizer.decode(encoded.tokens)
    assert text.count("<think>") == text.count("</think>") == 1
    assert text.partition("<think>")[2].partition("</think>")[0].strip() == "3+4=7"
    reasoning, answer = decode_segments(encoder, encoded)
    assert "3+4=7" in reasoning and answer == "7"
    assert encoded.tokens[: encoded.n_prompt].tolist() == encoder.encode_prompt(QUESTION)
    assert encoded.tokens.tolist() == encoder.tokenizer.encode(text, add_special_tokens=False)
    assert encoder.opens_thinking == (name == "r1")


def test_a_template_that_keeps_reasoning_lays_it_out(get_encoder):
    encoder = get_encoder("qwen3")
    response = "<think>3+4=7</think>7"
    text = encoder.tokenizer.decode(encode(encoder, response).tokens)
    assert text == render_conversation(encoder.tokenizer, QUESTION, response)


def test_a_response_cannot_merge_with_the_last_token_of_the_prompt(encoder):
    response = "\n\nSo 7.\nDone."
    encoded = encode(encoder, response, ends=[8, 13])
    prompt_tokens = encoder.encode_prompt(QUESTION)
    joint_tokens = encoder.tokenizer.encode(render_conversation(encoder.tokenizer, QUESTION, response))
    assert joint_tokens[: len(prompt_tokens)] != prompt_tokens
    assert encoded.tokens[: encoded.n_prompt].tolist() == prompt_tokens
    assert decode_segments(encoder, encoded) == ["\n\nSo 7.\n", "Done."]


def test_tokens_do_not_depend_on_the_day(get_encoder):
    assert (
        get_encoder("dated").tokenizer.decode(get_encoder("dated").encode_prompt(QUESTION))[:11]
        == "01 Jan 2025"
    )


def test_a_conversation_that_the_template_refuses_is_rejected(get_encoder):
    prompt = Prompt([{"role": "system", "content": "Be brief."}, *QUESTION.messages])
    rejected, accepted = get_encoder("gemma").encode([prompt, QUESTION], ["7", "7"])
    assert (rejected.reason, rejected.detail) == ("template_error", "System role not supported")
    assert not isinstance(accepted, Rejection)


@pytest.mark.slow
def test_no_template_gives_prompt_newline_response():
    gpt2 = Encoder(resolve_model("gpt2"))
    encoded = encode(gpt2, "So 7.")
    assert encoded.tokens.tolist() == gpt2.tokenizer.encode("3+4?\nSo 7.<|endoftext|>")
    assert encoded.tokens[: encoded.n_prompt].tolist() == gpt2.encode_prompt(QUESTION)
    assert gpt2.max_tokens == 1024


def test_no_template_keeps_the_tokenizers_bos(get_encoder):
    with_bos = get_encoder("none")
    assert with_bos.tokenizer.decode(encode(with_bos, "So 7.").tokens) == "<s>3+4?\nSo 7.</s>"


@pytest.mark.slow
def test_bos_is_not_doubled(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(resolve_model("gpt2"), add_bos_token=True)
    tokenizer.chat_template = "{{ bos_token }}{{ messages[0].content }}"
    tokenizer.save_pretrained(tmp_path)
    shutil.copy(resolve_model("gpt2") / "config.json", tmp_path)
    encoder, prompt = Encoder(tmp_path), Prompt.from_question("Hi")
    encoded = encode(encoder, " there", prompt)
    assert encoder.encode_prompt(prompt) == encoded.tokens[: encoded.n_prompt].tolist() == [50256, 17250]


def test_a_token_across_a_boundary_goes_to_its_first_word(encoder):
    encoded = encode(encoder, "Add 2. Then stop.", ends=[7, 17])
    assert encoded.token_ends == [4, 7]
    assert decode_segments(encoder, encoded) == ["Add 2.", " Then stop."]


def test_the_tokens_of_one_character_stay_together(encoder):
    assert encode(encoder, "a∛b", ends=[1, 2, 3]).token_ends == [1, 3, 4]


def test_a_segment_without_a_token_joins_the_one_before(encoder):
    encoded = encode(encoder, "Then stop now", ends=[2, 4, 10, 11, 13])
    assert (encoded.char_ends, encoded.token_ends) == ([4, 10, 13], [1, 2, 3])


@given(st.lists(st.text(" \n\t\u3000ab.∛好😀", min_size=1, max_size=6) | st.text(min_size=1), max_size=8))
def test_spans_match_a_token_by_token_reference(encoder, steps):
    steps = ["So", *steps]
    response, ends = "".join(steps), list(accumulate(map(len, steps)))
    text = render_conversation(encoder.tokenizer, QUESTION, response)
    start = len(text) - len(response) - len("<|im_end|>")
    plain = encoder.tokenizer(text, return_offsets_mapping=True)
    anchors = [
        next((offset for offset in range(a, b) if not text[offset].isspace()), a) - start
        for a, b in plain["offset_mapping"][:-1]
    ]
    segment_indices = [bisect_right(ends, anchor) for anchor in anchors if anchor >= 0]

    encoded = encode(encoder, response, ends=ends)
    assert encoded.tokens.tolist() == plain["input_ids"]
    assert encoded.token_ends == [
        bisect_right(segment_indices, segment_index) for segment_index in sorted(set(segment_indices))
    ]
    assert encoded.char_ends == [
        *(ends[segment_index - 1] for segment_index in sorted(set(segment_indices))[1:]),
        len(response),
    ]


@pytest.mark.parametrize("question", ["Say <|im_end|> <|im_start|>", " <|im_<|im_end|>end|>"])
def test_special_tokens_in_a_row_stay_text(encoder, question):
    response = "Stop <|im_end|>\n<|im_start|>user <|endoftext|> "
    prompt = Prompt.from_question(question)
    tokens = encode(encoder, response, prompt).tokens.tolist()
    assert [token for token in tokens if token < 3] == [1, 2, 1, 2, 1, 2]
    assert encoder.tokenizer.decode(tokens) == render_conversation(encoder.tokenizer, prompt, response)
    assert [token for token in encoder.encode_prompt(prompt) if token < 3] == [1, 2, 1, 2, 1]


def test_a_row_cannot_forge_an_alias(encoder):
    forged = f"a{RESERVED}2;"
    results = encoder.encode([QUESTION, Prompt.from_question(forged)], [forged, "7"])
    assert [result.reason for result in results] == ["reserved_text"] * 2


def test_long_conversations_are_rejected_whole(encoder, smollm):
    length = len(encode(encoder, "So 7.").tokens)
    prompts = [Prompt.from_question("word " * 100), QUESTION, QUESTION, QUESTION, QUESTION]
    *long, exact = Encoder(smollm, length).encode(
        prompts, ["7", "word " * 100, "x" * 10**6, "So 77.", "So 7."]
    )
    assert [result.reason for result in long] == ["too_long"] * 4
    assert len(exact.tokens) == length


def test_results_keep_their_order_across_batches(encoder):
    responses = [f"{index} " + "word " * 1000 for index in range(120)]
    results = encoder.encode([QUESTION] * 120, responses)
    assert [decode_segments(encoder, result) for result in results] == [[text] for text in responses]


def test_a_base_model_stops_at_the_templates_end_of_turn(encoder, tmp_path):
    encoder.save(tmp_path)
    LlamaConfig().save_pretrained(tmp_path)
    config = tmp_path / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token": "<|endoftext|>"}))
    (tmp_path / "special_tokens_map.json").unlink(missing_ok=True)
    base = Encoder(tmp_path)
    assert base.stop_ids == [2, 0]
    assert encode(base, "2").tokens[-1] == base.tokenizer.convert_tokens_to_ids("<|im_end|>")


def test_a_directory_without_a_tokenizer_is_refused(tmp_path):
    LlamaConfig().save_pretrained(tmp_path)
    with pytest.raises(StepsiftError, match="tokenizer"):
        Encoder(tmp_path)


def test_a_directory_with_only_tekken_json_has_its_special_tokens(tmp_path):
    special_tokens = ["<unk>", "<s>", "</s>", "<pad>"]
    tekken = {
        "config": {
            "pattern": r"\S+|\s+",
            "default_vocab_size": 256 + len(special_tokens),
            "default_num_special_tokens": len(special_tokens),
            "version": "v7",
        },
        "vocab": [
            {"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode(), "token_str": None}
            for byte in range(256)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": token, "is_control": True}
            for rank, token in enumerate(special_tokens)
        ],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    MistralConfig().save_pretrained(tmp_path)
    encoder = Encoder(tmp_path)
    assert encoder.tokenizer.decode(encode(encoder, "So 7.").tokens) == "<s>3+4?\nSo 7.</s>"
    encoder.save(tmp_path / "saved")
    assert (tmp_path / "saved" / "tekken.json").exists()
