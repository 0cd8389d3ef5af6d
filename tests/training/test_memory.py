import re
from importlib.resources import files

import numpy as np
import pyarrow as pa
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from stepsift.errors import StepsiftError
from stepsift.settings.presets import list_presets, load_preset
from stepsift.training.memory import Hardware, check_training_fits, estimate_training
from stepsift.training.trainer import PackedTrainer
from stepsift.utils.storage import write_table
from tests.chat_templates import CHATML, save_byte_tokenizer
from tests.support import settings_with
from tests.training.support import build_settings, store_traces, train_arm

# The shapes of the presets' models, from their model cards.
_QWEN3 = {"vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 8, "tie_word_embeddings": True}
PRESET_MODELS = {
    "Qwen/Qwen3-4B-Base": AutoConfig.for_model(
        "qwen3",
        hidden_size=2560,
        intermediate_size=9728,
        num_hidden_layers=36,
        num_attention_heads=32,
        **_QWEN3,
    ),
    "Qwen/Qwen3-VL-2B-Instruct": AutoConfig.for_model(
        "qwen3_vl",
        text_config=_QWEN3
        | {
            "hidden_size": 2048,
            "intermediate_size": 6144,
            "num_hidden_layers": 28,
            "num_attention_heads": 16,
        },
        vision_config={"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2048},
        tie_word_embeddings=True,
    ),
}


def build_gpu(gigabytes):
    return Hardware("cuda", gigabytes * 10**9, torch.bfloat16)


@pytest.fixture(scope="module")
def qwen_4b(tmp_path_factory):
    directory = tmp_path_factory.mktemp("qwen-4b")
    PRESET_MODELS["Qwen/Qwen3-4B-Base"].save_pretrained(directory)
    return directory


def measure_peak(trainer, train):
    """Return the peak bytes of the tensors that are alive while `train` runs."""
    weight_bytes = sum(parameter.nbytes for parameter in trainer.model.parameters())
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        train()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return (
        weight_bytes
        + np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max()
    )


@pytest.mark.slow
@pytest.mark.skipif(
    torch.cuda.is_available(), reason="measures CPU allocations; benchmarks/training.py measures a GPU"
)
@pytest.mark.parametrize(
    ("family", "shape", "trace_length", "sft_values"),
    [
        ("llama", (64, 256, 8, 512), 200, {"batch_size": 8}),
        ("llama", (512, 1024, 2, 4096), 30, {"batch_size": 2}),
        ("qwen3", (64, 128, 2, 32000), 300, {"batch_size": 4, "pack_tokens": 700}),
        ("qwen3", (128, 384, 6, 512), 1500, {"batch_size": 1, "pack_tokens": 512}),
        ("gemma3_text", (64, 256, 4, 2048), 250, {"batch_size": 4, "lora_rank": 8}),
        ("qwen3", (64, 192, 4, 512), 120, {"batch_size": 4, "dtype": "bfloat16"}),
    ],
    ids=["activations", "weights", "vocabulary", "checkpointed", "lora", "bfloat16"],
)
def test_the_predicted_peak_is_within_a_quarter_of_the_measured_one(
    artifacts, tmp_path, monkeypatch, family, shape, trace_length, sft_values
):
    save_byte_tokenizer(tmp_path / "model", CHATML, "<|im_end|>")
    sizes = dict(
        zip(("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size"), shape, strict=True)
    )
    config = AutoConfig.for_model(
        family, num_attention_heads=4, num_key_value_heads=2, head_dim=shape[0] // 4, **sizes
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    store_traces(artifacts, [(str(index), "x" * trace_length) for index in range(sft_values["batch_size"])])
    peaks, train = [], PackedTrainer.train
    monkeypatch.setattr(
        PackedTrainer,
        "train",
        lambda trainer, checkpoint: peaks.append(measure_peak(trainer, lambda: train(trainer, checkpoint))),
    )
    settings = build_settings(tmp_path / "model", max_steps=2, **sft_values)
    train_arm(artifacts, settings)
    estimate = estimate_training(settings, "sft", np.full(sft_values["batch_size"], trace_length + 22))
    print(f"predicted {estimate.memory_bytes / 1e6:.1f} MB, measured {peaks[0] / 1e6:.1f} MB")
    assert estimate.memory_bytes == pytest.approx(peaks[0], rel=0.25)


@pytest.mark.parametrize("name", list_presets())
def test_each_preset_fits_the_hardware_that_its_file_names(tmp_path, name):
    values = load_preset(name)
    PRESET_MODELS[values["model.name"]].save_pretrained(tmp_path)
    text = (files("stepsift") / "presets" / f"{name}.yaml").read_text()
    plans = [(int(re.search(r"Hardware: one GPU of (\d+) GB", text)[1]), {})]
    if match := re.search(r"For GPUs of (\d+) GB, add sft.processes=(\d+) and sft.parallel=fsdp", text):
        plans.append((int(match[1]), {"sft.processes": int(match[2]), "sft.parallel": "fsdp"}))
    for gigabytes, changes in plans:
        settings = settings_with(values | changes | {"model.name": str(tmp_path)})
        for section in ("warmup", "sft") if settings.warmup.ratio else ("sft",):
            token_counts = np.array([500, settings.model.max_tokens])
            estimate = estimate_training(settings, section, token_counts, hardware=build_gpu(gigabytes))
            print(name, section, gigabytes, estimate)
            assert estimate.memory_bytes < 0.85 * estimate.available_bytes


def test_the_pack_size_follows_the_memory(qwen_4b):
    settings = settings_with({"model.name": str(qwen_4b), "sft.batch_size": 64})
    small, large = (
        estimate_training(settings, "sft", np.full(64, 800), hardware=build_gpu(size)) for size in (100, 400)
    )
    assert small.pack_tokens < large.pack_tokens == 16384
    assert small.memory_bytes < small.available_bytes


def test_a_large_configured_pack_is_checkpointed_when_it_would_not_fit(qwen_4b):
    settings = settings_with({"model.name": str(qwen_4b), "sft.pack_tokens": 32768})
    tight, ample = (
        estimate_training(settings, "sft", np.full(8, 32768), hardware=build_gpu(size))
        for size in (141, 1000)
    )
    assert tight.memory_bytes < 141e9 < ample.memory_bytes
    assert tight.flops > ample.flops


def test_the_work_is_six_operations_per_parameter_and_token(qwen_4b):
    settings = settings_with({"model.name": str(qwen_4b), "sft.epochs": 2})
    estimate = estimate_training(settings, "sft", np.full(10, 100), trace_count=1000, hardware=build_gpu(400))
    assert estimate.steps == 250
    assert estimate.flops == pytest.approx(6 * 4.02e9 * 2 * 1000 * 100, rel=0.02)


def test_an_impossible_plan_is_refused_before_any_weights_are_loaded(artifacts, qwen_4b, monkeypatch):
    monkeypatch.setattr(Hardware, "detect", lambda config: build_gpu(24))
    write_table(
        pa.table({"n_prompt": [10, 20], "token_end": [[5, 900], [1000]]}), artifacts.spans / "0.parquet"
    )
    with pytest.raises(StepsiftError, match=r"needs about 7\d\.\d GB .* 24\.0 GB .* sft\.lora_rank"):
        check_training_fits(settings_with({"model.name": str(qwen_4b)}), artifacts, ["sft"])
    check_training_fits(settings_with({"model.name": str(qwen_4b), "sft.lora_rank": 16}), artifacts, ["sft"])
