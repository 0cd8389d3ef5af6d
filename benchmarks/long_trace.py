"""Peak memory for one very long trace, on a small random model with a large vocabulary.

python -m benchmarks.long_trace --tokens 3200 32000
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from benchmarks.scoring_contenders import get_peak_gigabytes, measure_seconds, reset_peak_memory
from stepsift.modeling.loading import get_weights_size, silence_transformers
from stepsift.modeling.scorer import Scorer
from stepsift.modeling.tokenized_trace import TokenizedTrace


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, nargs="+", default=[3200, 32_000])
    parser.add_argument("--layers", type=int, default=2, help="memory does not depend on it, and time does")
    parser.add_argument("--dtype", default="auto")
    arguments = parser.parse_args()
    # As wide as Qwen3-0.6B.
    config = Qwen3Config(
        vocab_size=151_936,
        hidden_size=1024,
        intermediate_size=3072,
        num_attention_heads=16,
        num_key_value_heads=8,
        num_hidden_layers=arguments.layers,
        max_position_embeddings=max(arguments.tokens),
        tie_word_embeddings=True,
    )
    silence_transformers()
    print("| Tokens | Seconds | Peak GB above the weights, libraries included |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
        scorer = Scorer(Path(directory), arguments.dtype)
        weights = get_weights_size(Path(directory)) / 2 * scorer.dtype.itemsize / 1e9
        for length in arguments.tokens:
            tokens = np.random.default_rng(0).integers(0, config.vocab_size, length)
            trace = TokenizedTrace(tokens, 100, np.array([*range(40, length - 101, 40), length - 101]))
            reset_peak_memory()
            elapsed_seconds = measure_seconds(lambda: scorer.score_traces([trace]))  # noqa: B023
            print(
                f"| {length:,} | {elapsed_seconds:.1f} | {get_peak_gigabytes() - weights:.2f} |", flush=True
            )


if __name__ == "__main__":
    main()
