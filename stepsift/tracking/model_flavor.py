"""The metadata with which MLflow's `load_model` opens a logged Hugging Face model directory."""

import json
import shutil
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from mlflow import MlflowClient, pyfunc
from mlflow.models import Model

_REQUIREMENTS = ("mlflow", "torch", "transformers", "accelerate")


def log_transformers_flavor(client: MlflowClient, run_id: str, model_directory: Path) -> None:
    """Add MLflow's `transformers` flavor to the run's artifact `model`, which is a copy of `model_directory`.

    `mlflow.transformers.log_model` would import PyTorch, upload the weights again, and move them into a
    subdirectory, where `from_pretrained` would not find them.
    """
    config = json.loads((model_directory / "config.json").read_bytes())
    is_multimodal = any(model_directory.glob("*processor_config.json"))
    model = Model(artifact_path="model", run_id=run_id).add_flavor(
        "transformers",
        transformers_version=version("transformers"),
        task="image-text-to-text" if is_multimodal else "text-generation",
        pipeline_model_type=config["architectures"][0],
        model_binary=".",
        **(
            {"components": [], "processor_type": "AutoProcessor"}
            if is_multimodal
            else {"components": ["tokenizer"], "tokenizer_type": "AutoTokenizer"}
        ),
    )
    if not is_multimodal:  # MLflow builds no pipeline for a model with a processor.
        pyfunc.add_to_model(model, loader_module="mlflow.transformers")
    with TemporaryDirectory() as name:
        directory = Path(name)
        model.save(directory / "MLmodel")
        requirements = "".join(
            f"{package}=={version(package).partition('+')[0]}\n" for package in _REQUIREMENTS
        )
        (directory / "requirements.txt").write_text(requirements, encoding="utf-8")
        shutil.copytree(
            model_directory,
            directory / "components" / ("processor" if is_multimodal else "tokenizer"),
            ignore=shutil.ignore_patterns("*.safetensors*", "training.json"),
            copy_function=shutil.copyfile,
        )
        client.log_artifacts(run_id, name, "model")
