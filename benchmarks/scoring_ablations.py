"""Ablations of the hand-written kernels, with random weights and no download.

    python -m benchmarks.scoring_ablations triton      # needs a GPU
    python -m benchmarks.scoring_ablations attention   # needs AVX-512 BF16 for the LLVM kernel

`triton` times the norm, rotary and gate kernels against eager PyTorch and `torch.compile`, at Qwen3-4B's shape.
`attention` times CPU scoring end to end with each value of `score.attention`, at SmolLM2-135M's shape.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.scoring import generate_workload
from benchmarks.scoring_contenders import measure_seconds
from stepsift.errors import StepsiftError
from stepsift.modeling.kernels import dispatch
from stepsift.modeling.loading import silence_transformers
from stepsift.modeling.scorer import Scorer
from stepsift.scoring.signals import build_tokenized_traces


def apply_rms_norm(rows, gain, epsilon):
    values = rows.float()
    return (values * torch.rsqrt(values.square().mean(-1, keepdim=True) + epsilon) * gain).to(rows.dtype)


def apply_rotary(states, cos, sin):
    first, second = states.chunk(2, dim=-1)
    return states * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]


def apply_silu_gate(gates, values):
    return torch.nn.functional.silu(gates) * values


def measure_milliseconds(function, arguments, repeat_count=30):
    def call_repeatedly():
        for _ in range(repeat_count):
            function(*arguments)

    measure_seconds(call_repeatedly)
    return 1000 * min(measure_seconds(call_repeatedly) for _ in range(3)) / repeat_count


@torch.no_grad()
def compare_triton(token_count):
    generate = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    kernels = dispatch.load_gpu_kernels()
    cases = {
        "hidden norm": (
            dispatch.apply_rms_norm,
            apply_rms_norm,
            (generate(token_count, 2560), generate(2560).float(), 1e-6),
        ),
        "query norm": (
            dispatch.apply_rms_norm,
            apply_rms_norm,
            (generate(token_count * 32, 128), generate(128).float(), 1e-6),
        ),
        "rotary": (
            dispatch.apply_rotary,
            apply_rotary,
            (generate(token_count, 32, 128), *generate(2, token_count, 128)),
        ),
        "gate": (
            kernels.apply_silu_gate,
            apply_silu_gate,
            (generate(token_count, 9728), generate(token_count, 9728)),
        ),
    }
    print(
        "| Operation | Triton ms | torch.compile ms | Eager ms | Triton first call s | Compile first call s |"
    )
    print("|---|---|---|---|---|---|")
    for name, (fused, eager, arguments) in cases.items():
        # Packs differ in length, so only the token dimension is dynamic.
        for tensor in arguments:
            if torch.is_tensor(tensor) and tensor.ndim > 1:
                torch._dynamo.mark_dynamic(tensor, 0)
        torch.compiler.reset()
        compiled = torch.compile(eager)
        first_calls = [measure_seconds(partial(function, *arguments)) for function in (fused, compiled)]
        timings = [measure_milliseconds(function, arguments) for function in (fused, compiled, eager)]
        print(f"| {name} | {' | '.join(f'{value:.3f}' for value in timings + first_calls)} |", flush=True)


def compare_attention(thread_count, layer_count, dtype):
    torch.set_num_threads(thread_count)
    silence_transformers()
    config = LlamaConfig(
        vocab_size=49_152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=layer_count,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )
    workloads = {
        name: build_tokenized_traces(generate_workload(name, count * thread_count))
        for name, count in (("candidates", 6), ("single", 16), ("long", 1))
    }
    print(f"AVX-512 BF16: {torch.cpu._is_avx512_bf16_supported()}; AMX: {torch.cpu._is_amx_tile_supported()}")
    print(f"| score.attention | {' | '.join(f'{name}, tokens/s' for name in workloads)} |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
        for attention in ("streamed", "blocked", "sdpa"):
            try:
                scorer = Scorer(Path(directory), dtype, device=torch.device("cpu"), attention=attention)
            except StepsiftError as error:
                print(f"| {attention} | {error} | | |")
                continue
            speeds = []
            for traces in workloads.values():
                # The first pass also builds oneDNN's kernels for these shapes.
                seconds = min(measure_seconds(partial(scorer.score_traces, traces)) for _ in range(2))
                speeds.append(sum(len(trace.targets) for trace in traces) / seconds)
            print(f"| {attention} | {' | '.join(f'{speed:,.0f}' for speed in speeds)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ablation", choices=["triton", "attention"])
    parser.add_argument("--tokens", type=int, default=32_768, help="triton: the tokens in a pack")
    parser.add_argument("--threads", type=int, default=2, help="attention: the cores to use")
    parser.add_argument("--layers", type=int, default=30, help="attention: the model's depth")
    parser.add_argument("--dtype", default="bfloat16", help="attention: the value of score.dtype")
    arguments = parser.parse_args()
    if arguments.ablation == "triton":
        compare_triton(arguments.tokens)
    else:
        compare_attention(arguments.threads, arguments.layers, arguments.dtype)


if __name__ == "__main__":
    main()
