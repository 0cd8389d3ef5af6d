"""Every family against the autograd reference. These need no download and no orchestration library."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from stepsift.errors import StepsiftError
from stepsift.modeling.attention.training import get_attention_shapes
from stepsift.modeling.backbone import compute_hidden_states
from stepsift.modeling.backend_selection import select_backend
from stepsift.modeling.capabilities import list_layer_configs
from stepsift.modeling.loading import load_model
from stepsift.modeling.reference import compute_reference_scores
from stepsift.modeling.scorer import Scorer, estimate_activation_bytes
from stepsift.modeling.tokenized_trace import TokenizedTrace
from tests.families import FAMILIES, MOE_FAMILIES, MULTIMODAL_FAMILIES, build_tiny_model
from tests.modeling.support import (
    DEVICES,
    assert_close_in_bfloat16,
    assert_close_in_float32,
    generate_traces,
    requires_gpu,
)

CANNOT_PACK = {"qwen3_5_text", "qwen3_5", "llama4", "gpt_oss"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_family_matches_the_reference(family, device, tmp_path):
    model = build_tiny_model(family).bfloat16().float()
    model.save_pretrained(tmp_path)
    reference_model = load_model(tmp_path, torch.float32, device)
    traces = generate_traces()
    expected = [compute_reference_scores(reference_model, trace) for trace in traces]

    for dtype, check in (("float32", assert_close_in_float32), ("bfloat16", assert_close_in_bfloat16)):
        scorer = Scorer(tmp_path, dtype, device=device)
        assert scorer.backend.description.startswith("padded" if family in CANNOT_PACK else "packed")
        check(scorer.score_traces(traces), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", [*MULTIMODAL_FAMILIES, *MOE_FAMILIES])
def test_multimodal_and_mixture_of_experts_families_load_and_score_text(family, device, tmp_path):
    model, traces = build_tiny_model(family).to(device), generate_traces(question_count=1)
    model.save_pretrained(tmp_path)
    scorer = Scorer(tmp_path, "float32", device=device)
    assert scorer.backend.description.startswith("padded" if family in CANNOT_PACK else "packed")
    assert_close_in_float32(
        scorer.score_traces(traces), [compute_reference_scores(model, trace) for trace in traces]
    )


@torch.no_grad()
def test_the_hidden_states_of_llama4_depend_on_its_images():
    model = build_tiny_model("llama4", image_token_index=7)
    inputs = {"input_ids": torch.tensor([[5, 7, 9]]), "pixel_values": torch.randn(1, 3, 28, 28)}
    logits = model.get_output_embeddings()(compute_hidden_states(model, **inputs))
    torch.testing.assert_close(logits, model(**inputs).logits)
    assert not torch.allclose(logits, model(inputs["input_ids"]).logits)


@pytest.mark.parametrize(
    ("family", "expected"),
    [("llama", [(4, 8), (2, 8), (2, 8)]), ("deepseek_v3", [(4, 24), (4, 24), (4, 16)])],
)
def test_the_training_probe_has_the_head_shapes_of_the_model(family, expected):
    assert get_attention_shapes(build_tiny_model(family).config) == expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("window", "head_dim"), [(None, 8), (2, 8), (700, 8), (None, 64), (700, 64)])
def test_long_traces_match_the_reference(window, head_dim, device, tmp_path):
    model = build_tiny_model(
        "mistral",
        sliding_window=window,
        head_dim=head_dim,
        vocab_size=256,
        num_attention_heads=2,
        num_key_value_heads=1,
    ).to(device)
    model.save_pretrained(tmp_path)
    traces = generate_traces(
        question_count=1, candidate_count=2, max_length=1900, seed=1, vocabulary_size=256
    )
    assert max(len(trace.tokens) for trace in traces) > 1000
    expected = [compute_reference_scores(model, trace) for trace in traces]
    assert_close_in_float32(Scorer(tmp_path, "float32", device=device).score_traces(traces), expected)
    assert_close_in_bfloat16(Scorer(tmp_path, "bfloat16", device=device).score_traces(traces), expected)


def test_scores_do_not_depend_on_order_or_batch(tmp_path):
    build_tiny_model("gpt2").save_pretrained(tmp_path)
    scorer, traces = Scorer(tmp_path, "float32"), generate_traces()
    batched = scorer.score_traces(traces)
    assert_close_in_float32([scorer.score_traces([trace])[0] for trace in traces], batched)
    assert_close_in_float32(scorer.score_traces(traces[::-1])[::-1], batched, tolerance=0)


def test_lora_adapter_is_scored_as_the_adapted_model(tmp_path):
    build_tiny_model("llama").save_pretrained(tmp_path / "base")
    base = load_model(tmp_path / "base", torch.float32, torch.device("cpu"))
    adapted = get_peft_model(base, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    traces = generate_traces(question_count=1)
    expected = [compute_reference_scores(adapted.eval(), trace) for trace in traces]
    assert_close_in_float32(Scorer(tmp_path / "adapter", "float32").score_traces(traces), expected)
    assert (
        abs(Scorer(tmp_path / "base", "float32").score_traces(traces)[0].logp - expected[0].logp).max() > 0.1
    )


def test_a_head_that_masks_tokens_uses_the_reference_backend(tmp_path, set_threads):
    model, traces = build_tiny_model("llama"), generate_traces()
    model.save_pretrained(tmp_path)

    def mask_tokens(_, __, output):
        if hasattr(output, "logits"):
            output.logits[..., 10:20] = -1e4

    set_threads(4)
    with torch.nn.modules.module.register_module_forward_hook(mask_tokens):
        scorer = Scorer(tmp_path, "float32")
        assert scorer.backend.description.startswith("reference")
        assert_close_in_float32(
            scorer.score_traces(traces), [compute_reference_scores(model, trace) for trace in traces]
        )


def test_an_unknown_interaction_between_tokens_disables_packing_and_logs_why(caplog):
    def load_mixing_model():
        model = build_tiny_model("llama")
        model.model.layers[0].mlp.act_fn = torch.nn.GELU()
        model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(dim=1))
        return model

    backend, traces = select_backend(load_mixing_model, None, None), generate_traces(question_count=1)
    assert "blocked attention, tiled head': logp has an RMS error of" in caplog.text
    assert backend.description.startswith("padded")
    assert_close_in_float32(
        backend.score_batch(traces),
        [compute_reference_scores(load_mixing_model(), trace) for trace in traces],
    )


def test_a_batch_that_runs_out_of_memory_is_halved(tmp_path):
    build_tiny_model("llama").save_pretrained(tmp_path)
    scorer, traces = Scorer(tmp_path, "float32"), generate_traces()
    expected, rejected_sizes = scorer.score_traces(traces), []

    def raise_out_of_memory(_, arguments):
        if arguments[0].shape[1] > 128:
            rejected_sizes.append(arguments[0].shape[1])
            raise torch.OutOfMemoryError

    scorer.backend.model.get_input_embeddings().register_forward_pre_hook(raise_out_of_memory)
    assert_close_in_float32(scorer.score_traces(traces), expected)
    assert rejected_sizes
    with pytest.raises(Exception, match="300 tokens does not fit"):
        scorer.score_traces([TokenizedTrace(np.arange(300), 5, np.array([294]))])


@requires_gpu
def test_a_gpu_uses_flash_attention(tmp_path):
    build_tiny_model("qwen3", head_dim=64).save_pretrained(tmp_path)
    assert "flash" in Scorer(tmp_path, "bfloat16").backend.description


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("attention", ["adaptive", "blocked", "sdpa", "padded", "reference"])
def test_the_attention_setting_forces_a_backend(attention, device, tmp_path):
    model, traces = build_tiny_model("llama").to(device), generate_traces(question_count=1)
    model.save_pretrained(tmp_path)
    scorer = Scorer(tmp_path, "float32", device=device, attention=attention)
    assert attention in scorer.backend.description
    assert_close_in_float32(
        scorer.score_traces(traces), [compute_reference_scores(model, trace) for trace in traces]
    )


@pytest.mark.parametrize(
    ("family", "attention", "reason"),
    [
        ("llama", "flash", "it needs a CUDA device"),
        ("llama", "streamed", "it needs a CPU with AVX-512 BF16"),
        ("qwen3_5_text", "blocked", "the model has recurrent"),
        ("gpt_oss", "blocked", "packed attention does not support attention sinks"),
    ],
)
def test_a_forced_backend_that_cannot_run_is_an_error(family, attention, reason):
    with pytest.raises(StepsiftError, match=f"score.attention={attention} cannot be used: {reason}"):
        select_backend(lambda: build_tiny_model(family), None, None, attention)


def test_each_layer_of_gemma4_has_its_head_size():
    config = build_tiny_model("gemma4").config.get_text_config()
    assert [get_attention_shapes(layer)[0] for layer in list_layer_configs(config)] == [(4, 8), (4, 16)]
    assert estimate_activation_bytes(config, torch.float32) == 4 * (4 * 64 + 24 * 32)
