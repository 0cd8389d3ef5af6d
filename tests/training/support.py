"""Helpers for running the sft stage on a few traces."""

import pyarrow as pa
from safetensors.torch import load_file

from stepsift.prompt import Prompt
from stepsift.schemas import TRACES
from stepsift.tasks.sft import run_sft
from stepsift.utils.storage import compute_digest, remove_path, write_table
from tests.support import settings_with


def store_traces(artifacts, pairs, part_count=1):
    """Write (question or prompt, response) pairs as the valid traces, and all of them as the arm `full`."""
    rows = []
    for prompt, response in pairs:
        text = (Prompt.from_question(prompt) if isinstance(prompt, str) else prompt).to_json()
        rows.append({"id": compute_digest(text, response), "prompt": text, "response": response})
    remove_path(artifacts.traces)
    for part in range(part_count):
        write_table(
            pa.Table.from_pylist(rows[part::part_count], TRACES), artifacts.traces / f"{part}.parquet"
        )
    ids = sorted(row["id"] for row in rows)
    write_table(pa.table({"id": pa.array(ids, pa.string())}), artifacts.get_arm_path("full", 0))
    return ids


def build_settings(model_directory, **sft_values):
    values = {"dtype": "float32", "learning_rate": 1e-3, "epochs": 1, "batch_size": 3} | sft_values
    return settings_with(
        {"model.name": str(model_directory)} | {f"sft.{name}": value for name, value in values.items()}
    )


def train_arm(artifacts, settings):
    run_sft(settings, artifacts, "full", 0)
    return artifacts.get_model_directory("full", 0)


def read_weights(model_directory):
    return {
        name: tensor.float().clone()
        for name, tensor in load_file(model_directory / "model.safetensors").items()
    }
