"""Generation against transformers' padded `generate`, on responses of mixed length.

    python benchmarks/generation.py POOL [--model M] [--questions 128] [--max-new-tokens 256]

POOL is a JSONL file with `question` and `response` (or `answer`). Decoding is greedy, and each row ends at the
length of its response in POOL, so that both sides generate the same number of tokens with any model. The plain
side is timed at each batch size, with prompts sorted by length.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import torch
from transformers import GenerationConfig, StoppingCriteriaList

from stepsift.evaluation.generation.local import generate_tokens
from stepsift.evaluation.generation.request import Request
from stepsift.evaluation.generation.state import GenerationState
from stepsift.modeling.loading import get_default_device, load_model, resolve_dtype, resolve_model
from stepsift.prompt import Prompt
from stepsift.settings import Settings
from stepsift.tokenization.encoder import Encoder


def read_states(pool: Path, encoder: Encoder, count: int, max_new_tokens: int) -> list[GenerationState]:
    with pool.open(encoding="utf-8") as file:
        records = [json.loads(line) for line in file]
    states = []
    for record in Random(0).sample(records, count):
        prompt = Prompt.from_question(record["question"])
        length = len(encoder.tokenizer.encode(record.get("response") or record["answer"]))
        tokens = tuple(encoder.encode_prompt(prompt))
        states.append(GenerationState(Request("", prompt, tokens, min(length, max_new_tokens)), frozenset()))
    return sorted(states, key=lambda state: -len(state.prompt))


def generate_padded(model: Any, states: list[GenerationState], batch_size: int) -> None:
    for start in range(0, len(states), batch_size):
        batch = states[start : start + batch_size]
        width = len(batch[0].prompt)
        tokens = torch.tensor(
            [(-1,) * (width - len(state.prompt)) + state.prompt for state in batch], device=model.device
        )
        ends = torch.tensor([width + state.request.max_new_tokens for state in batch], device=model.device)
        model.generate(
            tokens.clamp(min=0),
            attention_mask=tokens >= 0,
            max_new_tokens=max(state.request.max_new_tokens for state in batch),
            stopping_criteria=StoppingCriteriaList([lambda ids, *_, ends=ends, **__: ids.shape[1] >= ends]),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pool", type=Path)
    parser.add_argument("--model", default=Settings().model.name)
    parser.add_argument("--questions", type=int, default=128)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[16, 64])
    options = parser.parse_args()

    model_directory, device = resolve_model(options.model), get_default_device()
    encoder, model = (
        Encoder(model_directory),
        load_model(model_directory, resolve_dtype("auto", device), device),
    )
    model.generation_config = GenerationConfig()
    states = read_states(options.pool, encoder, options.questions, options.max_new_tokens)
    limits = [state.request.max_new_tokens for state in states]
    runs: dict[str, Callable[[], object]] = {
        "stepsift": lambda: list(generate_tokens(model, states, encoder.image_inputs))
    }
    runs |= {
        f"plain, batch {size}": partial(generate_padded, model, states, size) for size in options.batch_sizes
    }

    print(
        f"{len(states)} responses of {min(limits)} to {max(limits)} tokens, {device}, "
        f"{torch.get_num_threads()} threads\n"
    )
    print("| Generation | Tokens/s | Tokens/CPU s | stepsift's speed-up |\n" + "|---" * 4 + "|")
    wall_seconds = []
    for label, run in runs.items():
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        run()
        wall_seconds.append(time.perf_counter() - wall_start)
        speeds = (
            f"{sum(limits) / wall_seconds[-1]:,.0f} | {sum(limits) / (time.process_time() - cpu_start):,.0f}"
        )
        print(f"| {label} | {speeds} | {wall_seconds[-1] / wall_seconds[0]:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
