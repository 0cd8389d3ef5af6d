"""Save a Qwen3 of real size with random weights, to time a GPU without a download.

python -m benchmarks.random_model 1.7b OUTPUT_DIRECTORY [--tokenizer MODEL]
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config

from stepsift.modeling.loading import get_default_device, resolve_model

_COMMON_CONFIG = {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}
SHAPES = {
    "1.7b": {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
    },
    "4b": {
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
    },
}


def save_random_qwen3(size, output_directory):
    config = Qwen3Config(**_COMMON_CONFIG, **SHAPES[size])
    torch.manual_seed(0)
    with get_default_device():
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(output_directory)
    torch.cuda.empty_cache()
    return output_directory


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("size", choices=SHAPES)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    save_random_qwen3(arguments.size, arguments.output_directory)
    AutoTokenizer.from_pretrained(resolve_model(arguments.tokenizer, weights=False)).save_pretrained(
        arguments.output_directory
    )
