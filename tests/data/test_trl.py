"""TRL's own trainers read the exports."""

import math

import pytest

from stepsift.data.export.preferences import write_preference_pairs
from stepsift.data.export.subset import write_subset

pytestmark = pytest.mark.slow

ROWS = [
    {
        "system": "Be brief." * (number % 2),
        "question": f"What is {number} + 1?",
        "generations": [f"<think>Add.</think>{number + 1}", "No."],
    }
    for number in range(4)
]


def load_dataset(path):
    from datasets import Dataset

    load = Dataset.from_parquet if path.suffix == ".parquet" else Dataset.from_json
    return load(str(path), cache_dir=str(path.parent / "datasets"))


def train_one_step(trainer_name, path, model_directory, tmp_path):
    import trl

    config = getattr(trl, f"{trainer_name}Config")(
        tmp_path / "trained",
        max_steps=1,
        per_device_train_batch_size=2,
        use_cpu=True,
        bf16=False,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    dataset = load_dataset(path)
    trainer = getattr(trl, f"{trainer_name}Trainer")(str(model_directory), args=config, train_dataset=dataset)
    return trainer.train(), trainer


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_a_subset_trains_a_step_of_sft(ingest, tiny_model, tmp_path, suffix):
    result = ingest(ROWS)
    write_subset(result.artifacts, result["id"][::2], path := tmp_path / f"subset{suffix}", "trl")
    output, trainer = train_one_step("SFT", path, tiny_model, tmp_path)
    assert (output.global_step, 0 < output.training_loss < math.inf) == (1, True)
    assert result["response"][0] in trainer.processing_class.decode(trainer.train_dataset[0]["input_ids"])


def test_preference_pairs_train_a_step_of_dpo(ingest, tiny_model, tmp_path):
    result = ingest(ROWS)
    pairs = list(zip(result["id"][::2], result["id"][1::2], strict=True))
    write_preference_pairs(result.artifacts, pairs, path := tmp_path / "pairs.jsonl")
    output, _ = train_one_step("DPO", path, tiny_model, tmp_path)
    # The policy equals the reference before the first update.
    assert (output.global_step, output.training_loss) == (1, pytest.approx(math.log(2), abs=1e-3))


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_datasets_loads_each_tool_call_with_only_its_own_arguments(ingest, tmp_path, suffix):
    calls = [{"name": "add", "arguments": {"a": 1}}, {"name": "say", "arguments": {"a": "x", "text": "y"}}]
    user = {"role": "user", "content": "Act."}
    result = ingest([{"messages": [user, {"role": "assistant", "tool_calls": [call]}]} for call in calls])
    write_subset(result.artifacts, result["id"], path := tmp_path / f"subset{suffix}", "trl")
    assert [row["messages"][1]["tool_calls"][0]["function"] for row in load_dataset(path)] == calls
