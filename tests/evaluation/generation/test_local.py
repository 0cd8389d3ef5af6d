from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

from stepsift.evaluation.generation import batching
from stepsift.evaluation.generation.local import generate_locally, generate_tokens
from stepsift.evaluation.generation.request import Request
from stepsift.evaluation.generation.state import GenerationState, append_next_tokens
from stepsift.modeling.backbone import build_model_inputs
from stepsift.modeling.loading import get_default_device, load_model
from stepsift.prompt import Prompt
from stepsift.tokenization.encoder import Encoder
from tests.families import FAMILIES, VOCABULARY_SIZE, build_tiny_model
from tests.tiny_vision import save_tiny_qwen3_vl, save_tiny_smolvlm

DEVICE = get_default_device()
STOP_IDS = frozenset(range(80))


def build_states(sizes, stop_ids=STOP_IDS, **sampling):
    """Build a state for each (prompt length, limit)."""
    return [
        GenerationState(
            Request(
                f"{length}-{limit}",
                Prompt([]),
                tuple(np.random.default_rng(length).integers(80, VOCABULARY_SIZE, length).tolist()),
                limit,
                seed=limit,
                **sampling,
            ),
            stop_ids,
        )
        for length, limit in sizes
    ]


def generate_reference(model, prompt, limit, stop_ids, images=(), image_inputs=None):
    inputs = build_model_inputs(model, np.array([prompt]), images, image_inputs)
    mask = torch.ones_like(inputs["input_ids"])
    options = {
        "do_sample": False,
        "repetition_penalty": 1.0,
        "eos_token_id": sorted(stop_ids),
        "pad_token_id": 0,
    }
    tokens = model.generate(**inputs, attention_mask=mask, max_new_tokens=limit, **options)[
        0, len(prompt) :
    ].tolist()
    return (tokens[:-1], True) if tokens[-1] in stop_ids else (tokens, False)


@pytest.fixture
def batch_size_three(monkeypatch):
    monkeypatch.setattr(batching, "_MAX_BATCH_SIZE", 3)


@pytest.mark.parametrize("family", [*FAMILIES, "mamba"])
def test_greedy_equals_plain_generate_while_rows_are_replaced(family, batch_size_three):
    model = build_tiny_model(family).to(DEVICE)
    model.generation_config.update(repetition_penalty=5.0, do_sample=True, top_k=3)
    rows = build_states([(30, 9), (26, 3), (3, 6), (26, 4), (1, 5), (20, 1), (22, 5)])
    assert batching.can_batch(model) == (family != "mamba")
    assert len(list(generate_tokens(model, rows, None))) == len(rows)
    for row in rows:
        assert (row.tokens, row.has_stopped) == generate_reference(
            model, row.prompt, row.request.max_new_tokens, STOP_IDS
        )


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_the_cache_grows_past_its_first_allocation(family, batch_size_three):
    model = build_tiny_model(family).to(DEVICE)
    rows = build_states([(30, 100), (20, 4), (10, 140), (5, 140)], stop_ids=frozenset())
    order = [row.request.key for row in generate_tokens(model, rows, None)]
    assert order == ["20-4", "30-100", "10-140", "5-140"]
    for row in rows:
        logits = model(torch.tensor([[*row.prompt, *row.tokens[:-1]]], device=DEVICE)).logits[
            0, len(row.prompt) - 1 :
        ]
        assert row.tokens == logits.argmax(dim=1).tolist()


def test_a_long_row_does_not_change_the_rotary_frequencies_of_a_short_one():
    model, rows = build_tiny_model("phi3").to(DEVICE), build_states([(70, 6), (20, 6)])
    list(generate_tokens(model, rows, None))
    assert [(row.tokens, row.has_stopped) for row in rows] == [
        generate_reference(model, row.prompt, 6, STOP_IDS) for row in rows
    ]


def test_finished_rows_cost_nothing():
    model, input_shapes = build_tiny_model("llama").to(DEVICE), []
    model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: input_shapes.append(inputs[0].shape)
    )
    list(generate_tokens(model, build_states([(5, 3), (6, 30), (7, 10)], stop_ids=frozenset()), None))
    assert [rows for rows, _ in input_shapes[-29:]] == [3] * 2 + [2] * 7 + [1] * 20


def test_a_sample_follows_its_seed_and_not_the_batch(batch_size_three):
    model, sizes = build_tiny_model("llama").to(DEVICE), [(8, 12), (8, 13), (4, 5), (15, 9), (6, 7)]
    together, alone = (
        build_states(sizes, stop_ids=frozenset(), temperature=0.8, top_p=0.9) for _ in range(2)
    )
    list(generate_tokens(model, together, None))
    for row in alone:
        list(generate_tokens(model, [row], None))
    assert [row.tokens for row in together] == [row.tokens for row in alone]
    assert together[0].tokens != together[1].tokens[:12]


@pytest.mark.parametrize(
    ("temperature", "top_p", "weights"),
    [
        (1, 1, [1, 5, 0, 3, 1]),
        (1, 0.7, [0, 5, 0, 3, 0]),
        (0.5, 1, [1, 25, 0, 9, 1]),
        (1, 0.01, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_are_sampled_from_the_nucleus_in_proportion(temperature, top_p, weights):
    rows = [
        GenerationState(Request("", Prompt([]), (), 1, temperature, top_p, seed), frozenset())
        for seed in range(3000)
    ]
    append_next_tokens(rows, torch.tensor([1.0, 5, 0, 3, 1], device=DEVICE).log().expand(len(rows), -1))
    counts = Counter(row.tokens[0] for row in rows)
    assert [counts[token] / len(rows) for token in range(5)] == pytest.approx(
        np.divide(weights, sum(weights)), abs=0.025
    )
    assert all(weights[token] for token in counts)


@pytest.mark.parametrize("save", [save_tiny_smolvlm, save_tiny_qwen3_vl])
def test_questions_with_and_without_images_equal_plain_generate(tmp_path, save):
    model_directory = save(tmp_path / "model")
    model, encoder = (
        load_model(model_directory, torch.float32, DEVICE),
        Encoder(model_directory, images=tmp_path),
    )
    prompts = [Prompt.from_question("Colour?")]
    for colour, size in (("red", (64, 64)), ("blue", (64, 64)), ("green", (32, 60))):
        Image.new("RGB", size, colour).save(tmp_path / f"{colour}.png")
        content = [{"type": "image", "image": f"{colour}.png"}, {"type": "text", "text": "Colour?"}]
        prompts.append(Prompt([{"role": "user", "content": content}]))
    assert batching.can_batch(model)
    requests = [
        Request(str(index), prompt, tuple(encoder.encode_prompt(prompt)), 8)
        for index, prompt in enumerate(prompts)
    ]
    for completion in list(generate_locally(model, encoder, requests)):
        prompt = prompts[int(completion.key)]
        tokens, _ = generate_reference(
            model,
            encoder.encode_prompt(prompt),
            8,
            encoder.stop_ids,
            tuple(prompt.images),
            encoder.image_inputs,
        )
        assert completion.text == encoder.decode_response(tokens)
