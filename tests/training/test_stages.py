import json
import os
import resource
import shutil
import signal
from collections import Counter

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from stepsift.artifacts import Artifacts
from stepsift.errors import StepsiftError
from stepsift.prompt import Prompt
from stepsift.tokenization.encoder import Encoder
from stepsift.training.trainer import PackedTrainer
from stepsift.utils.storage import compute_file_digest, read_json
from tests.chat_templates import CHATML, save_byte_model, save_byte_tokenizer
from tests.families import MOE_FAMILIES, MULTIMODAL_FAMILIES, build_tiny_model
from tests.support import settings_with
from tests.tiny_vision import save_tiny_qwen3_vl, save_tiny_smolvlm
from tests.training.support import build_settings, read_weights, store_traces, train_arm

PAIRS = [(f"What is {n} + 1?", "Count on. " * (n % 4) + f"It is {n + 1}.") for n in range(7)]


def read_losses(directory):
    return [point["loss"] for point in read_json(directory / "training.json")["curve"]]


def compute_digests(directory):
    return {path.name: compute_file_digest(path) for path in directory.iterdir()}


def compute_distance(first, second):
    return sum(float(torch.dist(first[name], second[name])) ** 2 for name in first) ** 0.5


def test_training_equals_a_plain_loop_over_single_traces(artifacts, byte_model):
    """All tokens have equal weight however a step is split, and the end of turn counts although it is padding."""
    store_traces(artifacts, PAIRS)
    model = AutoModelForCausalLM.from_pretrained(byte_model)
    encoded = Encoder(byte_model).encode([Prompt.from_question(q) for q, _ in PAIRS], [a for _, a in PAIRS])
    targets = sum(len(trace.tokens) - trace.n_prompt for trace in encoded)
    optimizer = torch.optim.AdamW(
        [
            {"params": [parameter], "weight_decay": 5.0 * (parameter.ndim > 1)}
            for parameter in model.parameters()
        ],
        betas=(0.9, 0.95),
    )
    losses = []
    for rate in (2e-4, 4e-4):
        loss = 0
        for trace in encoded:
            tokens = torch.tensor(trace.tokens, dtype=torch.long)
            assert tokens[-1] == model.config.pad_token_id
            logits = model(tokens[None, :-1], logits_to_keep=len(tokens) - trace.n_prompt).logits[0]
            loss += (
                torch.nn.functional.cross_entropy(logits, tokens[trace.n_prompt :], reduction="sum") / targets
            )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    expected = model.state_dict()
    for pack_tokens in (2048, 16):
        directory = train_arm(
            artifacts,
            build_settings(byte_model, epochs=2, batch_size=7, weight_decay=5, pack_tokens=pack_tokens),
        )
        assert read_losses(directory) == pytest.approx(losses, abs=1e-4)
        assert compute_distance(read_weights(directory), expected) < 1e-3 * compute_distance(
            read_weights(byte_model), expected
        )
    summary = read_json(directory / "training.json")
    assert (summary["traces"], summary["tokens"], summary["steps"]) == (7, targets - 7, 2)
    assert [point["learning_rate"] for point in summary["curve"]] == pytest.approx([2e-4, 4e-4])


@pytest.mark.parametrize(
    ("steps", "factors"),
    [(1, [0.2]), (4, [0.2, 0.4, 0.6, 0.8]), (7, [0.2, 0.4, 0.6, 0.8, 1, 0.75, 0.25])],
)
def test_a_short_training_does_not_start_at_the_peak_rate(artifacts, byte_model, steps, factors):
    store_traces(artifacts, [("1+1?", "2")])
    summary = read_json(train_arm(artifacts, build_settings(byte_model, epochs=steps)) / "training.json")
    assert [point["learning_rate"] / 1e-3 for point in summary["curve"]] == pytest.approx(factors)


def test_max_steps_gives_full_batches_and_repeats_the_traces_evenly(artifacts, byte_model, monkeypatch):
    batches, training_step = [], PackedTrainer.training_step

    def record_batch(trainer, model, inputs, *arguments):
        batches.append([trace.tokens.tobytes() for trace in inputs["traces"]])
        return training_step(trainer, model, inputs, *arguments)

    monkeypatch.setattr(PackedTrainer, "training_step", record_batch)
    store_traces(artifacts, PAIRS)
    summary = read_json(
        train_arm(artifacts, build_settings(byte_model, max_steps=5, epochs=99)) / "training.json"
    )
    assert summary["steps"] == 5
    assert [len(batch) for batch in batches] == [3] * 5
    assert sorted(Counter(trace for batch in batches for trace in batch).values()) == [2] * 6 + [3]


@pytest.mark.parametrize(("lora_rank", "is_tied"), [(0, True), (4, True), (4, False)])
def test_a_base_model_learns_to_stop_at_the_end_of_turn(artifacts, tmp_path, lora_rank, is_tied):
    """As in Qwen's base models, all unused tokens have the same row, so adapters alone could not choose one."""
    base = save_byte_model(tmp_path / "base", CHATML, tie_word_embeddings=is_tied)
    tensors = read_weights(base)
    for name in tensors.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        tensors[name][256:] = tensors[name][256].clone()
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    tokenizer = AutoTokenizer.from_pretrained(base, eos_token="</s>", pad_token="</s>")
    tokenizer.save_pretrained(base)
    (base / "generation_config.json").write_text(
        json.dumps({"eos_token_id": tokenizer.eos_token_id, "temperature": 0.5})
    )
    store_traces(artifacts, [("1+1?", "2")])
    directory = train_arm(
        artifacts, build_settings(base, lora_rank=lora_rank, epochs=30, learning_rate=0.01, dtype="auto")
    )

    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(directory),
        AutoTokenizer.from_pretrained(directory),
    )
    chat = [{"role": "user", "content": "1+1?"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=9)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(output) == "2<|im_end|>"


@pytest.mark.parametrize(("rate", "stored"), [(1e-6, torch.float32), (1e-2, torch.bfloat16)])
def test_lora_is_merged_and_rounded_only_where_that_keeps_the_update(artifacts, byte_model, rate, stored):
    store_traces(artifacts, PAIRS[:3])
    base = artifacts.root / "base"
    AutoModelForCausalLM.from_pretrained(byte_model, dtype=torch.bfloat16).save_pretrained(base)
    Encoder(byte_model).save(base)
    directory = train_arm(artifacts, build_settings(base, lora_rank=2, learning_rate=rate, dtype="auto"))
    assert AutoModelForCausalLM.from_pretrained(directory).dtype == stored
    before, after = read_weights(base), read_weights(directory)
    assert {name for name in after if not torch.equal(before[name], after[name])} == {
        name for name in before if "_proj" in name or "embed" in name
    }
    embedding_change = after["model.embed_tokens.weight"] - before["model.embed_tokens.weight"]
    changed_tokens = Encoder(base).tokenizer.convert_ids_to_tokens(
        embedding_change.any(dim=1).nonzero()[:, 0].tolist()
    )
    assert changed_tokens == ["<|im_end|>", "<|im_start|>"]


def test_trained_weights_that_do_not_match_the_model_are_not_saved(artifacts, byte_model, monkeypatch):
    gather = PackedTrainer.gather_trained_weights
    monkeypatch.setattr(
        PackedTrainer,
        "gather_trained_weights",
        lambda trainer: {f"wrapper.{name}": tensor for name, tensor in gather(trainer).items()},
    )
    store_traces(artifacts, PAIRS[:1])
    with pytest.raises(RuntimeError, match="do not match the model's parameters"):
        train_arm(artifacts, build_settings(byte_model))
    assert not artifacts.get_model_directory("full", 0).exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU sums gradients in no fixed order")
def test_the_same_traces_give_the_same_bytes_anywhere(tmp_path, byte_model, capfd):
    results = []
    for name, pairs, parts in (("one", PAIRS, 1), ("other", PAIRS[::-1], 3)):
        artifacts = Artifacts.from_workspace(tmp_path / name)
        store_traces(artifacts, pairs, parts)
        results.append(compute_digests(train_arm(artifacts, build_settings(byte_model, dtype="auto"))))
        assert not any((artifacts.cache / "training").iterdir())
    assert results[0] == results[1]
    output = capfd.readouterr()
    assert output.out == ""
    assert [line.split(",")[0] for line in output.err.splitlines()] == [
        "Trained full-0 on 7 traces in 3 steps"
    ] * 2


def test_traces_over_the_limit_are_counted_and_never_truncated(artifacts, byte_model):
    long = [("word " * 100, "Short."), ("Short?", "word " * 100)]
    settings = settings_with({"model.name": str(byte_model), "model.max_tokens": 64})
    store_traces(artifacts, [*long, ("1+1?", "2")])
    summary = read_json(train_arm(artifacts, settings) / "training.json")
    assert (summary["traces"], summary["tokens"], summary["left_out"]) == (1, 1, {"too_long": 2})
    for pairs, message in ((long, "too_long: 2"), ([], "selection is empty")):
        store_traces(artifacts, pairs)
        with pytest.raises(StepsiftError, match=message):
            train_arm(artifacts, settings)


def test_a_loss_that_is_not_finite_stops_with_advice(artifacts, byte_model, tmp_path):
    broken_model = shutil.copytree(byte_model, tmp_path / "broken")
    tensors = read_weights(broken_model)
    tensors["model.norm.weight"][0] = torch.nan
    save_file(tensors, broken_model / "model.safetensors", {"format": "pt"})
    store_traces(artifacts, PAIRS)
    with pytest.raises(StepsiftError, match=r"step 1: .* not finite\. Lower sft\.learning_rate"):
        train_arm(artifacts, build_settings(broken_model))
    assert not artifacts.get_model_directory("full", 0).exists()


@pytest.mark.parametrize("checkpoint_minutes", [1e-9, 10])
def test_a_full_disk_gives_a_clear_message(artifacts, byte_model, checkpoint_minutes):
    store_traces(artifacts, PAIRS)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(StepsiftError, match=r"could not be written .* Free some space"):
            train_arm(artifacts, build_settings(byte_model, checkpoint_minutes=checkpoint_minutes))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not artifacts.get_model_directory("full", 0).exists()


def kill_while_saving(artifacts, settings, step):
    """Train in a forked process, which dies as it writes the checkpoint of `step`."""
    if (child := os.fork()) == 0:
        try:
            torch.set_num_threads(1)
            save = torch.save

            def save_or_die(value, path):
                if f"checkpoint-{step}/optimizer" in str(path):
                    os.kill(os.getpid(), signal.SIGKILL)
                save(value, path)

            torch.save = save_or_die
            train_arm(artifacts, settings)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA does not survive a fork")
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("lora_rank", "event", "message"),
    [(0, None, "from step 2"), (2, None, "from step 2"), (0, "damage", "is damaged"), (0, "new rate", "")],
)
def test_a_killed_training_ends_with_the_same_weights(
    artifacts, byte_model, set_threads, capfd, lora_rank, event, message
):
    set_threads(1)
    store_traces(artifacts, PAIRS)
    values = {"lora_rank": lora_rank, "batch_size": 2, "dtype": "auto"}
    expected = compute_digests(train_arm(artifacts, build_settings(byte_model, **values)))
    shutil.rmtree(artifacts.get_model_directory("full", 0))

    changed = {"learning_rate": 0.1} if event == "new rate" else {}
    kill_while_saving(
        artifacts, build_settings(byte_model, checkpoint_minutes=1e-9, **values, **changed), step=3
    )
    assert not artifacts.get_model_directory("full", 0).exists()
    if event == "damage":
        os.truncate(next(artifacts.cache.rglob("checkpoint-2/optimizer.pt")), 100)
    assert compute_digests(train_arm(artifacts, build_settings(byte_model, **values))) == expected
    log = capfd.readouterr().err
    assert message in log
    assert ("Resuming" in log) == (event is None)


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs or none")
@pytest.mark.slow
@pytest.mark.parametrize(("parallel", "lora_rank"), [("ddp", 0), ("fsdp", 0), ("fsdp", 2)])
@pytest.mark.extended
def test_two_processes_match_one_at_the_same_global_batch(artifacts, byte_model, capfd, parallel, lora_rank):
    """The processes need unequal numbers of passes, and the last step has a trace for only one of them."""
    store_traces(artifacts, PAIRS)
    directory = train_arm(artifacts, build_settings(byte_model, lora_rank=lora_rank))
    expected, losses = read_weights(directory), read_losses(directory)
    capfd.readouterr()
    directory = train_arm(
        artifacts,
        build_settings(
            byte_model,
            lora_rank=lora_rank,
            processes=2,
            parallel=parallel,
            pack_tokens=64,
            checkpoint_minutes=1e-9,
        ),
    )
    assert read_losses(directory) == pytest.approx(losses, abs=1e-4)
    assert compute_distance(read_weights(directory), expected) < 1e-3 * compute_distance(
        read_weights(byte_model), expected
    )
    assert len("".join(capfd.readouterr()).splitlines()) == 1


def test_more_processes_than_traces_in_a_batch_are_refused(artifacts, byte_model):
    store_traces(artifacts, PAIRS)
    with pytest.raises(StepsiftError, match=r"Raise it, or lower sft\.processes"):
        train_arm(artifacts, build_settings(byte_model, processes=4))


@pytest.mark.slow
@pytest.mark.parametrize("save", [save_tiny_smolvlm, save_tiny_qwen3_vl])
def test_a_vision_model_trains_on_a_mixed_pool(artifacts, tmp_path, save):
    base = save(tmp_path / "base")
    artifacts.images.mkdir(parents=True)
    pairs = [("1+1?", "2")]
    for colour in ("red", "blue"):
        Image.new("RGB", (48, 32), colour).save(artifacts.images / f"{colour}.png")
        content = [{"type": "image", "image": f"{colour}.png"}, {"type": "text", "text": "Colour?"}]
        pairs += [
            (Prompt([{"role": "user", "content": content}]), f"{start}{colour}.") for start in ("", "It is ")
        ]
    store_traces(artifacts, pairs)

    before, first_losses = read_weights(base), []
    vision_names = {name for name in before if "vis" in name or "connector" in name}
    for train_vision in (False, True):
        directory = train_arm(
            artifacts, build_settings(base, train_vision=train_vision, batch_size=5, epochs=2)
        )
        after = read_weights(directory)
        changed = {name for name in before if not torch.equal(before[name], after[name])}
        assert changed >= before.keys() - vision_names
        assert bool(changed & vision_names) == train_vision
        assert read_losses(directory)[1] < read_losses(directory)[0]
        first_losses.append(read_losses(directory)[0])
    # A frozen vision encoder's features are reused between candidates; a trained one recomputes them.
    assert first_losses[0] == pytest.approx(first_losses[1], abs=1e-5)
    assert Encoder(directory, images=artifacts.images).image_inputs(["red.png"])["pixel_values"].numel() > 0


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("family", [*MOE_FAMILIES, *MULTIMODAL_FAMILIES])
def test_every_current_family_trains_on_a_text_pool(artifacts, tmp_path, family, lora_rank):
    save_byte_tokenizer(tmp_path / "base", CHATML, "<|im_end|>")
    build_tiny_model(family).save_pretrained(tmp_path / "base")
    store_traces(artifacts, PAIRS[:2])
    directory = train_arm(
        artifacts, build_settings(tmp_path / "base", lora_rank=lora_rank, max_steps=3, batch_size=2)
    )
    assert read_losses(directory)[-1] < read_losses(directory)[0]
    assert read_weights(directory).keys() == read_weights(tmp_path / "base").keys()
